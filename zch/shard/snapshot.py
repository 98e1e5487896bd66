"""A shard's records at one step, or their changes since an earlier one, while steps go on.

Saves, deltas, the journal's compaction, replicas and live resharding all read through this.
Nothing is copied when a snapshot opens. Before a step changes a record that the snapshot has yet
to give, the table hands over the old one, and it waits in a shadow table on the host.
"""

import threading
import time
from collections.abc import Iterator, Mapping

import numpy as np

from zch.core.batch import Share
from zch.core.native import Bools, Floats, Int32s, Int64s
from zch.core.records import (
    LAST_STEP,
    Chunk,
    Size,
    StoreState,
    bucket_groups,
    record_order,
    rows_per_chunk,
)
from zch.core.routing import buckets_of
from zch.core.rows import Found, HostRows, Missing
from zch.engine.host import empty_records
from zch.engine.records import TableRecords
from zch.limits import MAX_CLOCK
from zch.shard.interface import Selection
from zch.shard.tables import ShardTables
from zch.tables import find_table

_WHOLE, _UNWANTED = -1, MAX_CLOCK


class Snapshot:
    """The caller holds the shard's read lock to open it, and to take each chunk."""

    # A reader that takes nothing for so long cannot hold up a commit.
    IDLE_SECONDS = 20.0

    def __init__(self, tables: ShardTables, selection: Selection) -> None:
        self.state: StoreState = tables.state
        self._lost = threading.Event()
        self._engine, self._active = tables.engine, time.monotonic()
        since, step = selection.since, self.state.step
        tracked = since is not None and since >= tables.tracked_since
        written, declared = self._engine.scan(), self.state.tables
        names = sorted(written if tracked or since is None else declared)
        self._tables = {
            name: _TableSnapshot(
                written.get(name)
                or empty_records(find_table(declared, name), self._engine.buckets),
                step,
                selection,
                tracked,
                self._lost,
            )
            for name in (names if selection.table is None else [selection.table])
        }
        self.sizes: Mapping[str, Size] = {
            name: table.size for name, table in self._tables.items() if table.has_chunks
        }
        for table in self._tables.values():
            table.watch()

    def chunks(self) -> Iterator[Chunk]:
        for table in self._tables.values():
            for chunk in table.chunks():
                self._active = time.monotonic()
                yield chunk
            table.close()

    def read(self, share: Share, missing: Missing) -> Found:
        """A lookup as of the snapshot's step. Only before the first chunk is taken."""
        engine = self._engine
        found = engine.read(share, missing)
        rows, flags, ids, slots = found.rows.flat().copy(), found.flags, share.ids, share.slots
        at = at_float = 0
        for table, size in zip(engine.schema.tables_of(share), share.sizes.tolist(), strict=True):
            own = slice(at, at + size)
            lines = rows[at_float : at_float + size * table.dim].reshape(-1, table.dim)
            old = self._tables.get(table.name)  # Or the table was empty.
            newer = old.newer(slots[own]) if old else np.flatnonzero(flags[own])
            flags[own][newer] = False
            if lines.size and newer.size:
                lines[newer] = (
                    engine.initial(table, ids[own][newer]) if missing == Missing.INITIAL else 0
                )
            if old:
                old.bring_back(ids[own], lines, flags[own])
            at, at_float = at + size, at_float + size * table.dim
        return Found(HostRows(rows), flags)

    @property
    def lost(self) -> bool:
        return self._lost.is_set()

    @property
    def idle(self) -> bool:
        return time.monotonic() - self._active > self.IDLE_SECONDS

    def shadow_bytes(self) -> int:
        return sum(table.shadow_bytes() for table in self._tables.values())

    def close(self) -> None:
        """It needs no lock."""
        self._lost.set()
        for table in self._tables.values():
            table.close()


