"""TorchRec and FBGEMM, filled with the same IDs as zch and given room to spare."""

from collections.abc import Callable
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule
from torchrec.sparse.jagged_tensor import JaggedTensor

from zch.routing import BUCKETS
from zch.workloads.bench.timing import Workload

_CPU = torch.device("cpu")
Remap = Callable[[torch.Tensor], torch.Tensor]


def _remap_with(module: Any) -> Remap:
    one_bag = torch.zeros(1, dtype=torch.int64)

    def remap(ids: torch.Tensor) -> torch.Tensor:
        feature = JaggedTensor(values=ids, lengths=one_bag + len(ids))
        slots: torch.Tensor = module({"f": feature})["f"].values()
        return slots

    return remap


def filled_hash_module(ids: torch.Tensor) -> Remap:
    """Half full, in eval mode. Its CPU op cannot insert, so we probe for it."""
    per_bucket = 2 * len(ids) // BUCKETS + 16
    module = HashZchManagedCollisionModule(per_bucket * BUCKETS, _CPU, BUCKETS).eval()
    remap, owners = _remap_with(module), module._hash_zch_identities.data.view(-1)
    slots = remap(ids)  # In an empty table, each ID falls back to where its probing starts.
    while len(ids):
        free = owners[slots] == -1
        owners[slots[free]] = ids[free]
        unplaced = owners[slots] != ids
        ids, slots = ids[unplaced], slots[unplaced]
        slots = slots - slots % per_bucket + (slots + 1) % per_bucket
    return remap


def filled_mch(workload: Workload, ids: torch.Tensor) -> tuple[Remap, int]:
    """In training mode, with its number of slots."""
    size, interval = len(ids) + len(ids) // 10, workload.batches_per_round
    module = MCHManagedCollisionModule(size, _CPU, LRU_EvictionPolicy(), interval)
    remap = _remap_with(module)
    # It admits IDs only at the end of an interval.
    steps = -(-len(ids) // (workload.batch * interval)) * interval
    for step in range(steps):
        remap(ids[torch.arange(step * workload.batch, (step + 1) * workload.batch) % len(ids)])
    return remap, size


class FusedTable:
    """FBGEMM's fused row-wise Adagrad, as sum-pooled bags of one: its fastest mode on a CPU."""

    def __init__(self, workload: Workload, rows: int, lr: float, eps: float) -> None:
        self._op = SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, workload.dim, EmbeddingLocation.HOST, ComputeDevice.CPU)],
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=lr,
            eps=eps,
            pooling_mode=PoolingMode.SUM,
            stochastic_rounding=False,
        )
        self._offsets = torch.arange(workload.batch + 1)
        self.weights: torch.Tensor = self._op.split_embedding_weights()[0]

    def step(self, slots: torch.Tensor, gradients: torch.Tensor) -> None:
        self._op(slots, self._offsets).backward(gradients)
