"""A store's state in the form in which it moves between shards, files and the wire."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zch import checks, limits
from zch.core.declarations import differences, is_bfloat16, state_dim
from zch.core.floats import to_bfloat16
from zch.core.history import History, passes_through, was_retabled_after
from zch.core.native import Floats, Int64s, core
from zch.core.routing import buckets_of
from zch.errors import InvalidInput
from zch.tables import Table, Tables


@dataclass(frozen=True)
class StoreState:
    """All that a store is, apart from its records."""

    seed: int
    tables: Tables
    step: int = 0
    clock: int = 0
    # Whether a trainer has set the clock. Until then it follows the step.
    own_clock: bool = False
    history: History = field(default=(), compare=False)
    # How many of the latest steps the store took itself, since its last load or restore.
    own_steps: int = field(default=0, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", check_seed(self.seed))
        checks.integer("the step", self.step, 0, limits.MAX_CLOCK - 1)
        checks.integer("the clock", self.clock, 0, limits.MAX_CLOCK)
        checks.integer("own_steps", self.own_steps, 0, self.step)
        checks.one_of("own_clock", self.own_clock, (False, True))
        # Or the next step could turn the clock back, to before the records' own.
        if not self.own_clock and self.clock != self.step:
            raise InvalidInput(
                f"the clock is {self.clock} at step {self.step}, but without own_clock it must "
                "equal the step"
            )

    def has_tables_of(self, earlier: "StoreState") -> bool:
        return self.seed == earlier.seed and all(
            name in self.tables and not differences(table, self.tables[name])
            for name, table in earlier.tables.items()
        )

    def descends_from(self, earlier: "StoreState") -> bool:
        """Whether steps alone led from there to here, so that changes since then apply to it."""
        was_retabled = was_retabled_after(self.history, earlier.step)
        return self.has_tables_of(earlier) and not was_retabled and self.is_run_of(earlier)

    def is_run_of(self, earlier: "StoreState") -> bool:
        """The same, but some of those steps may have altered or dropped tables."""
        if not earlier.history:
            return earlier.step == 0
        return passes_through(self.history, earlier.history[-1])


def check_seed(seed: object) -> int:
    return checks.integer("the seed", seed, -(2**63), 2**64 - 1) % 2**64


class Size(NamedTuple):
    """How many records, and how many pending counts, some buckets of a table hold."""

    rows: int
    pending: int


class Column(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    line: tuple[int, ...]  # The shape of one record's part.
    of_pending: bool = False

    @property
    def line_bytes(self) -> int:
        return self.dtype.itemsize * (self.line[0] if self.line else 1)


_INT64, _FLOAT32, _BFLOAT16 = np.dtype("<i8"), np.dtype("<f4"), np.dtype("<u2")
# In a line of (id, count, last step, last clock).
COUNT = 1
# Leaves room to count on, and to sum over all buckets, within int64.
MAX_COUNTER = 2**53
_COUNTERS = Column("counters", _INT64, (4,), of_pending=True)
# Arrays without elements, which all chunks can share.
_NO_IDS, _NO_USAGE, _NO_LINES = (np.empty(shape, np.int64) for shape in (0, (0, 3), (0, 4)))
_NO_ROWS = np.empty((0, 0), np.float32)


@functools.lru_cache(maxsize=limits.MAX_TABLES)
def columns_of(table: Table) -> tuple[Column, ...]:
    """The checksummed arrays of a `Chunk`, in the order of their checksums."""
    return (
        Column("ids", _INT64, ()),
        Column("usage", _INT64, (3,)),
        Column("weights", _BFLOAT16 if is_bfloat16(table) else _FLOAT32, (table.dim,)),
        Column("state", _FLOAT32, (state_dim(table),)),
        Column("pending", _INT64, (4,), of_pending=True),
    )


def as_stored(table: Table, weights: Floats) -> NDArray[Any]:
    """As a chunk of that table has them."""
    return to_bfloat16(weights) if is_bfloat16(table) else weights


def record_bytes(table: Table) -> int:
    return sum(column.line_bytes for column in columns_of(table) if not column.of_pending)


def rows_per_chunk(table: Table) -> int:
    return limits.CHUNK_BYTES // sum(column.line_bytes for column in columns_of(table))


def bucket_groups(table: Table, buckets: range, sizes: Int64s) -> Iterator[range]:
    """Splits `buckets`, of those sizes, into runs of a chunk's worth, or of one larger bucket."""
    return bucket_runs(buckets, sizes, rows_per_chunk(table))


