"""On a GPU: from the bags' gradients to a sum for each distinct ID."""

from collections.abc import Sequence

import numpy as np
import torch

from zch.core.batch import HostBatch
from zch.core.native import Counts, Int32s, Int64s
from zch.core.pooling import Sums
from zch.core.rows import Rows
from zch.engine.cuda import structs
from zch.engine.cuda.batch import GpuBatch
from zch.engine.cuda.gpu import Gpu
from zch.engine.cuda.pooling import Pooled, addresses_of, in_memory
from zch.engine.cuda.rows import GpuRows
from zch.engine.tensor.copies import Download, tensor_of

# An ID with more terms gets whole blocks. csrc/cuda/sum.cu says why.
HOT_THRESHOLD = 128


class GpuSums(GpuRows):
    on_device = True

    def __init__(self, batch: GpuBatch, sums: structs.Sums) -> None:
        """The caller has the turn."""
        super().__init__(batch.gpu, sums.flat)
        self._batch, self._sums, self._bounds = batch, sums, batch.float_bounds()
        self._overflows = Download(sums.overflows)
        self._are_finite: bool | None = None

    @property
    def finite(self) -> bool:
        if self._are_finite is None:
            self._are_finite = not self._overflows.arrays()[0].any()
        return self._are_finite

    def overflows(self) -> torch.Tensor | None:
        """Per table, whether a sum is not finite; or None if the host has seen that all are."""
        if self._are_finite:
            return None
        with self.gpu.turn():
            return self._sums.overflows != 0

    def part(self, rank: int) -> Rows:
        return GpuRows(self.gpu, self.tensor[self._bounds[rank] : self._bounds[rank + 1]])

    def added_up(self) -> Sums:
        return self

    lasting = added_up

    def divided(self, divisor: float) -> Sums:
        gpu, sums = self.gpu, self._sums
        with gpu.turn():
            sums = sums._replace(overflows=gpu.full(len(sums.overflows), 0, torch.int32))
            gpu.run_teams("divide_sums", sums.layout.rows, len(sums.flat), sums, float(divisor))
            return GpuSums(self._batch, sums)

    def sum_here(self, batch: HostBatch, parts: Sequence[Rows], where: Int64s) -> Sums:
        return sum_parts(self.gpu, batch, parts, where)


def sum_parts(gpu: Gpu, batch: HostBatch, parts: Sequence[Rows], where: Int64s) -> GpuSums:
    """As for `Sums.sum_here`."""
    twin, (part_of, first_floats) = GpuBatch.like(batch, gpu), where.T
    with gpu.turn():
        flats = [tensor_of(part, gpu.device) for part in parts]
        gpu.keep(flats)
        rows, dims = addresses_of(flats)[part_of] + 4 * first_floats, twin.listing.features["dim"]
        lines = structs.lines(structs.GRADIENT, rows.size, rows=rows, row_stride=dims)
        lines["column_stride"] = 1
        return _sum(twin, lines)


def sum_gradients(
    batch: GpuBatch, gradients: Sequence[torch.Tensor], pooled: Pooled | None = None
) -> GpuSums:
    """`gradients` has a float32 tensor per feature, on the GPU. It may have any strides."""
    gradients = in_memory(batch.gpu, gradients)
    if set(map(torch.Tensor.dim, gradients)) != {2}:
        gradients = [rows.reshape(-1, rows.shape[-1]) for rows in gradients]
    row_stride, column_stride = np.array(list(map(torch.Tensor.stride, gradients))).T
    lines = structs.lines(
        structs.GRADIENT,
        len(gradients),
        rows=addresses_of(gradients),
        row_stride=row_stride,
        column_stride=column_stride,
    )
    if pooled is not None:
        lines["divisors"], lines["winners"] = pooled.divisors, pooled.winners
        batch.gpu.keep(pooled.memory)
    return _sum(batch, lines)


def _sum(batch: GpuBatch, gradients: structs.Lines) -> GpuSums:
    gpu, floats = batch.gpu, batch.float_bounds()[-1]  # It waits for the IDs, outside any turn.
    sizes = np.concatenate([share.sizes for share in batch.shares])
    parts = _hot_parts(batch.counts, sizes, batch.tables.dims)
    distinct, positions, _ = batch.deduplicated
    with gpu.turn():
        overflows = gpu.full(batch.tables.dims.size, 0, torch.int32)
        sums = structs.Sums(batch.upload_layout(), gpu.empty(floats, torch.float32), overflows)
        terms = structs.Terms(gpu.upload(gradients), positions, distinct.starts)
        hot = structs.HotIds(HOT_THRESHOLD, gpu.upload(parts), parts.size)
        arguments = batch.listing.positions, terms, hot, sums
        gpu.run_teams(
            "sum_gradients", sums.layout.rows, floats, *arguments, blocks_before=parts.size
        )
        return GpuSums(batch, sums)


def _hot_parts(counts: Counts, sizes: Int64s, dims: Int32s) -> structs.Lines:
    """The hottest come first, as they take longest. `sizes` go by shard and then by table."""
    rows = np.flatnonzero(counts > HOT_THRESHOLD)
    rows = rows[np.argsort(counts[rows])[::-1]]
    tables = sizes.cumsum().searchsorted(rows, "right") % max(1, dims.size)
    each = -(-dims[tables] // structs.HOT_COLUMNS)
    numbers = np.arange(each.sum()) - structs.firsts(each).repeat(each)
    return structs.lines(
        structs.HOT_PART, numbers.size, row=rows.repeat(each), column=structs.HOT_COLUMNS * numbers
    )
