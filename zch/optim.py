"""Optimizers for a table. They act on the rows that a step touches, and on no others."""

from dataclasses import dataclass as _dataclass
from dataclasses import fields as _fields

from zch import checks as _checks
from zch.custom_optimizers import Custom
from zch.errors import InvalidInput as _InvalidInput

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "AdamW", "Custom", "RowwiseAdagrad", "RowwiseAdam"]

# The least eps that is not zero in float32; with zero, a zero gradient would give 0 / 0.
_LEAST_EPS = 1e-37


@_dataclass(frozen=True)
class _Optimizer:
    lr: float

    def __post_init__(self) -> None:
        for field in _fields(self):
            what, value = f"{type(self).__name__}'s {field.name}", getattr(self, field.name)
            if field.name == "betas":
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise _InvalidInput(f"{what} must be two numbers, not {_checks.show(value)}")
                value = tuple(_checks.real(what, beta, low=0, below=1) for beta in value)
            elif field.name == "momentum":
                value = _checks.real(what, value, low=0, below=1)
            else:
                least = _LEAST_EPS if field.name in ("eps", "beta") else 0
                value = _checks.real(what, value, low=least)
            object.__setattr__(self, field.name, value)


@_dataclass(frozen=True)
class SGD(_Optimizer):
    """Gradient descent. With momentum it keeps `dim` floats of state per row."""

    lr: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0


@_dataclass(frozen=True)
class Adagrad(_Optimizer):
    """Keeps `dim` floats of state per row."""

    lr: float = 0.01
    eps: float = 1e-10
    weight_decay: float = 0.0


@_dataclass(frozen=True)
class RowwiseAdagrad(_Optimizer):
    """Adagrad with one float of state per row: the summed mean square of its gradients."""

    lr: float = 0.01
    eps: float = 1e-10
    weight_decay: float = 0.0


@_dataclass(frozen=True)
class Adam(_Optimizer):
    """Keeps `2 * dim` floats of state per row. Bias correction uses the store's step."""

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0


@_dataclass(frozen=True)
class AdamW(_Optimizer):
    """Adam, with weight decay applied to the weights rather than added to the gradient."""

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01


@_dataclass(frozen=True)
class RowwiseAdam(_Optimizer):
    """Adam with one second moment per row, of its mean square. It keeps `dim + 1` floats."""

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0


@_dataclass(frozen=True)
class FTRL(_Optimizer):
    """FTRL-Proximal, whose `l1` makes weights exactly zero. It keeps `2 * dim` floats per row."""

    lr: float = 0.1
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 1.0
