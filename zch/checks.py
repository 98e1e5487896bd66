"""Checks of users' scalar arguments."""

import math
import numbers
import operator
import re
import reprlib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from zch.errors import InvalidInput

T = TypeVar("T")

_FLOAT32_MAX = 3.4028234e38
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 300


def show(value: object) -> str:
    """A repr short enough for a message, whatever the value."""
    return _brief.repr(value)


def integer(what: str, value: Any, low: int, high: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not low <= number <= high:
        raise InvalidInput(f"{what} must be an integer from {low:,} to {high:,}, not {show(value)}")
    return number


def real(what: str, value: Any, *, low: float = -math.inf, below: float = math.inf) -> float:
    """A number that is finite in float32, with low <= value < below."""
    if getattr(value, "shape", None) in ((), (1,)):  # Schedulers may hold rates as tensors.
        value = value.item()
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not -_FLOAT32_MAX <= value <= _FLOAT32_MAX  # type: ignore[operator]
        or not low <= float(value) < below
    ):
        bounds = f", at least {low:g}" if low > -math.inf else ""
        bounds += f" and below {below:g}" if below < math.inf else ""
        raise InvalidInput(f"{what} must be a finite number{bounds}, not {show(value)}")
    return float(value) + 0.0  # -0.0 would be written differently from 0.0.


def byte_size(value: object) -> int:
    """Bytes, or a number with a unit: `500MB` is decimal and `8GiB` binary."""
    if match := _SIZE.fullmatch(str(value).strip()):
        power = " kmgt".index((match[2] or " ").lower())
        size = int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)
        if 0 < size < 2**63:
            return size
    raise InvalidInput(f"{show(value)} is no size above 0; write bytes, or as in 8GiB or 500MB")


def one_of(what: str, value: Any, choices: Sequence[T]) -> T:
    for choice in choices:
        if isinstance(value, type(choice)) and value == choice:
            return choice
    raise InvalidInput(f"{what} must be one of {', '.join(map(repr, choices))}, not {show(value)}")


def mapping(what: str, value: Any, example: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{what} must be a dict such as {example}, not a {type(value).__name__}")
    return value
