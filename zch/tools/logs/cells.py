"""What every format gives, and every kind of column takes: blocks of raw cells."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from zch.checks import show
from zch.core.native import Int64s

T = TypeVar("T")
Cells = Any  # An Arrow array, or a list of Python values where their types differ.

BLOCK_ROWS = 2**15
BLOCK_CHARACTERS = 2**23  # Ends a block of long rows early.
# In these spellings only: `Na` and `none` are more often a name or a category.
MISSING = frozenset(
    ["", "NULL", "null", "Null", "\\N", "NaN", "nan", "NaT", "None", "<NA>", "NA", "N/A", "n/a"]
) | {"#N/A", "#NV", "-"}


@dataclass(frozen=True)
class Block:
    cells: Mapping[str, Cells]  # By the names in `LogSpec.wanted`.
    places: Sequence[int]  # Where each row starts, from 1.
    bytes_done: int
    unit: str = "line"
    separator: str | None = None


class JsonFloat(Decimal):
    """Exactly the digits in the file, though their writer may have held them in a float."""


@dataclass(frozen=True)
class Unreadable:
    kind: str


class BadCell(Exception):
    """Says what is wrong with a value, and the fix. The reader adds the file and the place."""

    def __init__(self, value: Any, complaint: str, row: int = 0) -> None:
        shown = str(value)[:60] if isinstance(value, Decimal) else show(value)
        if isinstance(value, Unreadable):
            shown = f"a {value.kind}"
        super().__init__(f"{'an empty cell' if value in (None, '') else shown} {complaint}")
        self.row = row


def is_text(cells: Cells) -> bool:
    return isinstance(cells, pa.Array) and cells.type in (pa.string(), pa.large_string())


def distinct(cells: Cells) -> tuple[Cells, Int64s]:
    """The values in order of first appearance, and each row's index into them."""
    if isinstance(cells, list) or pa.types.is_nested(cells.type) or pa.types.is_null(cells.type):
        return cells, np.arange(len(cells))
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)


def matches(values: Cells, pattern: str) -> NDArray[np.bool_]:
    if not is_text(values):
        return np.zeros(len(values), bool)
    found = pc.match_substring_regex(values, f"^(?:{pattern})$").fill_null(False)
    return np.asarray(found.to_numpy(zero_copy_only=False))


def items_of(array: Cells, indices: Int64s | None = None) -> list[Any]:
    """As Python values. One that Python cannot hold becomes an object that every parser refuses."""
    array = array if indices is None else array.take(indices)
    with contextlib.suppress(OverflowError, ValueError):
        return list(array.to_pylist())
    items = []
    for scalar in array:
        try:
            items.append(scalar.as_py())
        except (OverflowError, ValueError):  # A time past the year 9999, or in an unknown zone.
            items.append(Unreadable(str(array.type)))
    return items


def parse_each(
    parse: Callable[[Any], T], values: Cells, codes: Int64s, chosen: NDArray[np.bool_]
) -> list[T]:
    """Parses the chosen ones of `distinct`'s values. An error gets its value's first row."""
    indices = np.flatnonzero(chosen)
    items = (values[i] for i in indices) if isinstance(values, list) else items_of(values, indices)
    parsed: list[T] = []
    try:
        for item in items:
            parsed.append(parse(item))
    except BadCell as error:
        error.row = int(np.argmax(codes == indices[len(parsed)]))
        raise
    return parsed


def texts_in(columns: Iterable[Cells]) -> Iterable[str]:
    for cells in columns:
        if is_text(cells):
            cells = pc.unique(cells).to_pylist()
        if isinstance(cells, list):
            yield from (cell.strip() for cell in cells if isinstance(cell, str))
