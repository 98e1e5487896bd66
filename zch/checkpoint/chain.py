"""Folds a base and its deltas into the records that a full save would hold."""

from collections.abc import Iterator, Sequence

import numpy as np

from zch.checkpoint.shard_file import KEY_COLUMNS, TablePart
from zch.core.digest import COUNTERS, WHOLE
from zch.core.native import Int64s, core
from zch.core.records import Chunk, bucket_groups, columns_of, rows_per_chunk
from zch.core.routing import buckets_of
from zch.tables import Table


class FoldedTable:
    """One table in the same buckets of several files.

    It folds a chunk's worth of the deltas into one set of changes, and lays that over the base, a
    chunk's worth at a time. So a small delta is read once, however large the base is. A chunk's
    worth is one bucket at least.
    """

    def __init__(
        self, table: Table, buckets: range, base: TablePart | None, deltas: Sequence[TablePart]
    ) -> None:
        self.name = table.name
        self._table, self._buckets, self._base, self._deltas = table, buckets, base, deltas
        self._counters = np.zeros((len(buckets), 3), np.int64)
        # For each bucket, the last delta that holds all of it, or -1.
        self._last_whole = np.full(len(buckets), -1, np.int64)
        for part in [base, *deltas]:
            if part is not None and part.has_counters:
                np.maximum(self._counters, part.summary[:, COUNTERS], out=self._counters)
        for number, delta in enumerate(deltas):
            if delta.has_whole:
                self._last_whole[delta.summary[:, WHOLE] != 0] = number

    def counts(self) -> Int64s:
        """Each bucket's sizes and counters. It reads only IDs, and verifies nothing."""
        sizes = np.zeros((2, len(self._buckets)), np.int64)
        for chunk in self._records(keys_only=True):
            for total, ids in zip(sizes, (chunk.ids, chunk.pending[:, 0]), strict=True):
                total += np.bincount(buckets_of(ids) - self._buckets.start, minlength=total.size)
        return np.column_stack([*sizes, self._counters])

    def chunks(self) -> Iterator[Chunk]:
        most = rows_per_chunk(self._table)
        for records in self._records(keys_only=False):
            for pending, lines in ((False, len(records.ids)), (True, len(records.pending))):
                names = [c.name for c in columns_of(self._table) if c.of_pending == pending]
                for at in range(0, lines, most):
                    yield Chunk(
                        self.name, **{n: getattr(records, n)[at : at + most] for n in names}
                    )
        if self._counters.any():
            yield Chunk(self.name, counters=np.column_stack([self._buckets, self._counters]))

    def _records(self, keys_only: bool) -> Iterator[Chunk]:
        """Whole buckets, in order."""
        changed = np.zeros(len(self._buckets), np.int64)
        for delta in self._deltas:
            changed += delta.bucket_lines()
        total = changed + self._base.bucket_lines() if self._base else changed
        # There the changes, which are the second layer, are all that counts.
        replaced = (self._last_whole >= 0).astype(np.int64)
        for outer in bucket_groups(self._table, self._buckets, changed):
            layers = [delta.read(outer, keys_only) for delta in self._deltas]
            changes = self._fold(layers, outer, self._last_whole, keys_only, keep_removals=True)
            for inner in bucket_groups(self._table, outer, total[self._lines(outer)]):
                layers = [self._base.read(inner, keys_only) if self._base else Chunk(self.name)]
                layers.append(changes.within(inner))
                yield self._fold(layers, inner, replaced, keys_only, keep_removals=False)

    def _fold(
        self,
        layers: list[Chunk],
        buckets: range,
        first_layers: Int64s,
        keys_only: bool,
        keep_removals: bool,
    ) -> Chunk:
        """Each ID's last version. It empties `layers`, so that their memory is freed."""
        keys = [(layer.ids, layer.pending) for layer in layers]
        first_layers = first_layers[self._lines(buckets)]
        positions = core.last_versions(keys, buckets.start, first_layers, keep_removals)
        arrays = {}
        for column in columns_of(self._table):
            if not keys_only or column.name in KEY_COLUMNS:
                kept = positions[column.of_pending]
                arrays[column.name] = out = np.empty((kept.size, *column.line), column.dtype)
                core.gather_lines([getattr(layer, column.name) for layer in layers], kept, out)
        layers.clear()
        return Chunk(self.name, **arrays)

    def _lines(self, buckets: range) -> slice:
        return slice(buckets.start - self._buckets.start, buckets.stop - self._buckets.start)
