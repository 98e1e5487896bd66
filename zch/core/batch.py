"""Deduplicated IDs, and sums over them in a fixed order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zch.core.arrays import Rows, Sums, all_finite, gather, join_rows, on_host, sum_segments
from zch.core.native import Counts, Int32s, Int64s, core
from zch.core.routing import BUCKETS
from zch.limits import MAX_COUNT


class Batch:
    """The distinct IDs of a flat array, ordered by bucket so that a shard's share is one slice.

    Position p holds ID `inverse[p]`. ID k is at `positions[starts[k]:starts[k + 1]]`, ascending.
    """

    def __init__(self, ids: Int64s) -> None:
        distinct = np.empty(ids.size, np.int64)
        counts = np.empty(ids.size, np.uint32)
        starts = np.empty(ids.size + 1, np.int32)
        self.inverse: Int32s = np.empty(ids.size, np.int32)
        self.positions: Int32s = np.empty(ids.size, np.int32)
        self.bucket_starts: Int32s = np.empty(BUCKETS + 1, np.int32)
        size = core.deduplicate(
            ids, distinct, counts, self.inverse, self.positions, starts, self.bucket_starts
        )
        self.ids: Int64s = distinct[:size]
        self.counts: Counts = counts[:size]
        self.starts: Int32s = starts[: size + 1]

    def first_positions(self) -> Int32s:
        return self.positions[self.starts[:-1]]

    def expand(self, rows: Rows) -> Rows:
        """From one row per distinct ID to one per position."""
        return gather(rows, self.inverse)


class BatchOfBags(NamedTuple):
    """Bag b holds the batch's positions from `starts[b]` to `starts[b + 1]`."""

    batch: Batch
    starts: Int32s


class Gradients(NamedTuple):
    """One summed gradient per distinct ID, ordered by bucket."""

    ids: Int64s
    counts: Counts
    values: Rows
    bucket_starts: Int32s
    finite: bool

    @staticmethod
    def summed(
        batch: Batch,
        rows: Rows,
        row_of: Int32s | None = None,
        weights: Rows | None = None,
        defer: bool = False,
    ) -> "Gradients":
        """Position p adds `weights[p] * rows[row_of[p]]` to its ID, in batch order.

        With `defer` the values may be `Sums`, so `rows` must not change while they are in use.
        """
        index = batch.positions if row_of is None else row_of.take(batch.positions)
        weights = None if weights is None else gather(weights, batch.positions)
        if defer and _moderate(rows) and (weights is None or _moderate(weights)):
            sums = Sums(rows, index, batch.starts, weights)
            return Gradients(batch.ids, batch.counts, sums, batch.bucket_starts, True)
        values, finite = sum_segments(rows, index, batch.starts, weights)
        finite = all_finite(values) if finite is None else finite
        return Gradients(batch.ids, batch.counts, values, batch.bucket_starts, finite)

    @staticmethod
    def merged(parts: Sequence[tuple[Int64s, Counts, Rows]]) -> "Gradients":
        """Adds up (ids, counts, values) by ID, in the order of `parts`."""
        ids, counts, values = zip(*parts, strict=True)
        batch = Batch(np.concatenate(ids))
        total = Gradients.summed(batch, join_rows(values))
        occurrences = np.bincount(batch.inverse, np.concatenate(counts), batch.ids.size)
        capped = np.minimum(occurrences, MAX_COUNT).astype(np.uint32)
        return Gradients(total.ids, capped, total.values, total.bucket_starts, total.finite)


def _moderate(values: Rows) -> bool:
    return isinstance(values, np.ndarray) and core.all_moderate(values)


def squares_by_bucket(ids: Int64s, values: Rows) -> "np.typing.NDArray[np.float64]":
    """Each bucket's sum of squared values. IDs are distinct, and keep their order in a bucket."""
    batch = Batch(ids)
    squares = np.empty(BUCKETS, np.float64)
    core.sum_squares(on_host(values), batch.first_positions(), batch.bucket_starts, squares)
    return squares
