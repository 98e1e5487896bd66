"""`zch.core.pooling` in tensor operations, so that only distinct IDs' rows cross to a GPU or back.

The work is per dim, not per table. `embedding_bag` adds a bag's rows in order; `index_add_` on a
GPU would not.
"""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from zch.core.batch import Batch, Pooling
from zch.core.native import Int32s, Int64s
from zch.core.pooling import Sums
from zch.core.rows import Rows
from zch.engine.tensor.copies import DeviceRows, joined, tensor_of, upload
from zch.engine.tensor.runs import Run, runs_of


class DimGroup:
    """The part of a batch whose tables have one dim. Its IDs, positions and bags count from 0."""

    def __init__(self, batch: Batch, of_bags: Run, of_ids: list[Run]) -> None:
        """`of_ids` has the dim's run in each rank's share."""
        native, self.dim, self.of_ids = batch.native, of_bags.dim, of_ids
        self.features: list[int] = native.feature_order[of_bags.segments].tolist()
        self.bag_counts: list[int] = native.outputs()[::2][self.features].tolist()
        starts = native.bag_starts[of_bags.rows.start : of_bags.rows.stop + 1]
        self.bag_starts, self.lengths = starts - starts[0], np.diff(starts)
        self.sources = native.sources[starts[0] : starts[-1]]
        self._batch, self._first_position = batch, starts[0]
        # Where each rank's IDs of this dim are among all of the batch's.
        firsts = batch.id_bounds()
        self._ranges = [
            (first + run.rows.start, first + run.rows.stop)
            for first, run in zip(firsts, of_ids, strict=False)
        ]

    @functools.cached_property
    def poolings(self) -> Int64s:
        """Per bag."""
        if (lines := self._batch.bags.poolings) is None:
            return np.zeros(1, np.int64)
        return lines[self.features, 0].repeat(self.bag_counts)

    def inverse(self) -> Int32s:
        """Per position, its ID."""
        ids = self._batch.native.inverse[self._first_position :][: self.sources.size]
        starts, stops = np.array(self._ranges, np.int32).T
        shifts = stops - (stops - starts).cumsum(dtype=np.int32)
        inverse: Int32s = ids - (
            shifts[stops.searchsorted(ids, "right")] if starts[1:].size else shifts
        )
        return inverse

    def by_id(self) -> tuple[Int32s, Int32s]:
        """The positions, ID by ID, and where each ID's start."""
        native = self._batch.native
        positions = [native.positions[native.starts[a] : native.starts[b]] for a, b in self._ranges]
        counts = np.concatenate([native.counts[a:b] for a, b in self._ranges])
        starts = np.append(np.int32(0), counts.cumsum(dtype=np.int32))
        return np.concatenate(positions) - self._first_position, starts

    def bag_of_position(self) -> Int32s:
        return np.arange(self.lengths.size, dtype=np.int32).repeat(self.lengths)

    def matrix(self, rows: Sequence[torch.Tensor]) -> torch.Tensor:
        """Its IDs' rows, of all ranks' flat ones."""
        parts = [flat[run.floats] for flat, run in zip(rows, self.of_ids, strict=True)]
        return joined(parts, rows[0].device).view(-1, self.dim)

    def bag_rows(self, by_feature: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return joined([by_feature[f].reshape(-1, self.dim) for f in self.features], device)

    def divisors(self, device: torch.device) -> torch.Tensor | None:
        """Per bag, if any is a mean."""
        if not (means := self.poolings == Pooling.MEAN).any():
            return None
        return upload(np.where(means, self.lengths.clip(1), 1).astype(np.float32), device)[:, None]

    def maxima(self) -> tuple[Int64s, Int64s]:
        """The max-pooled bags that are not empty, and their positions."""
        chosen = (self.poolings == Pooling.MAX) & (self.lengths > 0)
        return np.flatnonzero(chosen), np.flatnonzero(chosen.repeat(self.lengths))


def groups_of(batch: Batch) -> list[DimGroup]:
    bags, dims = batch.native.outputs().reshape(-1, 2)[batch.native.feature_order].T
    by_rank = [{run.dim: run for run in runs_of(s.dims, s.sizes)} for s in batch.shares]
    return [DimGroup(batch, run, [r[run.dim] for r in by_rank]) for run in runs_of(dims, bags)]


def pool(
    batch: Batch, rows: Sequence[Rows], weights: torch.Tensor | None, device: torch.device
) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
    """Each feature's pooled rows, and by dim the winners of max pooling."""
    flats, winners = [tensor_of(part, device) for part in rows], {}
    outputs: dict[int, torch.Tensor] = {}
    for group in groups_of(batch):
        matrix, inverse = group.matrix(flats), group.inverse()
        own = None if weights is None else _gather(weights, group.sources)
        out = _sum_segments(matrix, inverse, group.bag_starts, own)
        if (divisors := group.divisors(device)) is not None:
            out /= divisors
        if (group.poolings == Pooling.MAX).any() and (found := group.maxima())[0].size:
            bags, positions = found
            offsets = upload(np.append(0, group.lengths[bags].cumsum()[:-1]), device)
            each = torch.arange(positions.size, device=device)
            maxima = torch.embedding_bag(_gather(matrix, inverse[positions]), each, offsets, mode=2)
            out[upload(bags, device)], winners[group.dim] = maxima[0], maxima[3]
        # Copies, so that a caller who keeps one output does not keep all.
        several = len(group.features) > 1
        parts = torch.ops.aten.split_with_sizes_copy(out, group.bag_counts) if several else [out]
        outputs.update(zip(group.features, parts, strict=True))
    return [outputs[feature] for feature in range(len(outputs))], winners


def sum_gradients(
    batch: Batch,
    gradients: Sequence[torch.Tensor],
    weights: torch.Tensor | None,
    winners: dict[int, torch.Tensor],
    device: torch.device,
) -> Sums:
    """`gradients` has a float32 tensor per feature, on the device."""
    by_rank: list[list[torch.Tensor]] = [[] for _ in batch.shares]
    for group in groups_of(batch):
        terms, term_of = group.bag_rows(gradients, device), group.bag_of_position()
        if (divisors := group.divisors(device)) is not None:
            terms = terms / divisors
        if group.dim in winners:  # Each of those positions gets a term of its own.
            bags, members = group.maxima()
            routed = terms.new_zeros(members.size, group.dim)
            routed.scatter_(0, winners[group.dim], _gather(terms, bags) + 0.0)
            term_of[members] = len(terms) + np.arange(members.size)
            terms = torch.cat([terms, routed])
        positions, starts = group.by_id()
        own = None if weights is None else _gather(weights, group.sources[positions])
        sums = _sum_segments(terms, term_of[positions], starts, own).view(-1)
        sizes = [run.floats.stop - run.floats.start for run in group.of_ids]
        for parts, part in zip(by_rank, sums.split(sizes), strict=True):
            parts.append(part)
    return DeviceSums(batch, joined([part for parts in by_rank for part in parts], device))


class SummedRows(NamedTuple):
    """What the gradients of one summed feature's per-sample weights need."""

    matrix: torch.Tensor
    lines: Int32s  # Per position, its row of the matrix.
    lengths: Int32s  # Per bag.
    places: Int64s  # Per position, its place among the feature's IDs. Padding has no position.
    size: int

    def weight_gradients(self, gradients: torch.Tensor) -> torch.Tensor:
        """For each ID, its row times its bag's gradient."""
        bags = np.arange(self.lengths.size).repeat(self.lengths)
        products = _gather(gradients.reshape(-1, self.matrix.shape[1]), bags)
        products *= _gather(self.matrix, self.lines)
        # On a CPU, the order of torch's sum would follow its threads.
        sums = products.sum(1) if products.is_cuda else torch.from_numpy(products.numpy().sum(1))
        return sums.new_zeros(self.size).index_copy_(0, upload(self.places, sums.device), sums)


def summed_rows(
    batch: Batch, rows: Sequence[torch.Tensor], features: Collection[int]
) -> dict[int, SummedRows]:
    """Of those features. `rows` go by rank."""
    found = {}
    for group in groups_of(batch):
        matrix, inverse = group.matrix(rows), group.inverse()
        bounds = itertools.pairwise([0, *itertools.accumulate(group.bag_counts)])
        for feature, (first, stop) in zip(group.features, bounds, strict=True):
            if feature in features:
                own = slice(group.bag_starts[first], group.bag_starts[stop])
                start, end = int(batch.bags.starts[feature]), int(batch.bags.stops[feature])
                places = group.sources[own].astype(np.int64) - start
                lengths = group.lengths[first:stop]
                found[feature] = SummedRows(matrix, inverse[own], lengths, places, end - start)
    return found


class DeviceSums(DeviceRows):
    on_device = True

    def __init__(self, batch: Batch, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self._batch, self._bounds = batch, batch.float_bounds()

    @functools.cached_property
    def finite(self) -> bool:
        return bool(self.tensor.isfinite().all())

    def part(self, rank: int) -> Rows:
        return DeviceRows(self.tensor[self._bounds[rank] : self._bounds[rank + 1]])

    def added_up(self) -> Sums:
        return self

    lasting = added_up

    def divided(self, divisor: float) -> Sums:
        return DeviceSums(self._batch, self.tensor.div_(divisor))

    def sum_here(self, batch: Batch, parts: Sequence[Rows], where: Int64s) -> Sums:
        device = self.tensor.device
        flats = [tensor_of(part, device) for part in parts]
        gradients = [
            flats[part][first : first + bags * dim]
            for (part, first), (bags, dim) in zip(where.tolist(), batch.outputs(), strict=True)
        ]
        return sum_gradients(batch, gradients, None, {}, device)


def _gather(rows: torch.Tensor, index: Int32s | Int64s) -> torch.Tensor:
    return rows.index_select(0, upload(index, rows.device))


def _sum_segments(
    rows: torch.Tensor, index: Int32s, starts: Int32s, weights: torch.Tensor | None
) -> torch.Tensor:
    """Sums `weights[k] * rows[index[k]]` over each segment of k, left to right."""
    if not index.size:
        return rows.new_zeros(starts.size - 1, rows.shape[1])
    if weights is not None:  # Apart from the sum, or the two might be fused.
        rows, index = _gather(rows, index) * weights[:, None], np.arange(index.size, dtype=np.int32)
    elif index.size == starts.size - 1 and (np.diff(starts) == 1).all():
        return _gather(rows, index)  # Unlike a sum, it keeps the sign of a zero.
    positions, offsets = upload(index, rows.device), upload(starts[:-1], rows.device)
    return torch.nn.functional.embedding_bag(positions, rows.contiguous(), offsets, mode="sum")
