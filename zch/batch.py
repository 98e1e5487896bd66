"""Deduplicated IDs, and sums over them in a fixed order."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zch.arrays import Rows, all_finite, gather, join_rows, on_host, sum_segments
from zch.limits import MAX_COUNT
from zch.native import Counts, Int32s, Int64s, core
from zch.routing import BUCKETS


class Batch:
    """The distinct IDs of a flat array, ordered by bucket so that a shard's share is one slice."""

    def __init__(self, ids: Int64s) -> None:
        distinct = np.empty(ids.size, np.int64)
        counts = np.empty(ids.size, np.uint32)
        self.inverse: Int32s = np.empty(ids.size, np.int32)
        self.bucket_starts: Int32s = np.empty(BUCKETS + 1, np.int32)
        size = core.deduplicate(ids, distinct, counts, self.inverse, self.bucket_starts)
        self.ids: Int64s = distinct[:size]
        self.counts: Counts = counts[:size]

    @functools.cached_property
    def occurrences(self) -> tuple[Int32s, Int32s]:
        """(positions, starts): ID k stands at `positions[starts[k]:starts[k + 1]]`, ascending."""
        positions = np.empty(self.inverse.size, np.int32)
        starts = np.empty(self.ids.size + 1, np.int32)
        core.group_positions(self.inverse, starts, positions)
        return positions, starts

    def first_positions(self) -> Int32s:
        positions, starts = self.occurrences
        return positions[starts[:-1]]

    def expand(self, rows: Rows) -> Rows:
        """From one row per distinct ID to one per position."""
        return gather(rows, self.inverse)


@dataclass(frozen=True)
class Gradients:
    """One summed gradient per distinct ID, ordered by bucket."""

    ids: Int64s
    counts: Counts
    values: Rows
    bucket_starts: Int32s
    finite: bool

    @staticmethod
    def summed(
        batch: Batch, rows: Rows, row_of: Int32s | None = None, weights: Rows | None = None
    ) -> "Gradients":
        """Position p adds `weights[p] * rows[row_of[p]]` to its ID, in batch order."""
        positions, starts = batch.occurrences
        values, finite = sum_segments(
            rows,
            positions if row_of is None else row_of.take(positions),
            starts,
            None if weights is None else gather(weights, positions),
        )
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


def squares_by_bucket(ids: Int64s, values: Rows) -> "np.typing.NDArray[np.float64]":
    """Each bucket's sum of squared values. IDs are distinct, and keep their order in a bucket."""
    batch = Batch(ids)
    squares = np.empty(BUCKETS, np.float64)
    core.sum_squares(on_host(values), batch.first_positions(), batch.bucket_starts, squares)
    return squares
