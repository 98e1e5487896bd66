"""Float32 rows of several tables, end to end in a batch's order, wherever they are."""

import enum
from typing import NamedTuple, Protocol

import numpy as np

from zch.core.native import Bools, Floats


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


class Missing(enum.IntEnum):
    """What a lookup returns for an ID that has no row."""

    INITIAL = 0
    ZEROS = 1
    NO_ROWS = 2  # No rows for any ID: only which were found.


class Found(NamedTuple):
    """What one shard has for its share of a batch."""

    rows: Rows
    flags: Bools  # Per ID, whether it has a row of its own.


NOTHING_FOUND = Found(NO_ROWS, np.empty(0, np.bool_))
