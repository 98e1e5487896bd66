"""Folds a base and its deltas into the records that a full save would hold."""

from collections.abc import Iterator, Sequence

import numpy as np

from zch.checkpoint.shard_file import ShardFile
from zch.core.digest import COUNTERS, SIZES, WHOLE
from zch.core.native import Int64s
from zch.core.records import (
    COUNT,
    Chunk,
    Size,
    bucket_groups,
    columns_of,
    record_order,
    rows_per_chunk,
)
from zch.core.routing import buckets_of
from zch.tables import Table


class FoldedTable:
    """One table in the same buckets of several files, oldest first.

    It works on a chunk's worth of buckets at a time, and on one bucket at least.
    """

    def __init__(self, table: Table, files: Sequence[ShardFile]) -> None:
        self._table, self._buckets = table, files[0].buckets
        self._layers = [part for file in files if (part := file.part(table.name)) is not None]
        self._counters = np.zeros((len(self._buckets), 3), np.int64)
        # For each bucket, the last layer that holds all of it.
        self._first_layer = np.zeros(len(self._buckets), np.int64)
        for number, layer in enumerate(self._layers):
            self._counters = np.maximum(self._counters, layer.summary[:, COUNTERS])
            self._first_layer[layer.summary[:, WHOLE] != 0] = number

    def size(self) -> Size | None:
        """None if there is nothing to save. It reads only IDs, and verifies nothing."""
        rows = pending = 0
        for buckets in self._groups():
            pieces = [layer.read(buckets, keys_only=True) for layer in self._layers]
            kept_rows, kept_pending = self._survivors(pieces)
            rows, pending = rows + kept_rows.size, pending + kept_pending.size
        return Size(rows, pending) if rows or pending or self._counters.any() else None

    def chunks(self) -> Iterator[Chunk]:
        name, most = self._table.name, rows_per_chunk(self._table)
        for buckets in self._groups():
            pieces = [layer.read(buckets) for layer in self._layers]
            survivors = self._survivors(pieces)
            joined = {
                column: np.concatenate([getattr(piece, column.name) for piece in pieces])
                for column in columns_of(self._table)
            }
            del pieces
            for pending, kept in zip((False, True), survivors, strict=True):
                for part in np.split(kept, range(most, kept.size, most)) if kept.size else ():
                    arrays = {c.name: a[part] for c, a in joined.items() if c.of_pending == pending}
                    yield Chunk(name, **arrays)
        if self._counters.any():
            yield Chunk(name, counters=np.column_stack([self._buckets, self._counters]))

    def _groups(self) -> Iterator[range]:
        sizes = np.sum([layer.summary[:, SIZES].sum(axis=1) for layer in self._layers], axis=0)
        if sizes.any():
            yield from bucket_groups(self._table, self._buckets, sizes)

    def _survivors(self, pieces: Sequence[Chunk]) -> tuple[Int64s, Int64s]:
        """Positions in the pieces' rows end to end, and in their pending lines: each ID's last."""
        parts = [part for piece in pieces for part in (piece.ids, piece.pending[:, 0])]
        ids, sizes = np.concatenate(parts), [len(part) for part in parts]
        layers, is_pending = np.divmod(np.repeat(np.arange(len(parts)), sizes), 2)
        pending_before = np.cumsum(is_pending) - is_pending
        order = record_order(ids)
        last = order[np.append(ids[order[1:]] != ids[order[:-1]], True)[: order.size]]
        last = last[layers[last] >= self._first_layer[buckets_of(ids[last]) - self._buckets.start]]
        rows, waiting = last[is_pending[last] == 0], pending_before[last[is_pending[last] == 1]]
        counts = np.concatenate([piece.pending[:, COUNT] for piece in pieces])
        return rows - pending_before[rows], waiting[counts[waiting] > 0]
