"""One table's records on one shard: an index, and the rows that it points to."""

import dataclasses
from typing import NamedTuple, Protocol

import numpy as np

from zch.core.declarations import quota_of
from zch.core.native import Bools, Int32s, Int64s, core
from zch.core.records import COUNT, Chunk, Size
from zch.core.routing import buckets_of
from zch.errors import InvalidInput, OutOfMemory
from zch.limits import MAX_SLOTS
from zch.shard.backend import Backend, Read, Update
from zch.shard.interface import Change, Kind, TableStats
from zch.tables import Table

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


class Sighting(NamedTuple):
    """Where a lookup found some IDs. It holds until the index next changes."""

    generation: int
    slots: Int32s


class Watcher(Protocol):
    """Wants the records of `step` as they were, when a later step changes them."""

    step: int

    def keep(self, pending: bool, lines: Int64s, slots: Int32s) -> None: ...


class ShardTable:
    """The caller locks: reads may overlap each other, and nothing else.

    A change goes through `plan`, `reserve` and `commit`. Only the last changes a record.
    """

    def __init__(self, table: Table, seed: int, buckets: range, backend: Backend) -> None:
        self.table = table
        self.buckets, self._backend = buckets, backend
        self.watchers: set[Watcher] = set()
        eviction = core.Eviction[table.eviction or "none"]
        policy = core.Policy(quota_of(table), eviction, table.ttl, table.min_count, False)
        self._index = core.TableIndex(buckets.start, len(buckets), policy)
        self.rows = backend.rows_for(table, seed)
        self._most_pending = 0
        self.last_change = 0  # The last step that may have changed a counter.

    def find(self, ids: Int64s) -> Read:
        return Read(self.rows, ids, self.slots_of(False, ids))

    def sighting(self, read: Read) -> Sighting:
        return Sighting(self._index.generation(), read.slots)

    def slots_of(self, pending: bool, ids: Int64s) -> Int32s:
        slots = np.empty(ids.size, np.int32)
        self._index.find(pending, ids, slots)
        return slots

    def plan(
        self, kind: Kind, change: Change, step: int, clock: int, seen: Sighting | None
    ) -> PlannedChange:
        if kind == Kind.REMOVE:
            return PlannedChange(kind, change, step, clock, None)
        found = seen.slots if seen and seen.generation == self._index.generation() else None
        plan = self._index.plan(change.ids, step, clock, kind == Kind.ASSIGN, found)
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
        return Footprint(self._index.bytes(), self._index.slot_end() * self.rows.row_bytes)

    def growth(self, planned: PlannedChange) -> Footprint:
        if (plan := planned.plan) is None:
            return Footprint(0, 0)
        pending = max(0, plan.pending_slot_end - self._most_pending)
        index, rows = self.growth_by(Size(plan.slot_end - self._index.slot_end(), pending))
        return Footprint(index + plan.clock_bytes, rows)

    def growth_by(self, more: Size) -> Footprint:
        """At most."""
        first_uses = min(sum(more), max(0, len(self.buckets) - self._index.size(False)))
        index = sum(more) * _INDEX_BYTES_PER_ID + first_uses * _INDEX_BYTES_PER_BUCKET
        return Footprint(index, more.rows * self.rows.row_bytes)

    def reserve(self, planned: PlannedChange) -> PlannedChange:
        if (plan := planned.plan) is None:
            return planned
        self._reserve_rows(plan.slot_end)
        self._index.reserve(plan)
        if (values := self._backend.stage(planned.change.values)) is planned.change.values:
            return planned
        return planned._replace(change=dataclasses.replace(planned.change, values=values))

    def commit(self, planned: PlannedChange) -> tuple[int, Update | None]:
        """The new IDs that it rejected, and the update that the backend has yet to apply."""
        kind, change, step, clock, plan = planned
        self.last_change = step
        if plan is None:
            self.expire(step, clock)
            self.remove(change.ids, step)
            return 0, None
        size, rejected = change.ids.size, self._index.rejected()
        slots, fresh = np.empty(size, np.int32), np.empty(size, np.uint8)
        counts = np.ones(size, np.uint32) if change.counts is None else change.counts
        watchers = self._watch()
        self._index.commit(plan, counts, slots, fresh)
        self._hand_over(watchers)
        if kind == Kind.ASSIGN:
            self.rows.copy_in(slots, change.values, change.state)
            return 0, None
        return self._index.rejected() - rejected, Update(self.rows, change, slots, fresh)

    def _reserve_rows(self, slots: int) -> None:
        if slots > MAX_SLOTS:
            raise OutOfMemory(
                f"table {self.table.name!r} would pass {MAX_SLOTS:,} rows on one shard; "
                "reshard to a larger world size"
            )
        self.rows.reserve(slots)

    def expire(self, step: int, clock: int) -> None:
        watchers = self._watch()
        if self._index.expire(step, clock):
            self.last_change = step
        self._hand_over(watchers)

    def remove(self, ids: Int64s, step: int | None) -> None:
        watchers = self._watch()
        self._index.remove(ids, step)
        self._hand_over(watchers)

    def _watch(self) -> list[Watcher]:
        watchers = list(self.watchers)
        self._index.watch(max(watcher.step for watcher in watchers) if watchers else None)
        return watchers

    def _hand_over(self, watchers: list[Watcher]) -> None:
        """After the index has changed, and before any row does."""
        for pending in (False, True) if watchers else ():
            displaced = self._index.take_displaced(pending).reshape(-1, 5)
            for watcher in watchers:
                watcher.keep(pending, displaced[:, :4], displaced[:, 4].astype(np.int32))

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

    def share(self, buckets: range) -> slice:
        return slice(buckets.start - self.buckets.start, buckets.stop - self.buckets.start)

    def sizes(self, pending: bool, buckets: range) -> Int64s:
        sizes = np.empty(len(self.buckets), np.int64)
        self._index.bucket_sizes(pending, sizes)
        return sizes[self.share(buckets)]

    def counters(self, buckets: range) -> Int64s:
        """As a chunk has them; no lines if all are zero."""
        counters = self._index.counters()[self.share(buckets)]
        return (
            np.column_stack([buckets, counters]) if counters.any() else np.empty((0, 4), np.int64)
        )

    def sorted_slots(self, pending: bool, buckets: range) -> Int32s:
        slots, own = np.empty(self.sizes(pending, buckets).sum(), np.int32), self.share(buckets)
        self._index.sorted_slots(pending, own.start, own.stop, slots)
        return slots

    def lines(self, pending: bool, slots: Int32s) -> Int64s:
        """Of (id, count, last step, last clock)."""
        return np.column_stack(read_records(self._index, slots, pending))

    def touched_after(self, pending: bool, steps: Int64s) -> Int32s:
        """The sorted slots of records that are newer than their bucket's entry in `steps`."""
        return self._index.touched_after(pending, steps)

    def tracks_since(self, step: int, buckets: range) -> Bools:
        """For each bucket, whether `removed_since` still knows all."""
        tracked = np.empty(len(self.buckets), np.bool_)
        self._index.tracks_since(step, tracked)
        return tracked[self.share(buckets)]

    def removed_since(self, step: int, buckets: range) -> Int64s:
        own = self.share(buckets)
        return self._index.removed_since(own.start, own.stop, step)

    def growth_from(self, chunk: Chunk) -> Footprint:
        """What `amend` adds at most."""
        unknown = int(np.count_nonzero(self.slots_of(False, chunk.ids) < 0))
        waiting = int(np.count_nonzero(chunk.pending[:, COUNT]))
        return self.growth_by(Size(unknown, waiting))

    def amend(self, chunk: Chunk) -> None:
        """Applies changes, which `check_chunk` has passed."""
        for bucket in chunk.whole.tolist():
            for pending in (False, True):
                slots = self.sorted_slots(pending, range(bucket, bucket + 1))
                self.remove(read_records(self._index, slots, pending)[0], None)
        self.remove(np.concatenate([chunk.ids, chunk.pending[:, 0]]), None)
        self.load(dataclasses.replace(chunk, pending=chunk.pending[chunk.pending[:, COUNT] > 0]))

    def load(self, chunk: Chunk) -> None:
        """Adds saved records, which `check_chunk` has passed. `trim` follows the last."""
        try:
            if chunk.ids.size:
                self._reserve_rows(self._index.size(False) + chunk.ids.size)
                slots = np.empty(chunk.ids.size, np.int32)
                self._index.load(False, chunk.ids, chunk.usage, slots)
                self.rows.copy_in(slots, chunk.weights, chunk.state)
            if chunk.pending.size:
                ids, usage = chunk.pending[:, 0].copy(), chunk.pending[:, 1:].copy()
                self._index.load(True, ids, usage, np.empty(ids.size, np.int32))
        except ValueError as error:
            raise InvalidInput(f"table {self.table.name!r}: {error}") from None
        self._index.counters()[chunk.counters[:, 0] - self.buckets.start] = chunk.counters[:, 1:]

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
