"""On a GPU: from IDs to their rows, and from those to a row per bag."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from zch.core.batch import Pooling, Share
from zch.core.native import Floats, Int64s
from zch.core.rows import NO_ROWS, Rows
from zch.engine.cuda import structs
from zch.engine.cuda.bags import GpuBags, Listing
from zch.engine.cuda.batch import GpuBatch
from zch.engine.cuda.gpu import Gpu
from zch.engine.cuda.rows import GpuRows
from zch.engine.tensor.copies import joined, tensor_of


class StoredRows(NamedTuple):
    """An engine's answer to a share without IDs: its tables, to be searched where they are."""

    gpu: Gpu
    views: structs.Lines  # Of TABLE_VIEW.
    initializers: NDArray[np.uint8] | None  # None if unknown IDs read zeros.
    directory: torch.Tensor  # The views point into it.

    def flat(self) -> Floats:
        return NO_ROWS.flat()


class Located(NamedTuple):
    """Where each position's row is. Use it within the turn that made it."""

    found: structs.FoundRows
    memory: torch.Tensor | None = None  # That of rows that came from elsewhere.


class Pooled(NamedTuple):
    """What the gradients of means and maxima need: addresses by feature, and their memory."""

    divisors: Int64s
    winners: Int64s
    memory: tuple[torch.Tensor, ...]


def locate(batch: GpuBatch, rows: Sequence[Rows]) -> Located:
    """`rows` go by rank."""
    gpu, listing = batch.gpu, batch.listing
    if stored := [part for part in rows if isinstance(part, StoredRows)]:
        return _find(listing, stored)
    flat = joined([tensor_of(part, gpu.device) for part in rows], gpu.device)
    addresses, positions = gpu.empty(listing.positions.size, torch.int64), listing.positions
    distinct, layout = batch.deduplicated.distinct, batch.upload_layout()
    gpu.run("point_at_rows", positions.size, positions, distinct, layout, flat, addresses)
    return Located(structs.FoundRows(addresses, None), flat)


def _find(listing: Listing, shards: Sequence[StoredRows]) -> Located:
    gpu, positions, first = listing.gpu, listing.positions, shards[0]
    views = gpu.upload(np.concatenate([shard.views for shard in shards]))
    addresses, shape = gpu.empty(positions.size, torch.int64), (first.views.size, len(shards))
    gpu.keep(shard.directory for shard in shards)
    gpu.run("find_rows", positions.size, listing.bags, positions, views, *shape, addresses)
    initializers = None if first.initializers is None else gpu.upload(first.initializers)
    return Located(structs.FoundRows(addresses, initializers))


def pool(listing: Listing, located: Located, outputs: Int64s, stride: int | None = None) -> Pooled:
    """`outputs` has the address of each feature's. Without a `stride`, its rows are end to end."""
    gpu, features = listing.gpu, listing.features
    means, maxima = (features["pooling"] == kind for kind in (Pooling.MEAN, Pooling.MAX))
    divisors, of_divisors = _room(gpu, means * features["bags"], torch.float32)
    winners, of_winners = _room(gpu, maxima * listing.floats, torch.int32)
    lines = structs.lines(
        structs.OUTPUT, features.size, rows=outputs, divisors=divisors, winners=winners
    )
    lines["stride"] = stride or features["dim"]
    count, floats = listing.bag_count, int(listing.floats.sum())
    arguments = listing.bags, count, listing.positions, located.found, gpu.upload(lines)
    gpu.run_teams("pool_bags", count, floats, *arguments)
    return Pooled(divisors, winners, (of_divisors, of_winners))


def _room(gpu: Gpu, sizes: Int64s, dtype: torch.dtype) -> tuple[Int64s, torch.Tensor]:
    """The addresses of parts of so many values, which are null where there are none."""
    memory = gpu.empty(int(sizes.sum()), dtype)
    return np.where(sizes, memory.data_ptr() + dtype.itemsize * structs.firsts(sizes), 0), memory


def addresses_of(tensors: Sequence[torch.Tensor]) -> Int64s:
    return np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64, len(tensors))


def in_memory(gpu: Gpu, floats: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Autograd also gives tensors that are negated lazily, and zeros that have no memory."""
    if not any(map(torch.Tensor.is_neg, floats)) and addresses_of(floats).all():
        return floats
    with gpu.turn():
        return [
            gpu.empty(t.numel(), torch.float32).view(t.shape).copy_(t)
            if t.is_neg() or (t.numel() and not t.data_ptr())
            else t
            for t in floats
        ]


def gather(share: Share, stored: StoredRows) -> GpuRows:
    """The rows of a share from the host, end to end."""
    gpu, sizes = stored.gpu, share.sizes
    bags = GpuBags.unpooled(gpu, gpu.upload(share.ids), structs.firsts(sizes), sizes)
    listing = Listing(bags, np.arange(sizes.size), share.dims)
    flat = gpu.empty(share.floats, torch.float32)
    pool(listing, _find(listing, [stored]), flat.data_ptr() + 4 * structs.firsts(listing.floats))
    return GpuRows(gpu, flat)


class SummedRows(NamedTuple):
    """What the gradients of one summed feature's per-sample weights need."""

    listing: Listing
    first_position: int
    rows: torch.Tensor  # For each of its IDs.

    def weight_gradients(self, gradients: torch.Tensor) -> torch.Tensor:
        gpu, positions, (count, dim) = self.listing.gpu, self.listing.positions, self.rows.shape
        with gpu.turn():
            (by_bag,) = in_memory(gpu, [gradients.to(gpu.device, torch.float32)])
            out = gpu.empty(count, torch.float32)
            arguments = self.first_position, count, dim, self.rows, by_bag.contiguous(), out
            gpu.run("weight_gradients", count, positions, *arguments)
        return out


def summed_rows(
    listing: Listing, located: Located, learned: Collection[int]
) -> dict[int, SummedRows]:
    """Of those features. The host must have been told every feature's size."""
    gpu, features, positions = listing.gpu, listing.features, listing.positions
    sizes = features["size"] * np.isin(np.arange(features.size), list(learned))
    addresses, memory = _room(gpu, floats := sizes * features["dim"], torch.float32)
    outputs = gpu.upload(structs.lines(structs.UNPOOLED, sizes.size, rows=addresses, size=sizes))
    arguments = listing.bags, positions, located.found, outputs
    widest = positions.size * int(features["dim"].max())
    gpu.run_teams("copy_unpooled", positions.size, widest, *arguments)
    rows, firsts = memory.split(floats.tolist()), structs.firsts(features["size"]).tolist()
    return {
        f: SummedRows(listing, firsts[f], rows[f].view(-1, features["dim"][f])) for f in learned
    }
