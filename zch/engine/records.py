"""One table's records on one shard, for snapshots to scan and for checkpoints to load."""

import contextlib
import dataclasses
from typing import NamedTuple, Protocol

import numpy as np

from zch.core.floats import as_floats
from zch.core.native import Bools, Floats, Int32s, Int64s, core
from zch.core.records import COUNT, Chunk, as_stored, rows_per_chunk
from zch.engine.spill import SpillFailed
from zch.errors import InvalidInput, OutOfMemory
from zch.limits import MAX_SLOTS
from zch.tables import Table

_SAMPLED_SLOTS = 1024


@dataclasses.dataclass(frozen=True)
class TableStats:
    """One table's figures. Evicted, expired and rejected count from its creation."""

    rows: int = 0
    max_rows: int | None = None
    bytes: int = 0
    pending: int = 0
    evicted: int = 0
    expired: int = 0
    rejected: int = 0
    backend: str = ""
    # With `spill`. The last two count distinct IDs per call, since the table was loaded.
    spilled_bytes: int = 0
    cache_hits: int = 0
    cache_misses: int = 0

    @property
    def hit_rate(self) -> float | None:
        """The share of the rows asked for that were in memory; None if none has been counted."""
        asked = self.cache_hits + self.cache_misses
        return self.cache_hits / asked if asked else None


class CacheFigures(NamedTuple):
    """Of one table whose rows spill."""

    cached_bytes: int = 0
    spilled_bytes: int = 0
    hits: int = 0
    misses: int = 0


class TableRows(Protocol):
    """One table's weights and optimizer state, by slot, wherever its engine keeps them."""

    def reserve(self, slots: int) -> None:
        """Raises MemoryError, and then loses nothing."""

    def copy_out(self, slots: Int32s, with_state: bool) -> tuple[Floats, Floats]: ...

    def copy_in(self, slots: Int32s, weights: Floats, state: Floats | None) -> None:
        """No state stands for zeros."""

    def move(self, sources: Int32s, targets: Int32s) -> None:
        """Copies rows to other slots, bit for bit."""

    def shrink(self, slots: int) -> None:
        """Gives up the slots from there on. Raises MemoryError, and then loses nothing."""


class Watcher(Protocol):
    """Wants the records of `step` as they were, when a later step changes them."""

    step: int

    def keep(self, pending: bool, lines: Int64s, slots: Int32s, last_changes: Int64s) -> None: ...

    def give_up(self) -> None:
        """There was no memory to hand some over, or the disk failed."""