def bucket_runs(buckets: range, sizes: Int64s, most: int) -> Iterator[range]:
    """The same, for runs of `most` records."""
    ends, start = np.cumsum(sizes), 0
    while start < len(buckets):
        fitting = int(np.searchsorted(ends, ends[start] - sizes[start] + most, "right"))
        stop = max(start + 1, fitting)
        yield buckets[start:stop]
        start = stop


@dataclass(frozen=True)
class Chunk:
    """A piece of one table. Along a stream, its records go by bucket, then by ID.

    Any part may be empty. An export leaves out `usage` and `state`. In a stream of changes, a
    record replaces whatever its ID had, and a pending line of zeros says that the ID is gone.
    """

    table: str
    ids: Int64s = field(default_factory=lambda: _NO_IDS)
    # Lines of (count, last step, last clock).
    usage: Int64s = field(default_factory=lambda: _NO_USAGE)
    # In the table's dtype, where 16-bit integers stand for bfloat16. See `as_floats`.
    weights: NDArray[Any] = field(default_factory=lambda: _NO_ROWS)
    state: Floats = field(default_factory=lambda: _NO_ROWS)
    # Lines of (id, count, last step, last clock), for IDs that have not reached `min_count`.
    pending: Int64s = field(default_factory=lambda: _NO_LINES)
    # Lines of (bucket, evicted, expired, rejected).
    counters: Int64s = field(default_factory=lambda: _NO_LINES)
    # Only in changes, and first in its table: the buckets that are emptied, and follow whole.
    whole: Int64s = field(default_factory=lambda: _NO_IDS)

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, name).nbytes for name in CHUNK_ARRAYS)

    def taken(self, which: Any) -> "Chunk":
        """Those of its records, by a mask or by their places. The other parts stay."""
        if not self.ids.size:
            return self
        state = self.state[which] if len(self.state) else self.state
        rows = self.ids[which], self.usage[which], self.weights[which], state
        return Chunk(self.table, *rows, self.pending, self.counters, self.whole)

    def within(self, buckets: range) -> "Chunk":
        def part(found: Int64s) -> slice:
            return slice(*np.searchsorted(found, (buckets.start, buckets.stop)))

        rows = part(buckets_of(self.ids))
        return Chunk(
            self.table,
            self.ids[rows],
            self.usage[rows],
            self.weights[rows],
            self.state[rows],
            self.pending[part(buckets_of(self.pending[:, 0]))],
            self.counters[part(self.counters[:, 0])],
            self.whole[part(self.whole)],
        )


CHUNK_ARRAYS = ("ids", "usage", "weights", "state", "pending", "counters", "whole")


def most_counted(chunks: Iterable[Chunk], most: int) -> Int64s:
    """Lines of (id, count), by falling count and then by ID. It holds one chunk at a time."""
    best = np.empty((0, 2), np.int64)
    for chunk in chunks:
        lines = np.column_stack([chunk.ids, chunk.usage[:, 0]])
        if len(best) == most:
            lines = lines[lines[:, 1] >= best[-1, 1]]
        best = top_lines([best, lines], most)
    return best


def top_lines(parts: Sequence[Int64s], most: int) -> Int64s:
    lines = np.concatenate(parts)
    best: Int64s = lines[np.lexsort((lines[:, 0], -lines[:, 1]))[:most]]
    return best


def record_order(ids: Int64s) -> Int64s:
    """The positions by bucket, then by ID. Equal IDs keep their order."""
    by_id = np.argsort(ids, kind="stable")
    order: Int64s = by_id[np.argsort(buckets_of(ids)[by_id].astype(np.int16), kind="stable")]
    return order


def check_chunk(
    chunk: Chunk, table: Table, state: StoreState, buckets: range, changes: bool = False
) -> None:
    """Refuses records that `buckets` of a store in that state could not have held."""
    rows = len(chunk.ids)
    for column in (*columns_of(table), _COUNTERS):
        array = getattr(chunk, column.name)
        shape = (len(array) if column.of_pending else rows, *column.line)
        if array.shape != shape and (array.size or 0 not in shape):
            raise InvalidInput(f"table {table.name!r}: {column.name} must have shape {shape}")
    if chunk.weights.size and (chunk.weights.dtype == _BFLOAT16) != is_bfloat16(table):
        raise InvalidInput(f"table {table.name!r}: weights must be {table.dtype}")
    if chunk.whole.size and not changes:
        raise InvalidInput(f"table {table.name!r}: only changes can name whole buckets")
    arrays = chunk.ids, chunk.usage, chunk.pending, chunk.counters, chunk.whole
    most = limits.MAX_COUNT, state.step, state.clock, MAX_COUNTER
    try:
        core.check_records(*arrays, buckets.start, buckets.stop, most, changes)
    except ValueError as error:
        raise InvalidInput(f"table {table.name!r}: {error}") from None
