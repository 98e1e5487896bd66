"""TorchRec's fused embedding bag collection, on ready row numbers."""

from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad

from zch import optim
from zch.tools.bench.jagged import Jagged
from zch.tools.bench.settings import Options
from zch.tools.bench.traffic import Positions, known_rows

_OPTIMIZERS: dict[type, Any] = {
    optim.SGD: torch.optim.SGD,
    optim.Adagrad: torch.optim.Adagrad,
    optim.RowwiseAdagrad: RowWiseAdagrad,
}


def optimizer_of(options: Options) -> tuple[Any, dict[str, float]]:
    """Its class, and its settings."""
    chosen = options.table().optimizer
    return _OPTIMIZERS[type(chosen)], {"lr": chosen.lr, "eps": getattr(chosen, "eps", 0.0)}


class _FusedBags(nn.Module):
    def __init__(self, options: Options) -> None:
        super().__init__()
        rows = options.rows_per_table
        configs = [
            EmbeddingBagConfig(rows, options.dim, name, feature_names=[name])
            for name in options.names
        ]
        self.bags = FusedEmbeddingBagCollection(configs, *optimizer_of(options))

    def forward(self, features: KeyedJaggedTensor) -> dict[str, Tensor]:
        # As in TorchRec's own DLRM. Indexing by key would cost a whole gradient for each key.
        pooled: dict[str, Tensor] = self.bags(features).to_dict()
        return pooled


class FusedTables(Jagged):
    def __init__(self, options: Options, model: str) -> None:
        super().__init__(options)
        features = _FusedBags(options)
        self._weights = [bag.weight.detach() for bag in features.bags.embedding_bags.values()]
        stretches = torch.arange(len(self.ids)).chunk(options.tables)
        for weight, stretch in zip(self._weights, stretches, strict=True):
            weight.copy_(known_rows(stretch, options.dim))
        self.attach(features, model)

    def ids_at(self, positions: Positions) -> list[Tensor]:
        return [part % self.options.rows_per_table for part in positions]

    def step_tables(self) -> None:
        """The backward pass has done it."""

    def rows(self, positions: Positions) -> list[Tensor]:
        pairs = zip(self._weights, self.ids_at(positions), strict=True)
        return [weight[numbers] for weight, numbers in pairs]
