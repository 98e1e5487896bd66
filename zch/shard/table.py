"""One table's records on one shard: an index, and the rows that it points to."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zch.errors import InvalidInput, OutOfMemory
from zch.limits import MAX_SLOTS
from zch.native import Int32s, Int64s, core
from zch.records import Chunk, Size, rows_per_chunk
from zch.routing import buckets_of
from zch.shard.backend import Backend, Read, Update
from zch.shard.interface import Change, Kind, TableStats
from zch.tables import Table, quota_of, state_dim

# Above what the index takes, so that a step that is let in stays within the limit.
_INDEX_BYTES_PER_ID = 48
_INDEX_BYTES_PER_BUCKET = 128


class Footprint(NamedTuple):
    """Bytes. The index is on the host, and the rows are on the shard's device."""

    of_index: int
    of_rows: int


class PlannedChange(NamedTuple):
    kind: Kind
    change: Change
    step: int
    clock: int
    plan: core.Plan | None  # None for a removal.


class ShardTable:
    """The caller locks: reads may overlap each other, and nothing else.

    A change goes through `plan`, `reserve` and `commit`. Only the last changes a record.
    """

    def __init__(self, table: Table, seed: int, buckets: range, backend: Backend) -> None:
        self.table = table
        self._buckets, self._backend = buckets, backend
        self._row_bytes = 4 * (table.dim + state_dim(table))
        eviction = core.Eviction[table.eviction or "none"]
        policy = core.Policy(quota_of(table), eviction, table.ttl, table.min_count, False)
        self._index = core.TableIndex(buckets.start, len(buckets), policy)
        self._rows = backend.rows_for(table, seed)
        self._most_pending = 0

    def find(self, ids: Int64s) -> Read:
        slots = np.empty(ids.size, np.int32)
        self._index.find(ids, slots)
        return Read(self._rows, ids, slots)

    def plan(self, kind: Kind, change: Change, step: int, clock: int) -> PlannedChange:
        if kind == Kind.REMOVE:
            return PlannedChange(kind, change, step, clock, None)
        plan = self._index.plan(change.ids, step, clock, kind == Kind.ASSIGN)
        if plan.overflow is not None:
            bucket = buckets_of(np.array([plan.overflow]))[0]
            raise InvalidInput(
                f"table {self.table.name!r} has no room for ID {plan.overflow}: bucket {bucket} "
                f"holds {quota_of(self.table):,} rows, and assign evicts none. Raise the capacity "
                f"of {self.table.capacity:,}, or remove IDs first"
            )
        return PlannedChange(kind, change, step, clock, plan)

    def footprint(self) -> Footprint:
        """Freed slots count, as they are kept for new IDs."""
        self._most_pending = max(self._most_pending, self._index.size(True))
        return Footprint(self._index.bytes(), self._index.slot_end() * self._row_bytes)

    def growth(self, planned: PlannedChange) -> Footprint:
        if (plan := planned.plan) is None:
            return Footprint(0, 0)
        pending = max(0, plan.pending_slot_end - self._most_pending)
        return self.growth_by(Size(plan.slot_end - self._index.slot_end(), pending))

    def growth_by(self, more: Size) -> Footprint:
        """At most."""
        first_uses = min(sum(more), max(0, len(self._buckets) - self._index.size(False)))
        index = sum(more) * _INDEX_BYTES_PER_ID + first_uses * _INDEX_BYTES_PER_BUCKET
        return Footprint(index, more.rows * self._row_bytes)

    def reserve(self, planned: PlannedChange) -> PlannedChange:
        if (plan := planned.plan) is None:
            return planned
        self._reserve_rows(plan.slot_end)
        self._index.reserve(plan)
        values = self._backend.stage(planned.change.values)
        return planned._replace(change=dataclasses.replace(planned.change, values=values))

    def commit(self, planned: PlannedChange) -> tuple[int, Update | None]:
        """The new IDs that it rejected, and the update that the backend has yet to apply."""
        kind, change, step, clock, plan = planned
        if plan is None:
            self.expire(step, clock)
            self._index.remove(change.ids)
            return 0, None
        size, rejected = change.ids.size, self._index.rejected()
        slots, fresh = np.empty(size, np.int32), np.empty(size, np.uint8)
        counts = np.ones(size, np.uint32) if change.counts is None else change.counts
        self._index.commit(plan, counts, slots, fresh)
        if kind == Kind.ASSIGN:
            self._rows.copy_in(slots, change.values, change.state)
            return 0, None
        return self._index.rejected() - rejected, Update(self._rows, change, slots, fresh)

    def _reserve_rows(self, slots: int) -> None:
        if slots > MAX_SLOTS:
            raise OutOfMemory(
                f"table {self.table.name!r} would pass {MAX_SLOTS:,} rows on one shard; "
                "reshard to a larger world size"
            )
        self._rows.reserve(slots)

    def expire(self, step: int, clock: int) -> None:
        self._index.expire(step, clock)

    def stats(self) -> TableStats:
        index = self._index
        evicted, expired, rejected = index.counters().sum(axis=0).tolist()
        return TableStats(
            rows=index.size(False),
            bytes=sum(self.footprint()),
            pending=index.size(True),
            evicted=evicted,
            expired=expired,
            rejected=rejected,
            backend=self._backend.name_for(self.table),
        )

    def size(self, buckets: range) -> Size | None:
        """None if those buckets have nothing to save."""
        size = Size(*(int(self._bucket_sizes(pending, buckets).sum()) for pending in (False, True)))
        return size if any(size) or self._index.counters()[self._lines(buckets)].any() else None

    def _lines(self, buckets: range) -> slice:
        return slice(buckets.start - self._buckets.start, buckets.stop - self._buckets.start)

    def _bucket_sizes(self, pending: bool, buckets: range) -> Int64s:
        sizes = np.empty(len(self._buckets), np.int64)
        self._index.bucket_sizes(pending, sizes)
        return sizes[self._lines(buckets)]

    def chunks(self, buckets: range, weights_only: bool) -> Iterator[Chunk]:
        name = self.table.name
        for slots in self._sorted_slots(False, buckets):
            ids, usage = read_records(self._index, slots)
            weights, state = self._rows.copy_out(slots, with_state=not weights_only)
            if weights_only:
                yield Chunk(name, ids, weights=weights)
            else:
                yield Chunk(name, ids, usage, weights, state)
        if weights_only:
            return
        for slots in self._sorted_slots(True, buckets):
            yield Chunk(name, pending=np.column_stack(read_records(self._index, slots, True)))
        if (counters := self._index.counters()[self._lines(buckets)]).any():
            yield Chunk(name, counters=np.column_stack([buckets, counters]))

    def _sorted_slots(self, pending: bool, buckets: range) -> Iterator[Int32s]:
        """Sorts a chunk's worth of buckets at a time, so that memory does not follow the table."""
        sizes, most = self._bucket_sizes(pending, buckets), rows_per_chunk(self.table)
        group = max(1, most // int(sizes.max(initial=1)))
        first = self._lines(buckets).start
        for start in range(0, len(buckets), group):
            part = sizes[start : start + group]
            slots = np.empty(part.sum(), np.int32)
            self._index.sorted_slots(pending, first + start, first + start + part.size, slots)
            for at in range(0, slots.size, most):
                yield slots[at : at + most]

    def load(self, chunk: Chunk) -> None:
        """Adds saved records, which `check_chunk` has passed. `trim` follows the last."""
        try:
            if chunk.ids.size:
                self._reserve_rows(self._index.size(False) + chunk.ids.size)
                slots = np.empty(chunk.ids.size, np.int32)
                self._index.load(False, chunk.ids, chunk.usage, slots)
                self._rows.copy_in(slots, chunk.weights, chunk.state)
            if chunk.pending.size:
                ids, usage = chunk.pending[:, 0].copy(), chunk.pending[:, 1:].copy()
                self._index.load(True, ids, usage, np.empty(ids.size, np.int32))
        except ValueError as error:
            raise InvalidInput(f"table {self.table.name!r}: {error}") from None
        self._index.counters()[chunk.counters[:, 0] - self._buckets.start] = chunk.counters[:, 1:]

    def trim(self, step: int, clock: int) -> int:
        """Drops the loaded records that the capacity or the TTL does not allow; says how many."""
        return self._index.trim(step, clock)


def read_records(
    index: core.TableIndex, slots: Int32s, pending: bool = False
) -> tuple[Int64s, Int64s]:
    """The slots' IDs, and their lines of (count, last step, last clock)."""
    ids, usage = np.empty(slots.size, np.int64), np.empty((slots.size, 3), np.int64)
    index.read(pending, slots, ids, usage)
    return ids, usage
