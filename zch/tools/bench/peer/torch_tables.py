"""torch's own tables, with sparse gradients, on hashed IDs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zch import optim
from zch.tools.bench.pooled import Bags, Pooled, features_of
from zch.tools.bench.settings import Options
from zch.tools.bench.stores import fill_steps
from zch.tools.bench.traffic import Positions, known_rows


def sparse_optimizer(options: Options, weights: Sequence[nn.Parameter]) -> torch.optim.Optimizer:
    torch.sparse.check_sparse_tensor_invariants.disable()
    chosen = options.table().optimizer
    if isinstance(chosen, optim.SGD):
        return torch.optim.SGD(weights, chosen.lr)
    if isinstance(chosen, optim.Adagrad):
        return torch.optim.Adagrad(weights, chosen.lr, eps=chosen.eps)
    assert isinstance(chosen, optim.Adam)
    adam = torch.optim.SparseAdam(weights, chosen.lr, chosen.betas, chosen.eps)
    for weight in weights:  # As old as the store.
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        adam.state[weight] = {"step": fill_steps(options), **moments}
    return adam


class _HashedBags(nn.Module):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self._rows = options.rows_per_table
        stretches = torch.arange(self._rows * options.tables).chunk(options.tables)
        self.weights = {
            name: nn.Parameter(known_rows(stretch, options.dim).to(options.device))
            for name, stretch in zip(options.names, stretches, strict=True)
        }
        self._bags = {}
        for name, feature in features_of(options).items():
            weight = self.weights[feature.table]
            bag = nn.EmbeddingBag.from_pretrained(weight, mode=str(feature.pooling), sparse=True)
            bag.weight = weight
            self._bags[name] = bag

    def forward(self, bags: Bags) -> dict[str, Tensor]:
        return {n: self._bags[n](ids % self._rows, offsets) for n, (ids, offsets) in bags.items()}


class HashedTables(Pooled):
    def __init__(self, options: Options, model: str | None) -> None:
        super().__init__(options)
        bags = _HashedBags(options)
        self._weights = list(bags.weights.values())
        self._optimizer = sparse_optimizer(options, self._weights)
        self.attach(bags, model)

    def step_tables(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()

    def rows(self, positions: Positions) -> list[Tensor]:
        pairs = zip(self._weights, self.ids_at(positions), strict=True)
        return [weight.detach()[ids % len(weight)] for weight, ids in pairs]