class _TableSnapshot:
    """A record is given if its last step is above its bucket's entry in `_floors`."""

    def __init__(
        self,
        table: TableRecords,
        step: int,
        selection: Selection,
        tracked: bool,
        lost: threading.Event,
    ) -> None:
        buckets = selection.within(table.buckets)
        self.step, self._lost = step, lost
        self._table, self._buckets = table, buckets
        self._weights_only = selection.weights_only
        self._shadow: TableRecords | None = None
        self._overtaken = False
        self._floors = np.full(len(table.buckets), _UNWANTED)
        self._floors[table.own(buckets)] = _WHOLE
        self._counters = table.counters(buckets)
        self._whole: Int64s = np.empty(0, np.int64)
        self._changed: dict[bool, tuple[Int64s, Int32s]] = {}
        if selection.since is None:
            self._sizes = {pending: table.sizes(pending, buckets) for pending in (False, True)}
        else:
            self._sizes = self._list_changes(selection.since, tracked)
            if tracked and table.last_change <= selection.since:
                self._counters = self._counters[:0]
        self.size = Size(*(int(sizes.sum()) for sizes in self._sizes.values()))
        self.has_chunks = bool(any(self.size) or self._counters.size or self._whole.size)

    def _list_changes(self, since: int, tracked: bool) -> dict[bool, Int64s]:
        table, buckets = self._table, self._buckets
        known = table.tracks_since(since, buckets) & tracked
        self._floors[table.own(buckets)][known] = since
        self._whole = buckets.start + np.flatnonzero(~known)
        for pending in (False, True):
            slots = table.touched_after(pending, self._floors)
            self._changed[pending] = table.lines(pending, slots), slots
        gone = table.removed_since(since, buckets)
        gone = np.unique(gone[self._floors_of(gone) != _WHOLE])
        lines = np.concatenate([self._changed[True][0], np.outer(gone, [1, 0, 0, 0])])
        self._changed[True] = lines[record_order(lines[:, 0])], np.zeros(len(lines), np.int32)
        return {
            pending: np.bincount(buckets_of(lines[:, 0]) - buckets.start, minlength=len(buckets))
            for pending, (lines, _) in self._changed.items()
        }

    def _floors_of(self, ids: Int64s) -> Int64s:
        return self._floors[buckets_of(ids) - self._table.buckets.start]

    def watch(self) -> None:
        self._table.watch(self)

    def close(self) -> None:
        self._table.unwatch(self)
        self._shadow = None

    def shadow_bytes(self) -> int:
        return 0 if (shadow := self._shadow) is None else shadow.bytes

    def keep(self, pending: bool, lines: Int64s, slots: Int32s) -> None:
        """Takes records that have just changed or left. Their slots still hold their rows."""
        self._overtaken = True
        # The changes' pending lines were copied when the snapshot opened.
        if self._lost.is_set() or (pending and self._changed):
            return
        try:
            ids, last_steps = lines[:, 0].copy(), lines[:, LAST_STEP]
            wanted = (last_steps <= self.step) & (last_steps > self._floors_of(ids))
            if not wanted.any():
                return
            shadow = self._shadow = self._shadow or empty_records(
                self._table.table, self._table.buckets, self._weights_only
            )
            wanted &= shadow.slots_of(pending, ids) < 0
            shadow.load(self._chunk(self._table, pending, lines[wanted], slots[wanted]))
        except MemoryError:  # The commit must go through.
            self._lost.set()
            self._shadow = None

    def _chunk(self, source: TableRecords, pending: bool, lines: Int64s, slots: Int32s) -> Chunk:
        if pending:
            return Chunk(source.table.name, pending=lines)
        weights, state = source.rows.copy_out(slots, with_state=not self._weights_only)
        return Chunk(source.table.name, lines[:, 0].copy(), lines[:, 1:].copy(), weights, state)

    def newer(self, slots: Int32s) -> Int64s:
        """The places of the slots whose records have changed since the snapshot's step."""
        hits = np.flatnonzero(slots >= 0)
        return hits[self._table.lines(False, slots[hits])[:, LAST_STEP] > self.step]

    def bring_back(self, ids: Int64s, rows: Floats, flags: Bools) -> None:
        if (shadow := self._shadow) is not None:
            slots = shadow.slots_of(False, ids)
            flags[slots >= 0] = True
            if len(rows):
                rows[slots >= 0] = shadow.rows.copy_out(slots[slots >= 0], False)[0]

    def chunks(self) -> Iterator[Chunk]:
        """Sorts a chunk's worth of buckets at a time, so that memory does not follow the table."""
        name, most = self._table.table.name, rows_per_chunk(self._table.table)
        if self._whole.size:
            yield Chunk(name, whole=self._whole)
        sizes = self._sizes[False] + self._sizes[True]
        for buckets in bucket_groups(self._table.table, self._buckets, sizes):
            for pending in (False,) if self._weights_only else (False, True):
                lines, slots = self._listing(pending, buckets)
                for at in range(0, len(lines), most):
                    yield self._read(pending, lines[at : at + most], slots[at : at + most])
            self._floors[self._table.own(buckets)] = _UNWANTED
        if self._counters.size and not self._weights_only:
            yield Chunk(name, counters=self._counters)

    def _listing(self, pending: bool, buckets: range) -> tuple[Int64s, Int32s]:
        """The records' lines in order, and the slots of those that are not in the shadow."""
        if self._changed:
            sizes, first = self._sizes[pending], self._buckets.start
            part = slice(sizes[: buckets.start - first].sum(), sizes[: buckets.stop - first].sum())
            lines, slots = self._changed[pending]
            return lines[part], slots[part]
        slots = self._table.sorted_slots(pending, buckets)
        lines = self._table.lines(pending, slots)
        if not self._overtaken:
            return lines, slots
        older = lines[:, LAST_STEP] <= self.step
        if (shadow := self._shadow) is None:
            return lines[older], slots[older]
        older &= shadow.slots_of(pending, lines[:, 0].copy()) < 0
        kept = shadow.lines(pending, shadow.sorted_slots(pending, buckets))
        lines = np.concatenate([lines[older], kept])
        slots = np.concatenate([slots[older], np.zeros(len(kept), np.int32)])
        order = record_order(lines[:, 0])
        return lines[order], slots[order]

    def _read(self, pending: bool, lines: Int64s, slots: Int32s) -> Chunk:
        chunk = self._chunk(self._table, pending, lines, slots)
        if not pending and (shadow := self._shadow) is not None:
            old = shadow.slots_of(False, chunk.ids)
            kept = np.flatnonzero(old >= 0)
            weights, state = shadow.rows.copy_out(old[kept], not self._weights_only)
            chunk.weights[kept] = weights
            if state.size:
                chunk.state[kept] = state
            shadow.remove(chunk.ids[kept])  # Its slots serve later buckets.
        if self._weights_only:
            return Chunk(chunk.table, chunk.ids, weights=chunk.weights)
        return chunk
