"""Initial vectors. Each is a pure function of the seed, the table's name and the ID."""

from dataclasses import dataclass as _dataclass

from zch import checks as _checks

__all__ = ["Normal", "Uniform", "Zeros"]

# Keeps every draw finite in float32.
_BOUND = 1e30


@_dataclass(frozen=True)
class Uniform:
    """Each element is drawn evenly between `low` and `high`."""

    low: float = -0.05
    high: float = 0.05

    def __post_init__(self) -> None:
        low = _checks.real("Uniform's low", self.low, low=-_BOUND, below=_BOUND)
        high = _checks.real("Uniform's high", self.high, low=low, below=_BOUND)
        object.__setattr__(self, "low", low)
        object.__setattr__(self, "high", high)


@_dataclass(frozen=True)
class Normal:
    """Each element is drawn from a normal distribution."""

    mean: float = 0.0
    std: float = 0.05

    def __post_init__(self) -> None:
        mean = _checks.real("Normal's mean", self.mean, low=-_BOUND, below=_BOUND)
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", _checks.real("Normal's std", self.std, low=0, below=_BOUND))


@_dataclass(frozen=True)
class Zeros:
    """All zeros, as suits a bias."""
