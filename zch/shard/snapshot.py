"""A shard's records at one step, or their changes since an earlier one, while steps go on.

Saves, deltas, the journal's compaction, replicas and live resharding all read through this.
Nothing is copied when a snapshot opens. Before a step changes a record that the snapshot has yet
to give, the table hands over the old one, and it waits in a shadow table on the host.
"""

import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zch import limits
from zch.core.batch import Share
from zch.core.native import Bools, Floats, Int32s, Int64s
from zch.core.records import (
    Chunk,
    Size,
    StoreState,
    as_stored,
    bucket_runs,
    record_bytes,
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
_LINE_BYTES = 32
# What a record takes while a commit hands it over, even to a snapshot that no longer wants it.
_HANDOVER_BYTES = 6 * _LINE_BYTES


class _Listing(NamedTuple):
    """Records in order, as they were at the snapshot's step."""

    lines: Int64s
    slots: Int32s  # Of those that are not in the shadow, while the table has this generation.
    generation: int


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
        if selection.table is not None:
            names = [find_table(declared, selection.table).name]
        self._tables = {
            name: _TableSnapshot(written[name], step, selection, tracked, self._lost)
            for name in names
            if name in written
        }
        # A table that was never written here may have had records at `since`, before a load.
        self._emptied = np.array(selection.within(self._engine.buckets), np.int64)
        if tracked or since is None:
            self._emptied = self._emptied[:0]
        self.sizes: Mapping[str, Size] = {
            name: table.size if table else Size(0, 0)
            for name, table in zip(names, map(self._tables.get, names), strict=True)
            if (table.has_chunks if table else self._emptied.size)
        }
        for table in self._tables.values():
            table.watch()

    def chunks(self) -> Iterator[Chunk]:
        for name in self.sizes:
            table = self._tables.get(name)
            for chunk in table.chunks() if table else [Chunk(name, whole=self._emptied)]:
                self._active = time.monotonic()
                yield chunk
            if table:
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
        """What it holds, and what the step that is prepared may add beyond its own size."""
        held = sum(table.shadow_bytes() for table in self._tables.values())
        for name, rows in self._engine.leaving().items():
            table = self._tables.get(name)
            held += rows * (_HANDOVER_BYTES + (table.bytes_per_leaving_row() if table else 0))
        return held

    def close(self) -> None:
        """It needs no lock."""
        self._lost.set()
        for table in self._tables.values():
            table.close()


class _TableSnapshot:
    """A record is given if its last change is above its bucket's entry in `_floors`.

    There may be thousands of these, so what one keeps per bucket takes a byte or two.
    """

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
        self._weights_only, self._without_rows = selection.weights_only, selection.without_rows
        self._shadow: TableRecords | None = None
        self._overtaken = self._closed = False
        self._since, self._is_delta = selection.since, selection.since is not None
        self._unsent = buckets
        self._comes_whole = np.ones(len(buckets), np.bool_)
        self._counters = table.counters(buckets)
        self._gone: Int64s = np.empty(0, np.int64)  # In order. The table's own log may forget them.
        self._gone_sizes = self._gone  # Per bucket, if there are any.
        if selection.since is None:
            sizes = {pending: table.sizes(pending, buckets) for pending in (False, True)}
        else:
            sizes = self._count_changes(selection.since, tracked)
            if tracked and table.last_change <= selection.since:
                self._counters = self._counters[:0]
        self._sizes = {pending: _narrowed(counts) for pending, counts in sizes.items()}
        self.size = Size(*(int(sizes.sum()) for sizes in self._sizes.values()))
        self.has_chunks = bool(any(self.size) or self._counters.size or self._whole().size)

    def _count_changes(self, since: int, tracked: bool) -> dict[bool, Int64s]:
        table, buckets = self._table, self._buckets
        if tracked:
            self._comes_whole = ~table.tracks_since(since, buckets)
            self._gone = table.removed_since(since, buckets)
        gone_sizes = np.bincount(buckets_of(self._gone) - buckets.start, minlength=len(buckets))
        self._gone_sizes, floors = _narrowed(gone_sizes), self._floors(buckets)
        rows, pending = (
            table.count_touched_after(pending, floors)[table.own(buckets)]
            for pending in (False, True)
        )
        return {False: rows, True: pending + gone_sizes}

    def _whole(self) -> Int64s:
        """The buckets that a delta replaces."""
        return self._buckets.start + np.flatnonzero(self._comes_whole & self._is_delta)

    def _floors(self, wanted: range) -> Int64s:
        """For each of the shard's buckets."""
        floors = np.full(len(self._table.buckets), _UNWANTED)
        whole = self._comes_whole[self._own(wanted)]
        floors[self._table.own(wanted)] = np.where(whole, _WHOLE, self._since or 0)
        return floors

    def _floors_of(self, ids: Int64s) -> Int64s:
        return self._floors(self._unsent)[buckets_of(ids) - self._table.buckets.start]

    def watch(self) -> None:
        self._table.watch(self)

    def close(self) -> None:
        self._table.unwatch(self)
        self._shadow, self._closed = None, True

    def give_up(self) -> None:
        self._lost.set()
        self._shadow = None

    def shadow_bytes(self) -> int:
        return self._gone.nbytes + (0 if (shadow := self._shadow) is None else shadow.bytes)

    def bytes_per_leaving_row(self) -> int:
        """On average. One that is still wanted is copied twice: to a chunk, and to the shadow."""
        wanted = 0.0 if self._closed else len(self._unsent) / len(self._table.buckets)
        return int(2 * wanted * record_bytes(self._table.table))

    def keep(self, pending: bool, lines: Int64s, slots: Int32s, last_changes: Int64s) -> None:
        """Takes records that have just changed or left. Their slots still hold their rows."""
        self._overtaken = True
        if self._lost.is_set():
            return
        ids = lines[:, 0].copy()
        wanted = (last_changes <= self.step) & (last_changes > self._floors_of(ids))
        if not wanted.any():
            return
        shadow = self._shadow = self._shadow or empty_records(
            self._table.table, self._table.buckets, self._weights_only
        )
        wanted &= shadow.slots_of(pending, ids) < 0
        shadow.load(self._chunk(pending, lines[wanted], slots[wanted]))

    def _chunk(self, pending: bool, lines: Int64s, slots: Int32s) -> Chunk:
        source = self._table
        if pending:
            return Chunk(source.table.name, pending=lines)
        return source.chunk_of(lines, slots, with_state=not self._weights_only)

    def newer(self, slots: Int32s) -> Int64s:
        """The places of the slots whose records have changed since the snapshot's step."""
        hits = np.flatnonzero(slots >= 0)
        return hits[self._table.last_changes(False, slots[hits]) > self.step]

    def bring_back(self, ids: Int64s, rows: Floats, flags: Bools) -> None:
        if (shadow := self._shadow) is not None:
            slots = shadow.slots_of(False, ids)
            flags[slots >= 0] = True
            if len(rows):
                rows[slots >= 0] = shadow.rows.copy_out(slots[slots >= 0], False)[0]

    def chunks(self) -> Iterator[Chunk]:
        """Sorts a run of buckets at a time, so that memory does not follow the table."""
        name, most = self._table.table.name, rows_per_chunk(self._table.table)
        if (whole := self._whole()).size:
            yield Chunk(name, whole=whole)
        # To find changes may take a pass over the whole table, so it pays to list more at once.
        listed = max(most, limits.CHUNK_BYTES // _LINE_BYTES) if self._is_delta else most
        sizes = np.add(*self._sizes.values(), dtype=np.int64)
        for buckets in bucket_runs(self._buckets, sizes, listed):
            rows = self._listing(False, buckets)
            pending = rows.lines[:0] if self._weights_only else self._pending_lines(buckets)
            for at in range(0, len(rows.lines), most):
                yield self._read(rows, slice(at, at + most))
            self._unsent = range(buckets.stop, self._buckets.stop)
            for at in range(0, len(pending), most):
                yield Chunk(name, pending=pending[at : at + most])
        if self._counters.size and not self._weights_only:
            yield Chunk(name, counters=self._counters)

    def _own(self, buckets: range) -> slice:
        return slice(buckets.start - self._buckets.start, buckets.stop - self._buckets.start)

    def _listing(self, pending: bool, buckets: range) -> _Listing:
        table = self._table
        if not self._sizes[pending][self._own(buckets)].any():
            return _Listing(np.empty((0, 4), np.int64), np.empty(0, np.int32), table.generation)
        if self._is_delta:
            slots = table.touched_after(pending, self._floors(buckets))
        else:
            slots = table.sorted_slots(pending, buckets)
        lines = table.lines(pending, slots)
        if not self._overtaken:
            return _Listing(lines, slots, table.generation)
        older = table.last_changes(pending, slots) <= self.step
        if (shadow := self._shadow) is None:
            return _Listing(lines[older], slots[older], table.generation)
        older &= shadow.slots_of(pending, lines[:, 0].copy()) < 0
        kept = shadow.lines(pending, shadow.sorted_slots(pending, buckets))
        lines = np.concatenate([lines[older], kept])
        slots = np.concatenate([slots[older], np.zeros(len(kept), np.int32)])
        order = record_order(lines[:, 0])
        return _Listing(lines[order], slots[order], table.generation)

    def _pending_lines(self, buckets: range) -> Int64s:
        """In changes, an ID that is gone has a line of zeros among them."""
        lines = self._listing(True, buckets).lines
        self._drop_from_shadow(lines[:, 0].copy())
        if not self._gone.size:
            return lines
        own = self._own(buckets)
        gone = self._gone[self._gone_sizes[: own.start].sum() : self._gone_sizes[: own.stop].sum()]
        lines = np.concatenate([lines, np.outer(gone, [1, 0, 0, 0])])
        return lines[record_order(lines[:, 0])]

    def _read(self, listing: _Listing, part: slice) -> Chunk:
        table, lines, slots = self._table, listing.lines[part], listing.slots[part]
        ids = lines[:, 0].copy()
        if listing.generation != table.generation:  # A compaction may have moved them.
            slots = table.slots_of(False, ids)
        # The last ID's bucket may go on in the next chunk.
        self._unsent = range(int(buckets_of(ids[-1:])[0]), self._buckets.stop)
        if self._without_rows:
            self._drop_from_shadow(ids)
            return Chunk(table.table.name, ids, lines[:, 1:].copy())
        if (shadow := self._shadow) is None:
            weights, state = table.rows.copy_out(slots, not self._weights_only)
        else:
            weights, state = self._merged_rows(shadow, shadow.slots_of(False, ids), slots)
            self._drop_from_shadow(ids)
        weights = as_stored(table.table, weights)
        if self._weights_only:
            return Chunk(table.table.name, ids, weights=weights)
        return Chunk(table.table.name, ids, lines[:, 1:].copy(), weights, state)

    def _merged_rows(
        self, shadow: TableRecords, old: Int32s, slots: Int32s
    ) -> tuple[Floats, Floats]:
        """From the shadow's slots `old` where it has them, and else from the table's `slots`."""
        kept, with_state = old >= 0, not self._weights_only
        old_weights, old_state = shadow.rows.copy_out(old[kept], with_state)
        if kept.all():
            return old_weights, old_state
        # Any slot in use stands in for those that are overwritten next.
        weights, state = self._table.rows.copy_out(
            np.where(kept, slots[kept.argmin()], slots), with_state
        )
        weights[kept] = old_weights
        if old_state.size:
            state[kept] = old_state
        return weights, state

    def _drop_from_shadow(self, ids: Int64s) -> None:
        if (shadow := self._shadow) is not None:
            shadow.remove(ids)
            shadow.compact_if_sparse()


def _narrowed(counts: Int64s) -> NDArray[Any]:
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))
