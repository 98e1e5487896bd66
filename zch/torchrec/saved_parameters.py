"""The parameters that a checkpoint's optimizers know, and which of them is a given table."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from zch.torchrec.sources import Source

# A table's own name may be "state", or end in "weight". FBGEMM repeats it after the parameter's.
_PARAMETER = r"(.*(?:embedding_bags|embeddings)\.[^.]+\.weight|.*\.weight|\d+)"
_STATE = re.compile(rf"(.*\.|)state\.(?!weight\.){_PARAMETER}\.(?:[^.]*\.)?([^.]+)", re.DOTALL)
_SETTING = re.compile(rf"(.*\.|)param_groups\.{_PARAMETER}\.([^.]+)", re.DOTALL)
_TABLE_NAME_PARTS = 3  # As in embedding_bags.item.weight.


@dataclasses.dataclass(eq=False)
class Group:
    source: Source
    keys: dict[str, str] = dataclasses.field(default_factory=dict)
    _values: dict[str, Any] | None = None

    def settings(self) -> dict[str, Any]:
        if self._values is None:
            self._values = {name: self.source.read(key) for name, key in self.keys.items()}
        return self._values

    def is_plain_sgd(self) -> bool:
        return "nesterov" in self.keys and not self.settings().get("momentum")


@dataclasses.dataclass(eq=False)
class Parameter:
    optimizer: str  # The prefix of its keys.
    name: str  # Or its number.
    group: Group
    state: dict[str, str] = dataclasses.field(default_factory=dict)  # Keys, by the state's name.


class SavedParameters:
    """Goes through the keys once, as a checkpoint may have thousands of tables."""

    def __init__(self, source: Source) -> None:
        self._shapes, everyone = source.shapes, _parameters(source)
        theirs = {key for p in everyone for key in p.state.values()}
        tensors = [k for k, shape in self._shapes.items() if shape is not None and k not in theirs]
        self._weights = [key for key in tensors if key.endswith("weight")]
        self._trainable = len(self._weights) + sum(key.endswith("bias") for key in tensors)
        self._uses = collections.Counter(end for key in self._weights for end in _ends(key))
        self._numbered = sorted((p for p in everyone if p.name.isdecimal()), key=_number)
        self._by_name, self._by_end = collections.defaultdict(list), collections.defaultdict(list)
        for parameter in everyone:
            self._by_name[parameter.name].append(parameter)
            for end in _ends(parameter.name):
                self._by_end[end].append(parameter)
        self._by_shape: dict[tuple[int, ...], tuple[list[str], list[Parameter]]] = {}
        self.unnamed_sgd = [p for p in self._numbered if p.group.is_plain_sgd()]

    def named(self, weight: str) -> list[Parameter]:
        """The model's keys may have a longer prefix than the optimizer's, or a shorter one."""
        fitting = list(self._by_end.get(weight, ()))
        for end in _ends(weight):
            # "item.weight" may as well be a dense layer's, and "weight" anything's.
            parts = end.count(".") + 1
            if end != weight and (parts >= _TABLE_NAME_PARTS or self._uses[end] == 1 < parts):
                fitting += self._by_name.get(end, ())
        longest = max((len(parameter.name) for parameter in fitting), default=0)
        fitting = [parameter for parameter in fitting if len(parameter.name) == longest]
        return [parameter for parameter in fitting if parameter.state] or fitting

    def numbered(self, weight: str) -> tuple[list[Parameter], bool]:
        """Also whether order decided: torch.optim numbers parameters as they were given to it."""
        shape = self._shapes[weight] or ()
        if shape not in self._by_shape:
            self._by_shape[shape] = self._of_shape(shape)
        alike, fitting = self._by_shape[shape]
        if not fitting:  # With no state there is no shape, so one group must hold the whole model.
            groups = {parameter.group for parameter in self.unnamed_sgd}
            whole = len(groups) == 1 and len(self.unnamed_sgd) == self._trainable
            return self.unnamed_sgd[:1] if whole else [], False
        first = fitting[0]
        in_one_order = all(
            p.optimizer == first.optimizer and p.group is first.group for p in fitting
        )
        if len(fitting) == len(alike) and in_one_order:
            return [fitting[alike.index(weight)]], len(alike) > 1
        return fitting * min(len(alike), 2), False

    def _of_shape(self, shape: tuple[int, ...]) -> tuple[list[str], list[Parameter]]:
        """The weights, and the numbered parameters, that shapes cannot tell apart."""
        for axes in (2, 1):  # Row-wise state tells only the number of rows.
            wanted = shape if axes == 2 else (shape[0], 1)
            fitting = [
                p for p in self._numbered if wanted in map(self._shapes.get, p.state.values())
            ]
            if fitting:
                break
        shapes = {key: self._shapes[key] or () for key in self._weights}
        return [k for k, s in shapes.items() if len(s) == 2 and s[:axes] == shape[:axes]], fitting


def _parameters(source: Source) -> list[Parameter]:
    groups: dict[tuple[str, str], Group] = {}
    for match in filter(None, map(_SETTING.fullmatch, source.shapes)):
        groups.setdefault((match[1], match[2]), Group(source)).keys[match[3]] = match[0]
    found: dict[tuple[str, str], Parameter] = {}
    for (optimizer, label), group in groups.items():
        members, names = group.keys.pop("params", None), group.keys.pop("param_names", None)
        if not label.isdecimal():  # Flattened: a group for each parameter, under its name.
            found[optimizer, label] = Parameter(optimizer, label, group)
        elif members:
            ids = [str(member) for member in source.read(members)]
            for member, name in zip(ids, source.read(names) if names else ids, strict=False):
                found[optimizer, member] = Parameter(optimizer, str(name), group)
    no_group = Group(source)
    for match in filter(None, map(_STATE.fullmatch, source.shapes)):
        unlisted = Parameter(match[1], match[2], no_group)
        found.setdefault((match[1], match[2]), unlisted).state[match[3]] = match[0]
    return list(found.values())


def _ends(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[start:]) for start in range(len(parts)))


def _number(parameter: Parameter) -> int:
    return int(parameter.name)
