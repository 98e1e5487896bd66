"""A call's IDs and offsets on a GPU, and their positions. The host reads none of their values."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from zch.core.native import Int32s, Int64s
from zch.engine.cuda import structs
from zch.engine.cuda.gpu import Gpu


class Offsets(NamedTuple):
    values: torch.Tensor  # Int64.
    runs: structs.Lines  # Of OFFSET_RUN. They cover all values.


class GpuBags(NamedTuple):
    """As `Bags` is on the host. No one else may hold the tensors, which are flat."""

    gpu: Gpu
    ids: torch.Tensor
    features: structs.Lines  # Of FEATURE. Their tables and dims are left to `Listing`.
    offsets: Offsets | None = None
    weights: torch.Tensor | None = None
    # Reads the caller's input on the host, to raise for what the kernels found invalid.
    check_on_host: Callable[[], object] = lambda: None
    side_by_side: bool = False

    @staticmethod
    def unpooled(gpu: Gpu, ids: torch.Tensor, starts: Int64s, sizes: Int64s) -> "GpuBags":
        return GpuBags(gpu, ids, unpooled_features(starts, sizes))

    @property
    def may_be_invalid(self) -> bool:
        return self.offsets is not None or self.weights is not None


def unpooled_features(starts: Int64s, sizes: Int64s) -> structs.Lines:
    known = {"first_id": starts, "size": sizes, "last_offset": structs.KNOWN}
    return structs.lines(structs.FEATURE, sizes.size, bags=sizes, length=1, **known)


def joined_ids(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """A flat int64 copy of all."""
    flat = parts if set(map(torch.Tensor.dim, parts)) == {1} else map(torch.flatten, parts)
    return torch.cat(list(flat)).to(torch.int64)


class Listing:
    """Each position's ID, feature, bag and weight. csrc/cuda/bags.hpp says what a position is."""

    def __init__(self, given: GpuBags, table_of_feature: Int64s, dims: Int32s) -> None:
        self.gpu, self.features = given.gpu, given.features.copy()
        gpu, features, size = self.gpu, self.features, len(given.ids)
        features["table"], features["dim"] = table_of_feature, dims[table_of_feature]
        features["first_bag"] = structs.firsts(features["bags"])
        self.bag_count = int(features["bags"].sum())
        self.floats: Int64s = features["bags"] * features["dim"]  # Of each feature's output.
        offsets = None if given.offsets is None else given.offsets.values
        with gpu.turn():
            invalid = gpu.full(1, 0, torch.int32)
            self.bags = structs.Bags(gpu.upload(features), features.size, offsets, invalid)
            self.positions = structs.Positions(
                size,
                ids=gpu.empty(size, torch.int64),
                features=gpu.empty(size, torch.int32),
                bags=gpu.empty(size, torch.int32),
                weights=None if given.weights is None else gpu.empty(size, torch.float32),
            )
            if given.offsets is not None:
                count, runs = len(given.offsets.values), given.offsets.runs
                gpu.run("check_offsets", count, self.bags, count, gpu.upload(runs), runs.size)
            gpu.run_warps("place_features", 1, self.bags)
            gpu.run("list_positions", size, self.bags, given.ids, given.weights, self.positions)
