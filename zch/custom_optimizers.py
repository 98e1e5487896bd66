"""Optimizers that users write. Requests and files hold their names and settings, never code."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from zch import checks, limits
from zch.checks import show
from zch.errors import InvalidInput

if TYPE_CHECKING:
    import torch

# By name, and then by the module that defines it. A notebook's cell may define one again.
_classes: dict[str, dict[str, type["Custom"]]] = {}


@dataclasses.dataclass(frozen=True)
class Custom:
    """The base of your own optimizer: a frozen dataclass, whose fields are its settings.

    A worker finds it by its class's name, in a module that `--plugin` has named.
    """

    lr: float

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
            _classes.setdefault(cls.__name__, {})[module] = cls

    def state_size(self, dim: int) -> int:
        """The floats of state for each row. They start as zeros."""
        return 0

    def update(
        self,
        weights: "torch.Tensor",
        state: "torch.Tensor",
        grads: "torch.Tensor",
        *,
        step: int,
        lr: float,
    ) -> None:
        """Changes `weights` and `state` in place. All are float32 on the CPU, with a line per ID.

        `step` counts from 1, and `lr` is this step's rate. No line may depend on another.
        """
        raise NotImplementedError("it defines no update")


@dataclasses.dataclass(frozen=True, repr=False)
class Described(Custom):
    """What a file or a request says of one. Only a step needs its class."""

    name: str
    settings: tuple[tuple[str, Any], ...]
    sizes: tuple[int, int]  # A table's dim, and its floats of state.

    def state_size(self, dim: int) -> int:
        return self.sizes[1] if dim == self.sizes[0] else implementation(self).state_size(dim)

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in (("lr", self.lr), *self.settings))
        return f"{self.name}({', '.join(fields)})"


def described(optimizer: Custom, dim: int) -> Described:
    """Raises InvalidInput unless that says all there is to it."""
    if isinstance(optimizer, Described):
        name, settings = optimizer.name, dict(optimizer.settings)
    else:
        name, kind = type(optimizer).__name__, type(optimizer)
        if "__dataclass_fields__" not in vars(kind) or kind.update is Custom.update:
            raise InvalidInput(
                f"{name} must be a subclass of zch.optim.Custom that has an update method, under "
                "@dataclasses.dataclass(frozen=True)"
            )
        fields = (field.name for field in dataclasses.fields(optimizer) if field.init)
        settings = {field: getattr(optimizer, field) for field in fields if field != "lr"}
    return describe(name, optimizer.lr, settings, dim, optimizer.state_size(dim))


def describe(name: Any, lr: Any, settings: Mapping[Any, Any], dim: Any, size: Any) -> Described:
    for word in (name, *settings):
        if not (
            isinstance(word, str) and word.isidentifier() and len(word) <= limits.MAX_NAME_LENGTH
        ):
            raise InvalidInput(f"{show(word)} cannot name an optimizer or a setting; use a word")
    plain = ((key, _plain(f"{name}'s {key}", value)) for key, value in sorted(settings.items()))
    size = checks.integer(f"{name}'s state_size", size, 0, limits.MAX_STATE_SIZE)
    return Described(checks.real(f"{name}'s lr", lr, low=0), name, tuple(plain), (dim, size))


def _plain(what: str, value: Any, in_tuple: bool = False) -> Any:
    if isinstance(value, tuple) and not in_tuple:
        return tuple(_plain(what, item, True) for item in value)
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    raise InvalidInput(
        f"{what} is {show(value)}, but a setting must be a finite number, text, a bool, None or a "
        "tuple of those"
    )


def implementation(optimizer: Custom) -> Custom:
    """One that can take a step. It imports nothing, so a request cannot choose what runs."""
    if not isinstance(optimizer, Described):
        return optimizer
    name, found = optimizer.name, _classes.get(optimizer.name, {})
    if not found:
        raise InvalidInput(
            f"the optimizer {name} is not defined where the rows are; import its module, or start "
            "the workers with --plugin MODULE"
        )
    if len(found) > 1:
        raise InvalidInput(f"the modules {sorted(found)} each define {name}; rename one's")
    try:
        (kind,) = found.values()
        made = kind(lr=optimizer.lr, **dict(optimizer.settings))
        now = described(made, optimizer.sizes[0])
    except Exception as error:  # Whatever the user's constructor raises.
        raise InvalidInput(
            f"{optimizer} does not fit the class {name} ({show(error)}); use the version that "
            "the table was declared with"
        ) from error
    if now != optimizer:
        raise InvalidInput(
            f"the table has {optimizer} with a state of {optimizer.sizes[1]}, but its class now "
            f"gives {now} with {now.sizes[1]}; use the version that it was declared with, or alter "
            "the table"
        )
    return made
