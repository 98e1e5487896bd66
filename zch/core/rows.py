"""Float32 rows of several tables, end to end in a batch's order, wherever they are."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from zch import checks
from zch.core.native import Bools, Floats, core


class Rows(Protocol):
    """They may be in an array, on a GPU, in a table's own memory, or sums that are yet to be made.

    Whoever can use them where they are does so. Anyone else asks for `flat`.
    """

    def flat(self) -> Floats:
        """On the host. It may be read-only."""


class HostRows:
    __slots__ = ("_array",)

    def __init__(self, array: Floats) -> None:
        self._array = array

    def flat(self) -> Floats:
        return self._array


NO_ROWS = HostRows(np.empty(0, np.float32))


class RowReader(Protocol):
    """Gives a share's rows in order, as the bytes that go on the wire."""

    def fitting(self, most_floats: int, /) -> int:
        """The floats of as many of the next rows as fit, but of one at least."""

    def read_into(self, out: memoryview, /) -> None: ...

    def read_between(self, before: bytes, size: int, after: bytes, /) -> bytes:
        """`size` bytes of rows, between the two."""


@functools.singledispatch
def reader_of(rows: Rows, share: core.Share, as_bfloat16: bool) -> RowReader:
    """Rows that have a better way to the wire than through `flat` register a reader here."""
    return core.RowReader(rows, share, as_bfloat16)


class RowCollector(Rows, Protocol):
    """Takes rows in order from the wire, and checks its own copy of them."""

    @property
    def are_finite(self) -> bool: ...

    def add(self, piece: bytes | memoryview, /) -> None:
        """Raises ValueError unless it holds whole values, and no more than are left."""


# Is given how many floats will come, and whether they come as bfloat16.
NewCollector: TypeAlias = Callable[[int, bool], RowCollector]


class Missing(enum.IntEnum):
    """What a lookup returns for an ID that has no row."""

    INITIAL = 0
    ZEROS = 1
    NO_ROWS = 2  # No rows for any ID: only which were found.

    @staticmethod
    def named(missing: Any) -> "Missing":
        """From a user's argument."""
        return Missing[checks.one_of("missing", missing, ("initial", "zeros")).upper()]


class Found(NamedTuple):
    """What one shard has for its share of a batch."""

    rows: Rows
    flags: Bools  # Per ID, whether it has a row of its own.


NOTHING_FOUND = Found(NO_ROWS, np.empty(0, np.bool_))
