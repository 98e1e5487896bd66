"""From a lookup's rows to users' tensors, and from their gradients to sums, where the batch is."""

import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch

from zch.core import pooling
from zch.core.batch import HostBatch
from zch.core.gradients import Gradients
from zch.core.native import Floats, Int32s
from zch.core.pooling import DeferredSums, Sums
from zch.core.rows import Rows
from zch.engine.cuda import pooling as gpu_pooling
from zch.engine.cuda.batch import GpuBatch
from zch.engine.cuda.startup import usable_gpu
from zch.engine.cuda.structs import firsts
from zch.engine.cuda.sums import GpuSums, sum_gradients
from zch.engine.tensor.copies import download, upload
from zch.tensors import CPU, AnyBatch, Shape
from zch.transport.transport import Lookup


class SummedRows(Protocol):
    """What the gradients of one summed feature's per-sample weights need."""

    def weight_gradients(self, gradients: torch.Tensor) -> torch.Tensor:
        """For each ID, its row times its bag's gradient."""


class Pooled(Protocol):
    """What a lookup's pooling leaves for its gradients."""

    @property
    def learned(self) -> Mapping[int, SummedRows]: ...

    def sums(self, gradients: Sequence[torch.Tensor]) -> Sums:
        """From a float32 tensor per feature, on the batch's device."""


def pool(
    lookup: Lookup[AnyBatch],
    shapes: Sequence[Shape],
    weights: torch.Tensor | None = None,
    learned: Collection[int] = (),
) -> tuple[list[torch.Tensor], Pooled]:
    """A tensor per feature, of its shape and then its dim. `learned` weights need gradients.

    Each has memory of its own, so users may change one in place, or keep it without the others.
    Bags that are side by side give a single tensor, with every feature's columns.
    """
    batch, dims = lookup.batch, lookup.batch.tables.feature_dims
    if batch.bags.side_by_side:
        shapes, dims = shapes[:1], [sum(dims)]
    whole = map(operator.add, shapes, zip(dims, strict=True))
    if isinstance(batch, GpuBatch):  # It has its weights.
        return _pool_on_gpu(batch, lookup.rows(), list(whole), learned)
    array = None if weights is None else weights.numpy()
    if lookup.placed is None:
        floats, winners = pooling.pool(batch, lookup.rows(), array)
    else:
        floats, winners = pooling.Pooled(lookup.placed)
    outputs = list(map(torch.from_numpy, map(np.ndarray.reshape, floats, whole)))
    summed = pooling.summed_rows(batch, lookup.rows(), learned) if learned else {}
    wrapped = {feature: _SummedOnHost(rows) for feature, rows in summed.items()}
    return outputs, _PooledOnHost(batch, array, winners, wrapped)


def _pool_on_gpu(
    batch: GpuBatch, rows: list[Rows], shapes: list[Shape], learned: Collection[int]
) -> tuple[list[torch.Tensor], Pooled]:
    gpu, listing = batch.gpu, batch.listing
    with gpu.turn():
        empty = functools.partial(torch.empty, dtype=torch.float32, device=gpu.device)
        outputs, located = list(map(empty, shapes)), gpu_pooling.locate(batch, rows)
        addresses, stride = gpu_pooling.addresses_of(outputs), None
        if batch.bags.side_by_side:
            addresses, stride = addresses + 4 * firsts(listing.features["dim"]), shapes[0][-1]
        pooled = gpu_pooling.pool(listing, located, addresses, stride)
        summed = gpu_pooling.summed_rows(listing, located, learned) if learned else {}
    return outputs, _PooledOnGpu(batch, pooled, summed)


class _SummedOnHost(NamedTuple):
    rows: pooling.SummedRows

    def weight_gradients(self, gradients: torch.Tensor) -> torch.Tensor:
        array = gradients.to(CPU, torch.float32).contiguous().numpy(force=True)
        return torch.from_numpy(self.rows.weight_gradients(array))


class _PooledOnHost(NamedTuple):
    batch: HostBatch
    weights: Floats | None
    winners: Int32s
    learned: Mapping[int, SummedRows]

    def sums(self, gradients: Sequence[torch.Tensor]) -> Sums:
        # A slice of a wider gradient, as `cat` gives, is read where it is.
        arrays = [
            (g if g.dim() == 2 and g.stride(1) == 1 else g.contiguous()).numpy(force=True)
            for g in gradients
        ]
        return DeferredSums(self.batch, arrays, self.weights, self.winners)


class _PooledOnGpu(NamedTuple):
    batch: GpuBatch
    pooled: gpu_pooling.Pooled
    learned: Mapping[int, SummedRows]

    def sums(self, gradients: Sequence[torch.Tensor]) -> Sums:
        return sum_gradients(self.batch, gradients, self.pooled)


def summed(batch: AnyBatch, gradients: Sequence[Floats | torch.Tensor]) -> Sums:
    """Of what `rows_for` gave for each feature. The arrays must not change until the step."""
    if isinstance(batch, HostBatch):
        if set(map(type, gradients)) <= {np.ndarray}:
            return DeferredSums(batch, cast(Sequence[Floats], gradients))
        device = next(rows.device for rows in gradients if isinstance(rows, torch.Tensor))
        if (gpu := usable_gpu(device)) is None:
            arrays = [download(g) if isinstance(g, torch.Tensor) else g for g in gradients]
            return DeferredSums(batch, arrays)
        batch = GpuBatch.like(batch, gpu)
    device = batch.gpu.device
    if {getattr(rows, "device", None) for rows in gradients} != {device}:
        gradients = [upload(rows, device) for rows in gradients]
    return sum_gradients(batch, cast(Sequence[torch.Tensor], gradients))


def overflows(gradients: Gradients) -> torch.Tensor | None:
    """Per table, whether a sum is not finite; or None if all are known to be. It never waits."""
    if isinstance(gradients.sums, GpuSums):
        return gradients.sums.overflows()
    if gradients.sums.finite:
        return None
    names = gradients.not_finite()
    return torch.tensor([name in names for name in gradients.batch.tables.names], device="cpu")
