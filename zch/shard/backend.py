"""What a shard asks of whatever holds its rows. The index, on the host, hands out the slots."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from zch.core.arrays import Rows
from zch.core.native import Floats, Int32s, Int64s
from zch.shard.interface import Change
from zch.tables import Table


class TableRows(Protocol):
    """One table's weights and optimizer state, by slot."""

    row_bytes: int

    def reserve(self, slots: int) -> None:
        """Raises MemoryError, and then loses nothing."""

    def copy_out(self, slots: Int32s, with_state: bool) -> tuple[Floats, Floats]: ...

    def copy_in(self, slots: Int32s, weights: Rows, state: Rows | None) -> None:
        """No state stands for zeros."""


class Read(NamedTuple):
    rows: TableRows
    ids: Int64s
    slots: Int32s  # An ID with -1 reads its initial vector, or zeros.


class Update(NamedTuple):
    rows: TableRows
    change: Change
    slots: Int32s  # Distinct. An ID with -1 is passed over.
    fresh: NDArray[np.uint8]  # Not 0 where the row starts anew, from its initial vector.


class Backend(Protocol):
    """It takes all tables of a call at once, so that it can batch them."""

    def name_for(self, table: Table) -> str:
        """Raises InvalidInput for a table that it cannot serve."""

    def rows_for(self, table: Table, seed: int) -> TableRows: ...

    def read(self, reads: Sequence[Read], zero_missing: bool) -> list[Rows]: ...

    def stage(self, values: Rows) -> Rows:
        """Moves a step's values to where they are needed, while the step can still be refused."""

    def workspace(self, step_bytes: int) -> object:
        """Holds the memory that committing so many bytes of values takes, until it is dropped."""

    def apply(self, updates: Sequence[Update], step: int) -> None: ...
