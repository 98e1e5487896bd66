"""Two models that retrieve. An item's score is the dot product of its row and a query's vector."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from zch.nn.bags import Feature
from zch.nn.collection import EmbeddingCollection
from zch.nn.embedding import Embedding
from zch.nn.negatives import Negatives
from zch.store import Store
from zch.tools.train.models import mlp, standardized

_BLOCKS = 2


class Retriever(nn.Module):
    """Called, it gives the sampled softmax loss, summed over a batch's events."""

    def __init__(self, store: Store, item_column: str, negatives: int) -> None:
        super().__init__()
        self.items, self.negatives = Embedding(store, item_column), Negatives(store, item_column)
        self._draws = negatives

    def _loss(self, queries: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        """`ids` and `rows` are of the items that the queries went on to choose."""
        drawn, log_q = self.negatives(self._draws)
        # The logQ correction: a draw stands for 1 / (draws * q) items in the softmax's sum.
        # An item that is drawn several times is scored once, with as many times that weight.
        drawn, place, times = drawn.unique(return_inverse=True, return_counts=True)
        log_weights = (times / self._draws).log() - torch.zeros(len(drawn)).scatter(0, place, log_q)
        others = torch.addmm(log_weights, queries, self.items(drawn, count=False).T)
        others = others.masked_fill(ids[:, None] == drawn, -torch.inf)
        logits = torch.cat([(queries * rows).sum(1, keepdim=True), others], 1)
        return nn.functional.cross_entropy(logits, torch.zeros_like(ids), reduction="sum")


class TwoTowers(Retriever):
    """The query is the user's row, plus a network over all columns but the item's."""

    mean: Tensor
    spread: Tensor

    def __init__(
        self, store: Store, columns: Sequence[str], negatives: int, mean: Tensor, spread: Tensor
    ) -> None:
        super().__init__(store, columns[-1], negatives)
        *self._columns, self._item_column = columns
        self.features = EmbeddingCollection(store, {c: Feature(c, "mean") for c in self._columns})
        dim = self.items.embedding_dim
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread)
        self.head = mlp(len(self._columns) * dim + len(mean) + 1, dim)

    def queries(self, ids: Mapping[str, tuple[Tensor, Tensor]], dense: Tensor) -> Tensor:
        rows = list(self.features({column: ids[column] for column in self._columns}).values())
        inputs = torch.cat([*rows, standardized(dense, self.mean, self.spread)], 1)
        queries: Tensor = rows[0] + self.head(inputs)
        return queries

    def forward(self, ids: Mapping[str, tuple[Tensor, Tensor]], dense: Tensor) -> Tensor:
        items, _ = ids[self._item_column]
        return self._loss(self.queries(ids, dense), items, self.items(items))


class SASRec(Retriever):
    """Self-attention over a user's latest items (Kang and McAuley, 2018).

    It takes sequences end to end, with their lengths.
    """

    def __init__(
        self, store: Store, item_column: str, negatives: int, history: int, dropout: float
    ) -> None:
        super().__init__(store, item_column, negatives)
        self.head = _Transformer(self.items.embedding_dim, history, dropout)

    def queries(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """For what comes after each sequence."""
        states: Tensor = self.head(self.items(ids), lengths)
        return states[lengths.cumsum(0) - 1]

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """Each item but a sequence's first is predicted from those before it."""
        rows, is_input = self.items(ids), torch.ones(len(ids), dtype=torch.bool)
        is_input[lengths.cumsum(0) - 1] = False
        inputs = is_input.nonzero().flatten()
        return self._loss(self.head(rows[inputs], lengths - 1), ids[inputs + 1], rows[inputs + 1])


class _Transformer(nn.Module):
    def __init__(self, dim: int, history: int, dropout: float) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(history, dim))
        self.first = nn.Sequential(nn.LayerNorm(dim), nn.Dropout(dropout))
        self.blocks = nn.ModuleList(_Block(dim, dropout) for _ in range(_BLOCKS))

    def forward(self, rows: Tensor, lengths: Tensor) -> Tensor:
        """Most histories are short, so only the attention sees them padded."""
        filled = torch.arange(max(lengths.tolist(), default=1)) < lengths[:, None]
        sequences, places = filled.nonzero().T
        states: Tensor = self.first(rows + self.positions[places])
        for block in self.blocks:
            states = block(states, sequences, places, filled.shape)
        return states


class _Block(nn.Module):
    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.project, self.mix = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.feed = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
        self.norms = nn.ModuleList([nn.LayerNorm(dim), nn.LayerNorm(dim)])
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, states: Tensor, sequences: Tensor, places: Tensor, shape: torch.Size
    ) -> Tensor:
        projected = self.project(states)
        padded = projected.new_zeros(*shape, projected.shape[1]).index_put(
            (sequences, places), projected
        )
        # The padding comes last, so a causal mask hides it.
        query, key, value = padded[:, None].chunk(3, -1)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = self.norms[0](states + self.dropout(self.mix(attended[sequences, 0, places])))
        result: Tensor = self.norms[1](states + self.dropout(self.feed(states)))
        return result
