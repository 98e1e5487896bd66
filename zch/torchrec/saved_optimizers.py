"""Finds a table's optimizer state in a TorchRec checkpoint: FBGEMM's, or torch.optim's."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from zch import optim
from zch.tables import Optimizer
from zch.torchrec.sources import Source

_STATE = re.compile(r"(.*\.|)state\.(.+)", re.DOTALL)
_TABLE_AND_NAME = re.compile(r"(.*?weight|\d+)\.(?:[^.]*\.)?([^.]+)", re.DOTALL)
_FBGEMM_EPS = 1e-8


class SavedOptimizer(NamedTuple):
    optimizer: Optimizer | None = None
    keys: tuple[str, ...] = ()  # Of the columns of zch's state, in order.
    step: int = 0
    note: str = "no optimizer state was found"


class _Entry(NamedTuple):
    prefix: str  # Of the optimizer's own keys.
    parameter: str  # A name or a number.


def find_optimizer(source: Source, weight: str) -> SavedOptimizer:
    entries = _entries(source)
    matches, by_order = _named(entries, source, weight), False
    if not matches:
        matches, by_order = _numbered(entries, source, weight)
    if not matches:
        return SavedOptimizer()
    if len(matches) > 1:
        return SavedOptimizer(
            note="its optimizer state was left out, as several could be its own; give the "
            "optimizer named_parameters()"
        )
    state, group = entries[matches[0]], _group(source, matches[0])
    shape = source.shapes[weight] or ()
    shapes = {name: source.shapes[key] for name, key in state.items()}
    whole = sorted(name for name, found in shapes.items() if found == shape)
    by_row = sorted(name for name, found in shapes.items() if found in (shape[:1], (shape[0], 1)))
    by_row = [name for name in by_row if name not in whole]

    def settings(*names: str, **defaults: Any) -> dict[str, Any]:
        return defaults | {
            name: group[name] for name in ("lr", "weight_decay", *names) if name in group
        }

    optimizer: Optimizer
    if not whole and by_row in (["momentum1"], ["sum"]):
        optimizer, names = optim.RowwiseAdagrad(**settings("eps", eps=_FBGEMM_EPS)), by_row
    elif not by_row and whole in (["momentum1"], ["sum"]):
        optimizer, names = optim.Adagrad(**settings("eps", eps=_FBGEMM_EPS)), whole
    elif not by_row and whole == ["momentum_buffer"]:
        optimizer, names = optim.SGD(**settings("momentum", momentum=0.9)), whole
    elif not by_row and whole in (
        ["exp_avg", "exp_avg_sq"],
        ["exp_avg_sq", "momentum1"],
        ["momentum1", "momentum2"],
    ):
        decoupled = "momentum1" in whole or group.get("decoupled_weight_decay")
        kind = optim.AdamW if decoupled else optim.Adam
        optimizer = kind(**settings("eps", "betas", weight_decay=0.0))
        names = sorted(whole, key=lambda name: name in ("exp_avg_sq", "momentum2"))
    elif whole or by_row:
        return SavedOptimizer(
            note=f"its optimizer state {whole + by_row} has no match in zch, and was left out"
        )
    else:
        return SavedOptimizer()
    steps = [source.read(state[name]) for name in ("step", "iter") if name in state]
    step = int(steps[0].max() if hasattr(steps[0], "max") else steps[0]) if steps else 0
    keys = tuple(state[name] for name in names)
    note = f"{type(optimizer).__name__} state from {keys[0]}"
    if by_order:
        note += " (paired by the model's order, which the optimizer's parameters must have had)"
    return SavedOptimizer(optimizer, keys, step, note)


def _entries(source: Source) -> dict[_Entry, dict[str, str]]:
    entries: dict[_Entry, dict[str, str]] = {}
    for outer in filter(None, map(_STATE.fullmatch, source.shapes)):
        if inner := _TABLE_AND_NAME.fullmatch(outer[2]):
            entries.setdefault(_Entry(outer[1], inner[1]), {})[inner[2]] = outer[0]
    return entries


def _named(entries: Mapping[_Entry, object], source: Source, weight: str) -> list[_Entry]:
    """The model's keys may have a longer prefix than the optimizer's, or a shorter one."""
    names = {entry: _group(source, entry).get("name", entry.parameter) for entry in entries}
    ends = {entry: f".{name}" for entry, name in names.items() if not name.isdecimal()}
    fitting = [
        e for e, end in ends.items() if f".{weight}".endswith(end) or end.endswith(f".{weight}")
    ]
    longest = max((len(ends[entry]) for entry in fitting), default=0)
    return [entry for entry in fitting if len(ends[entry]) == longest]


def _numbered(
    entries: Mapping[_Entry, Mapping[str, str]], source: Source, weight: str
) -> tuple[list[_Entry], bool]:
    """Also whether order decided: torch.optim numbers parameters as they were given to it."""
    shape = source.shapes[weight] or ()
    in_optimizers = {key for state in entries.values() for key in state.values()}
    weights = [k for k in source.shapes if k.endswith("weight") and k not in in_optimizers]
    numbered = [e for e in entries if e.parameter.isdecimal() and "name" not in _group(source, e)]
    numbered.sort(key=lambda entry: int(entry.parameter))

    def fits(key: str, axes: int) -> bool:
        found = source.shapes[key] or ()
        return len(found) == 2 and found[:axes] == shape[:axes]

    for axes in (2, 1):  # Row-wise state tells only the number of rows.
        alike = [key for key in weights if fits(key, axes)]
        wanted = shape if axes == 2 else (shape[0], 1)
        fitting = [e for e in numbered if wanted in map(source.shapes.get, entries[e].values())]
        if fitting:
            break
    in_one_order = len({(e.prefix, _group(source, e).get("number")) for e in fitting}) == 1
    if len(fitting) == len(alike) and in_one_order:
        return [fitting[alike.index(weight)]], len(alike) > 1
    return fitting * len(alike), False


def _group(source: Source, entry: _Entry) -> dict[str, Any]:
    """The settings of the entry's param group, with its "number", and the entry's "name" if any."""
    number = 0
    while f"{(start := f'{entry.prefix}param_groups.{number}.')}params" in source.shapes:
        members = [str(member) for member in source.read(f"{start}params")]
        if entry.parameter in members:
            group = {
                k.removeprefix(start): source.read(k) for k in source.shapes if k.startswith(start)
            }
            if "param_names" in group:
                group["name"] = group["param_names"][members.index(entry.parameter)]
            else:
                group.pop("name", None)
            return group | {"number": number}
        number += 1
    return {}
