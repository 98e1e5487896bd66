"""FBGEMM's table-batched op with its fused optimizer."""

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor

from zch import optim
from zch.engine.tensor.fbgemm_segment import FUSED_OPTIMIZERS, PLACES
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import Side
from zch.tools.bench.stores import fill_steps
from zch.tools.bench.traffic import Positions, known_rows

_ROWS_PER_COPY = 2**16
# Only its CUDA build has Adam.
_OPTIMIZERS: dict[type, EmbOptimType] = dict(
    [*FUSED_OPTIMIZERS.items(), (optim.Adam, EmbOptimType.ADAM)]
)

Batch = tuple[Tensor, Tensor, Tensor]  # IDs or row numbers, table after table; offsets; gradients.


class FusedOp(Side):
    """On ready row numbers, as sum-pooled bags of one: its fastest mode on a CPU."""

    def __init__(self, options: Options, rows_per_table: int | None = None) -> None:
        super().__init__(options)
        optimizer, rows = options.table().optimizer, rows_per_table or options.rows_per_table
        self._op = SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, options.dim, *PLACES[self.device.type])] * options.tables,
            optimizer=_OPTIMIZERS[type(optimizer)],
            learning_rate=optimizer.lr,
            eps=getattr(optimizer, "eps", 0.0),
            pooling_mode=PoolingMode.SUM,
            stochastic_rounding=False,
            bounds_check_mode=BoundsCheckMode.NONE,
            device=self.device,
        )
        if isinstance(optimizer, optim.Adam):
            self._op.set_optimizer_step(fill_steps(options))  # As old as the store.
        self._weights: list[Tensor] = self._op.split_embedding_weights()
        for table, stretch in enumerate(torch.arange(len(self.ids)).chunk(options.tables)):
            for part in stretch.split(_ROWS_PER_COPY):
                known = known_rows(part, options.dim).to(self.device)
                self._weights[table][self.row_numbers(table, part)] = known

    def row_numbers(self, table: int, positions: Tensor) -> Tensor:
        return positions % self.options.rows_per_table

    def keys(self, positions: Tensor) -> Tensor:
        """What a batch holds for these positions."""
        return positions % self.options.rows_per_table

    def bag_sizes(self) -> list[int]:
        """By table."""
        return [1] * self.options.tables

    def batch(self, positions: Positions) -> Batch:
        sizes = self.bag_sizes()
        lengths = torch.tensor(sizes).repeat_interleave(len(positions[0]) // sizes[0])
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        by_table = self.gradients[: len(lengths)].unflatten(0, (len(positions), -1))
        keys = self.keys(torch.cat(positions)).to(self.device)
        return keys, offsets.to(self.device), by_table.transpose(0, 1).flatten(1)

    def work(self, batch: Batch) -> tuple[Tensor, ...]:
        numbers, offsets, gradients = batch
        rows: Tensor = self._op(numbers, offsets)
        rows.backward(gradients)
        return rows.detach().chunk(self.options.tables, 1)

    def rows(self, positions: Positions) -> list[Tensor]:
        return [self._weights[t][self.row_numbers(t, part)] for t, part in enumerate(positions)]


class FusedOpOnBags(FusedOp):
    """On bags of the options' pooling factors."""

    def bag_sizes(self) -> list[int]:
        return self.options.per_table(self.options.pooling_factors)

    def counts(self, batch_size: int) -> list[int]:
        return self.options.ids_in_bags(batch_size)