class TableRecords:
    """The caller locks, as for the engine."""

    def __init__(
        self,
        table: Table,
        buckets: range,
        shard_index: core.ShardIndex,
        opened: core.OpenTable,
        rows: TableRows,
        all_watchers: set[Watcher],
    ) -> None:
        self.table, self.buckets, self.rows = table, buckets, rows
        self._shard_index, self._opened, self._index = shard_index, opened, opened.index
        self._watchers: set[Watcher] = set()
        self._all_watchers = all_watchers

    @property
    def ordinal(self) -> int:
        return self._opened.ordinal

    @property
    def last_change(self) -> int:
        """The last step that may have changed a counter."""
        return self._opened.last_change

    @property
    def bytes(self) -> int:
        footprint = self._opened.footprint()
        return footprint.index + footprint.rows

    @property
    def rows_held(self) -> int:
        return self._index.size(False)

    @property
    def generation(self) -> int:
        """While it stays the same, so do the records' slots."""
        return self._index.generation()

    def stats(self, backend: str, cache: CacheFigures) -> TableStats:
        evicted, expired, rejected = self._index.counters().reshape(-1, 3).sum(axis=0).tolist()
        return TableStats(
            rows=self.rows_held,
            bytes=self.bytes + cache.cached_bytes,
            pending=self._index.size(True),
            evicted=evicted,
            expired=expired,
            rejected=rejected,
            backend=backend,
            spilled_bytes=cache.spilled_bytes,
            cache_hits=cache.hits,
            cache_misses=cache.misses,
        )

    def watch(self, watcher: Watcher) -> None:
        self._watchers.add(watcher)
        self._all_watchers.add(watcher)

    def unwatch(self, watcher: Watcher) -> None:
        """It needs no lock."""
        self._watchers.discard(watcher)
        self._all_watchers.discard(watcher)

    def hand_over(self) -> None:
        """Gives the watchers the records that have just changed, before any row does."""
        for pending in (False, True):
            try:
                displaced = self._index.take_displaced(pending).reshape(-1, 6)
                slots = displaced[:, 4].astype(np.int32)
                for watcher in list(self._watchers):
                    watcher.keep(pending, displaced[:, :4], slots, displaced[:, 5])
            except (MemoryError, SpillFailed):  # The commit must go through.
                for watcher in list(self._watchers):
                    watcher.give_up()

    def compact(self) -> None:
        """Gives the free slots' memory back. Where that itself takes too much, they stay."""
        with contextlib.suppress(MemoryError, SpillFailed):
            self._index.for_moves(rows_per_chunk(self.table), self.rows.move)
            self._index.compact()
            self._shard_index.recount(self._opened)
            self.rows.shrink(self._index.slot_end())

    def compact_if_sparse(self) -> None:
        if self._opened.is_sparse():
            self.compact()

    def expiring(self, clock: int) -> int:
        """About how many records a step at `clock` expires, going by a sample of the slots."""
        end, ttl = self._index.slot_end(), self.table.ttl
        if ttl is None or clock < self._index.next_expiry() or not end:
            return 0
        slots = np.linspace(0, end - 1, min(end, _SAMPLED_SLOTS)).astype(np.int32)
        counts, _, clocks = read_records(self._index, slots)[1].T
        return int(end * np.mean((counts > 0) & (clocks < clock - ttl)))

    def slots_of(self, pending: bool, ids: Int64s) -> Int32s:
        slots = np.empty(ids.size, np.int32)
        self._index.find(pending, ids, slots)
        return slots

    def own(self, buckets: range) -> slice:
        return slice(buckets.start - self.buckets.start, buckets.stop - self.buckets.start)

    def sizes(self, pending: bool, buckets: range) -> Int64s:
        sizes = np.empty(len(self.buckets), np.int64)
        self._index.bucket_sizes(pending, sizes)
        return sizes[self.own(buckets)]

    def counters(self, buckets: range) -> Int64s:
        """As a chunk has them; no lines if all are zero."""
        counters = self._index.counters().reshape(-1, 3)[self.own(buckets)]
        return (
            np.column_stack([buckets, counters]) if counters.any() else np.empty((0, 4), np.int64)
        )

    def sorted_slots(self, pending: bool, buckets: range) -> Int32s:
        slots, own = np.empty(self.sizes(pending, buckets).sum(), np.int32), self.own(buckets)
        self._index.sorted_slots(pending, own.start, own.stop, slots)
        return slots

    def chunk_of(self, lines: Int64s, slots: Int32s, with_state: bool) -> Chunk:
        """A copy of the records that have these lines, with the rows in these slots."""
        weights, state = self.rows.copy_out(slots, with_state)
        return Chunk(
            self.table.name,
            lines[:, 0].copy(),
            lines[:, 1:].copy(),
            as_stored(self.table, weights),
            state,
        )

    def lines(self, pending: bool, slots: Int32s) -> Int64s:
        """Of (id, count, last step, last clock)."""
        return np.column_stack(read_records(self._index, slots, pending))

    def last_changes(self, pending: bool, slots: Int32s) -> Int64s:
        """A record's last step, or a later one that trained its row without counting it."""
        return self._index.last_changes(pending, slots)

    def touched_after(self, pending: bool, steps: Int64s) -> Int32s:
        """The sorted slots of records that have changed after their bucket's entry in `steps`."""
        return self._index.touched_after(pending, steps)

    def count_touched_after(self, pending: bool, steps: Int64s) -> Int64s:
        """How many of those each bucket has."""
        counts = np.empty(len(self.buckets), np.int64)
        self._index.count_touched_after(pending, steps, counts)
        return counts

    def tracks_since(self, step: int, buckets: range) -> Bools:
        """For each bucket, whether `removed_since` still knows all."""
        tracked = np.empty(len(self.buckets), np.bool_)
        self._index.tracks_since(step, tracked)
        return tracked[self.own(buckets)]

    def removed_since(self, step: int, buckets: range) -> Int64s:
        """By bucket and then by ID, for the buckets that are tracked."""
        own = self.own(buckets)
        return self._index.removed_since(own.start, own.stop, step)

    def growth_by(self, rows: int, pending: int) -> core.Footprint:
        """What so many more records add, at most."""
        return self._opened.growth(rows, pending)

    def growth_from(self, chunk: Chunk) -> core.Footprint:
        """What `amend` adds at most."""
        unknown = int(np.count_nonzero(self.slots_of(False, chunk.ids) < 0))
        return self.growth_by(unknown, int(np.count_nonzero(chunk.pending[:, COUNT])))

    def remove(self, ids: Int64s) -> None:
        """Outside a step, so that no delta will hear of it."""
        self._index.watch(max((watcher.step for watcher in list(self._watchers)), default=None))
        self._index.remove(ids, None)
        self._shard_index.recount(self._opened)
        self.hand_over()

    def amend(self, chunk: Chunk) -> None:
        """Applies changes, which `check_chunk` has passed."""
        for bucket in chunk.whole.tolist():
            for pending in (False, True):
                slots = self.sorted_slots(pending, range(bucket, bucket + 1))
                self.remove(read_records(self._index, slots, pending)[0])
        self.remove(np.concatenate([chunk.ids, chunk.pending[:, 0]]))
        self.load(dataclasses.replace(chunk, pending=chunk.pending[chunk.pending[:, COUNT] > 0]))
        if not chunk.whole.size:  # Or the emptied buckets are about to fill again.
            self.compact_if_sparse()

    def load(self, chunk: Chunk) -> None:
        """Adds saved records, which `check_chunk` has passed. `trim` follows the last."""
        try:
            if chunk.ids.size:
                self._reserve_rows(self._index.size(False) + chunk.ids.size)
                slots = np.empty(chunk.ids.size, np.int32)
                self._index.load(False, chunk.ids, chunk.usage, slots)
                self.rows.copy_in(slots, as_floats(chunk.weights), chunk.state)
            if chunk.pending.size:
                ids, usage = chunk.pending[:, 0].copy(), chunk.pending[:, 1:].copy()
                self._index.load(True, ids, usage, np.empty(ids.size, np.int32))
            if chunk.counters.size:
                self._index.set_counters(
                    chunk.counters - np.array([self.buckets.start, 0, 0, 0], np.int64)
                )
        except ValueError as error:
            raise InvalidInput(f"table {self.table.name!r}: {error}") from None
        finally:
            self._shard_index.recount(self._opened)

    def _reserve_rows(self, slots: int) -> None:
        if slots > MAX_SLOTS:
            raise OutOfMemory(
                f"table {self.table.name!r} would pass {MAX_SLOTS:,} rows on one shard; "
                "reshard to a larger world size"
            )
        self.rows.reserve(slots)

    def trim(self, step: int, clock: int) -> int:
        """Drops the loaded records that the capacity or the TTL does not allow; says how many."""
        dropped = self._index.trim(step, clock)
        self._shard_index.recount(self._opened)
        self.compact_if_sparse()
        return dropped


def read_records(
    index: core.TableIndex, slots: Int32s, pending: bool = False
) -> tuple[Int64s, Int64s]:
    """The slots' IDs, and their lines of (count, last step, last clock)."""
    ids, usage = np.empty(slots.size, np.int64), np.empty((slots.size, 3), np.int64)
    index.read(pending, slots, ids, usage)
    return ids, usage
