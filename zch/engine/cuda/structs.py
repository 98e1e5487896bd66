"""The structs and constants of csrc/cuda/, under the same names. A test compares the two.

A NamedTuple is a kernel's parameter, in which a tensor stands for its address. A dtype is that of
an array of structs, which the host fills and uploads.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Lines: TypeAlias = NDArray[np.void]

WARP, BLOCK = 32, 256
TILE, MOST_DIGIT_BITS = 1024, 11
HOT_COLUMNS = 8
BY_OFFSETS = KNOWN = UNKNOWN = -1
NO_POSITION = 2**31 - 1


def _words(names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names.split()])


FEATURE = _words(
    "table dim pooling has_padding padding weighted first_id size first_bag bags length "
    "first_offset last_offset first_position"
)
OFFSET_RUN = _words("first count ids has_end")
SEGMENT = _words("first_row first_float dim table")
TABLE_VIEW = _words(
    "extents host_extents capacity dim state_dim is_bfloat16 cells cell_count secret "
    "frames owners frame_count"
)
SLOT_CHANGE = _words("table slot id in_use")
OUTPUT = _words("rows stride divisors winners")
UNPOOLED = _words("rows size")
GRADIENT = _words("rows row_stride column_stride divisors winners")
HOT_PART = _words("row column")


def lines(dtype: np.dtype[np.void], count: int, /, **columns: Any) -> Lines:
    """The fields that are not given are zero."""
    array = np.zeros(count, dtype)
    for name, column in columns.items():
        array[name] = column
    return array


def firsts(sizes: Any) -> NDArray[np.int64]:
    """Where each of so many begins, end to end."""
    starts: NDArray[np.int64] = np.cumsum(sizes, dtype=np.int64) - sizes
    return starts


class Bags(NamedTuple):
    features: Tensor
    feature_count: int
    offsets: Tensor | None
    invalid: Tensor


class Positions(NamedTuple):
    size: int
    ids: Tensor
    features: Tensor
    bags: Tensor
    weights: Tensor | None


class Entries(NamedTuple):
    size: int
    keys: Tensor
    positions: Tensor


class Digit(NamedTuple):
    shift: int
    bits: int


class FirstSights(NamedTuple):
    cells: Tensor
    cell_count: int
    secret: int
    cell_of: Tensor


class Routing(NamedTuple):
    tables: int
    world_size: int
    position_bits: int


class Distinct(NamedTuple):
    ids: Tensor
    starts: Tensor
    inverse: Tensor


class Layout(NamedTuple):
    segments: Tensor
    segment_count: int
    rows: int


class FoundRows(NamedTuple):
    rows: Tensor
    initializers: Tensor | None


class Terms(NamedTuple):
    gradients: Tensor
    positions: Tensor
    starts: Tensor


class HotIds(NamedTuple):
    threshold: int
    parts: Tensor
    part_count: int


class Sums(NamedTuple):
    layout: Layout
    flat: Tensor
    overflows: Tensor


class StepTables(NamedTuple):
    views: Tensor
    initializers: Tensor
    updates: Tensor
    step: int


class StepRows(NamedTuple):
    ids: Tensor
    gradients: Tensor
    slots: Tensor
    is_new: Tensor


class SlotRows(NamedTuple):
    slots: Tensor
    count: int  # type: ignore[assignment]  # It hides tuple.count.
    weights: Tensor
    state: Tensor | None
