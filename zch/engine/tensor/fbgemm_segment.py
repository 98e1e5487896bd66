"""The fbgemm backend: rows in FBGEMM's table-batched op, updated by its fused optimizer."""

import weakref

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from zch.core.declarations import is_bfloat16, name_of
from zch.engine.tensor.torch_segment import Rates
from zch.optim import SGD, Adagrad, RowwiseAdagrad
from zch.tables import Table

FUSED_OPTIMIZERS: dict[type, EmbOptimType] = {
    SGD: EmbOptimType.EXACT_SGD,
    Adagrad: EmbOptimType.EXACT_ADAGRAD,
    RowwiseAdagrad: EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}
_MAX_DIM = 2048
# On a CPU, the unpooled mode trains an order of magnitude slower than bags of one ID.
POOLING_MODES = {"cuda": PoolingMode.NONE, "cpu": PoolingMode.SUM}
PLACES = {
    "cuda": (EmbeddingLocation.DEVICE, ComputeDevice.CUDA),
    "cpu": (EmbeddingLocation.HOST, ComputeDevice.CPU),
}


def obstacle(table: Table) -> str:
    """Why FBGEMM would not serve the table exactly, or nothing."""
    optimizer = table.optimizer
    if is_bfloat16(table):  # Its stochastic rounding follows a random stream.
        return "its dtype is bfloat16"
    if table.dim % 4 or table.dim > _MAX_DIM:
        return f"its dim of {table.dim} is no multiple of 4 up to {_MAX_DIM:,}"
    # FBGEMM's Adam counts forward passes rather than steps, and its CPU build has none.
    if not isinstance(optimizer, SGD | Adagrad | RowwiseAdagrad):
        return f"it uses {name_of(optimizer)}"
    # Its SGD and Adagrad would ignore these without a word.
    if optimizer.weight_decay or getattr(optimizer, "momentum", 0):
        return "it uses weight decay or momentum"
    return ""


class FbgemmSegment:
    """Like a TorchSegment. Our tables share one of the op's, so any number take one call."""

    def __init__(self, like: Table, rows: int, device: torch.device) -> None:
        self._op = SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, like.dim, *PLACES[device.type])],
            optimizer=FUSED_OPTIMIZERS[type(like.optimizer)],
            eps=getattr(like.optimizer, "eps", 0.0),
            pooling_mode=POOLING_MODES[device.type],
            stochastic_rounding=False,
            bounds_check_mode=BoundsCheckMode.NONE,  # The indices are our own slots.
            device=device,
        )
        self.weights: torch.Tensor = self._op.split_embedding_weights()[0]
        self.state = self.weights.new_empty(rows, 0)
        if not isinstance(like.optimizer, SGD):
            self.state = self._op.split_optimizer_states()[0][0].view(rows, -1)
        # The op may be part of a cycle, and its memory must not wait for the collector.
        for tensor in (self.weights, self.state):
            weakref.finalize(self, tensor.untyped_storage().resize_, 0).atexit = False

    def read(self, index: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = self._op(index, torch.arange(len(index) + 1, device=index.device))
        return rows

    def apply(
        self,
        index: torch.Tensor,
        gradient: torch.Tensor,
        rates: Rates,
        dithers: torch.Tensor | None,
    ) -> None:
        self._op.set_learning_rate(rates.lr)
        with (
            torch.enable_grad(),
            # Under a caller's hooks, such as save_on_cpu, the op would update a copy of the rows.
            torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor),
            # We hold the shard's lock, for which autograd's device thread may be waiting.
            torch.autograd.set_multithreading_enabled(False),
        ):
            self.read(index).backward(gradient)
