"""From cells to dense values and labels."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from zch.core.native import Floats
from zch.tools.logs.cells import MISSING, BadCell, Cells, distinct, matches, parse_each

Doubles = NDArray[np.float64]
LookAhead = Callable[[], Iterable[str]]  # A column's texts, from the top of the file.

_TRUTH = {"true": 1.0, "yes": 1.0, "t": 1.0, "y": 1.0, "wahr": 1.0, "vrai": 1.0}
_TRUTH |= {"false": 0.0, "no": 0.0, "f": 0.0, "n": 0.0, "falsch": 0.0, "faux": 0.0}
_TO_ASCII = {0xFEE0 + ord(c): c for c in "0123456789+-.,%"} | {0x2212: "-"}  # Full-width ones.
_CURRENCY = re.compile(r"^([-+]?)[$€£¥]\s*|\s*[$€£¥]$")
_SPELLINGS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?[0-9])(?:[0-9]*|[1-9][0-9]{{0,2}}(?P<group>[{other}'\u2019\s])"
        rf"(?:[0-9]{{2,3}}(?P=group))*[0-9]{{3}})(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}


def readings_of(text: str) -> dict[str, float]:
    """The number that `text` is with each decimal mark under which it is one."""
    text, scale = _CURRENCY.sub(r"\1", text.translate(_TO_ASCII)), 1
    if text.endswith("-"):  # As SAP writes a minus.
        text = "-" + text[:-1]
    if text.startswith("(") and text.endswith(")"):  # An accountant's minus.
        text = "-" + _CURRENCY.sub(r"\1", text[1:-1])
    if text.endswith("%"):
        text, scale = text[:-1].rstrip(), 100
    readings = {}
    for mark, spelling in _SPELLINGS.items():
        if match := spelling.fullmatch(text):
            digits = text.replace(match["group"], "") if match["group"] else text
            readings[mark] = float(digits.replace(mark, ".")) / scale
    return readings


class NumberParser:
    """One column's numbers, with NaN for a missing one."""

    def __init__(self, decimal: str | None, separator: str | None, ahead: LookAhead) -> None:
        self._given, self._separator, self._ahead = decimal, separator, ahead

    @functools.cached_property
    def _mark(self) -> str | None:
        """The decimal mark, by the column's first cell that can be read in only one way."""
        if self._given:
            return self._given
        for text in self._ahead():
            if not text.isdigit() and len(readings := readings_of(text)) == 1:
                return next(iter(readings))
        return None

    def __call__(self, cells: Cells, parse: Callable[[Any], float] | None = None) -> Doubles:
        """`parse` takes the place of `number`, for all cells but plain numbers."""
        if isinstance(cells, pa.Array) and (
            pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
        ):
            return np.array(cells.to_numpy(zero_copy_only=False), np.float64)
        values, codes = distinct(cells)
        plain = matches(values, r"-?[0-9]+")
        pointed = matches(values, r"-?[0-9]+\.[0-9]+(?:[eE][-+]?[0-9]{1,2})?")
        if pointed.any() and self._mark == ".":
            plain = plain | pointed
        numbers = np.empty(len(values))
        numbers[~plain] = parse_each(parse or self.number, values, codes, ~plain)
        if plain.any():
            numbers[plain] = values.filter(plain).cast(pa.float64()).to_numpy()
        return numbers[codes]

    def number(self, cell: Any, complaint: str = "is not a number; mend it, or empty it") -> float:
        if cell is None:
            return math.nan
        if isinstance(cell, int | float | Decimal):
            return float(Decimal(cell))  # A huge integer becomes infinite, and does not raise.
        if not isinstance(cell, str):
            raise BadCell(cell, complaint)
        text = cell.strip()
        if text in MISSING:
            return math.nan
        if text.lower() in _TRUTH:
            return _TRUTH[text.lower()]
        readings = readings_of(text)
        if not readings:
            raise BadCell(cell, complaint)
        if len(readings) == 2 and readings["."] == readings[","]:
            return readings["."]
        # Where commas are the decimal mark, semicolons are the separator.
        mark = self._mark or ("." if "," not in text and self._separator != ";" else None)
        if mark is None:
            raise BadCell(
                cell,
                f"is {readings['.']:g} with --decimal '.' and {readings[',']:g} with "
                "--decimal ','; pass one of them",
            )
        if mark not in readings:
            reason = "--decimal says" if self._given else "other cells have"
            raise BadCell(cell, f"does not fit the decimal mark {mark!r} that {reason}; use one")
        return readings[mark]


def refuse_first(cells: Cells, wrong: NDArray[np.bool_], complaint: str) -> None:
    if wrong.any():
        row = int(np.argmax(wrong))
        raise BadCell(cells[row] if isinstance(cells, list) else cells[row].as_py(), complaint, row)


def dense_of(cells: Cells, parser: NumberParser) -> Floats:
    numbers = parser(cells)
    too_large = np.abs(numbers) > np.finfo(np.float32).max
    refuse_first(cells, too_large, "is too large for a float32; mend it, or empty it")
    return numbers.astype(np.float32)


def labels_of(cells: Cells, parser: NumberParser, positive_from: float | None) -> Floats:
    allowed = "is no label; write 0 or 1, true or false, yes or no, or pass --positive-from"

    def label(cell: Any) -> float:
        if positive_from is None:
            return parser.number(cell, f"{allowed} for numbers, or --positive for events")
        if str(cell).strip().lower() in _TRUTH:
            raise BadCell(cell, "is not a number; leave --positive-from out for such labels")
        return parser.number(cell, "is not a number, as --positive-from needs; mend it")

    numbers = parser(cells, label)
    refuse_first(cells, ~np.isfinite(numbers), "is no label; give the row one, or delete it")
    if positive_from is None:
        refuse_first(cells, (numbers != 0) & (numbers != 1), f"{allowed} N to make N and up 1")
        return np.asarray(numbers == 1, np.float32)
    if isinstance(cells, pa.Array) and cells.type == pa.float32():
        positive_from = float(np.float32(positive_from))  # Or a stored 0.7 would be below 0.7.
    return (numbers >= positive_from).astype(np.float32)


class EventLabels:
    """Labels from a column of events, of which those named by --positive count as 1."""

    def __init__(self, positive: Sequence[str]) -> None:
        self._positive = {_event_of(name): name for name in positive}
        self._seen: set[str] = set()

    def __call__(self, cells: Cells) -> Floats:
        values, codes = distinct(cells)
        events = parse_each(self._event, values, codes, np.ones(len(values), bool))
        self._seen |= self._positive.keys() & events
        return np.array([event in self._positive for event in events], np.float32)[codes]

    @property
    def unseen(self) -> list[str]:
        return [name for event, name in self._positive.items() if event not in self._seen]

    def _event(self, cell: Any) -> str:
        if isinstance(cell, bytes):
            cell = cell.decode(errors="replace")
        is_plain = isinstance(cell, str | int | float | Decimal)
        if not is_plain or not str(cell).strip():  # `None` and `-` are ways to say "no action".
            raise BadCell(cell, "is no event; give the row one, or delete it")
        return _event_of(cell)


def _event_of(cell: object) -> str:
    """Whatever its case and Unicode form; and `4.0` is `4`."""
    text = unicodedata.normalize("NFKC", str(cell)).strip().casefold()
    return re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", text)
