"""A shard's records at one step, or their changes since an earlier one, while steps go on.

Saves, deltas, the journal's compaction, replicas and live resharding all read through this.
Nothing is copied when a snapshot opens. Before a step changes a record that the snapshot has yet
to give, the table hands over the old one, and it waits in a shadow table on the host.
"""

import dataclasses
import threading
import time
from collections.abc import Iterator, Mapping

import numpy as np

from zch.core.native import Int32s, Int64s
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
from zch.limits import MAX_CLOCK
from zch.optim import SGD
from zch.shard.backend import Read
from zch.shard.contents import ShardTables
from zch.shard.interface import Found, Missing, Selection
from zch.shard.native_backend import NativeBackend
from zch.shard.table import ShardTable

_WHOLE, _UNWANTED = -1, MAX_CLOCK


class Snapshot:
    """The caller holds the shard's read lock to open it, and to take each chunk."""

    # A reader that takes nothing for so long cannot hold up a commit.
    IDLE_SECONDS = 20.0

    def __init__(self, contents: ShardTables, selection: Selection) -> None:
        self.state: StoreState = contents.state
        self._lost = threading.Event()
        self._contents, self._active = contents, time.monotonic()
        since, step = selection.since, self.state.step
        tracked = since is not None and since >= contents.tracked_since
        names = sorted(contents.used if tracked or since is None else contents.state.tables)
        self._tables = {
            name: _TableSnapshot(contents.table(name), step, selection, tracked, self._lost)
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

    def lookup(self, ids: Mapping[str, Int64s], missing: Missing) -> dict[str, Found]:
        """Only before the first chunk is taken."""
        reads = {}
        for name, part in ids.items():
            reads[name] = read = self._contents.table(name).find(part)
            if name in self._tables:
                self._tables[name].hide_newer(read)
            else:
                read.slots.fill(-1)
        found = self._contents.read(reads, missing)
        for name in found.keys() & self._tables.keys():
            self._tables[name].bring_back(ids[name], found[name])
        return found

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
        table: ShardTable,
        step: int,
        selection: Selection,
        tracked: bool,
        lost: threading.Event,
    ) -> None:
        buckets = selection.within(table.buckets)
        self.step, self._lost = step, lost
        self._table, self._buckets = table, buckets
        self._weights_only = selection.weights_only
        self._shadow: ShardTable | None = None
        self._overtaken = False
        self._floors = np.full(len(table.buckets), _UNWANTED)
        self._floors[table.share(buckets)] = _WHOLE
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
        self._floors[table.share(buckets)][known] = since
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
        self._table.watchers.add(self)

    def close(self) -> None:
        self._table.watchers.discard(self)
        self._shadow = None

    def shadow_bytes(self) -> int:
        return 0 if (shadow := self._shadow) is None else sum(shadow.footprint())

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
            shadow = self._shadow = self._shadow or self._new_shadow()
            wanted &= shadow.slots_of(pending, ids) < 0
            shadow.load(self._chunk(self._table, pending, lines[wanted], slots[wanted]))
        except MemoryError:  # The commit must go through.
            self._lost.set()
            self._shadow = None

    def _new_shadow(self) -> ShardTable:
        declared = self._table.table
        if self._weights_only:
            declared = dataclasses.replace(declared, optimizer=SGD(momentum=0))
        return ShardTable(declared, 0, self._table.buckets, NativeBackend())

    def _chunk(self, source: ShardTable, pending: bool, lines: Int64s, slots: Int32s) -> Chunk:
        if pending:
            return Chunk(source.table.name, pending=lines)
        weights, state = source.rows.copy_out(slots, with_state=not self._weights_only)
        return Chunk(source.table.name, lines[:, 0].copy(), lines[:, 1:].copy(), weights, state)

    def hide_newer(self, read: Read) -> None:
        hits = np.flatnonzero(read.slots >= 0)
        newer = self._table.lines(False, read.slots[hits])[:, LAST_STEP] > self.step
        read.slots[hits[newer]] = -1

    def bring_back(self, ids: Int64s, found: Found) -> None:
        if (shadow := self._shadow) is not None:
            slots = shadow.slots_of(False, ids)
            found.found[slots >= 0] = True
            if len(found.rows):
                found.rows[slots >= 0] = shadow.rows.copy_out(slots[slots >= 0], False)[0]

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
            self._floors[self._table.share(buckets)] = _UNWANTED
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
            shadow.remove(chunk.ids[kept], None)  # Its slots serve later buckets.
        if self._weights_only:
            return Chunk(chunk.table, chunk.ids, weights=chunk.weights)
        return chunk
