"""Four models of a label. Each ID column has a table, and a cell's several IDs are averaged."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from zch.errors import InvalidInput
from zch.nn.bags import Feature
from zch.nn.collection import EmbeddingCollection
from zch.store import Store

_HIDDEN = 64


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, outputs))


def standardized(dense: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
    """With a last column of ones, so that a network has an input even if there is no other."""
    return nn.functional.pad(((dense - mean) / spread).nan_to_num(0.0), (0, 1), value=1.0)


def _pairwise(vectors: Tensor) -> Tensor:
    """The dot product of each two of a row's vectors."""
    count = vectors.shape[1]
    above = torch.ones(count, count, dtype=torch.bool).triu(1)
    return (vectors @ vectors.transpose(1, 2))[:, above]


# Each takes the rows, of shape (batch, ID columns, dim), and the dense values with a last one of 1.
class TwoTower(nn.Module):
    """The first ID column and the dense values are the query, and the other columns the item."""

    def __init__(self, columns: int, dim: int, dense: int) -> None:
        super().__init__()
        if columns < 2:
            raise InvalidInput(
                "two-tower needs two ID columns: give --ids the user's, then the item's"
            )
        self.query, self.item = mlp(dim + dense, dim), mlp((columns - 1) * dim, dim)

    def forward(self, rows: Tensor, dense: Tensor) -> Tensor:
        query = rows[:, 0] + self.query(torch.cat([rows[:, 0], dense], 1))
        item = rows[:, 1:].sum(1) + self.item(rows[:, 1:].flatten(1))
        scores: Tensor = (query * item).sum(1)
        return scores


class SparseNN(nn.Module):
    """One network over all rows and dense values, side by side."""

    def __init__(self, columns: int, dim: int, dense: int) -> None:
        super().__init__()
        self.top = mlp(columns * dim + dense, 1)

    def forward(self, rows: Tensor, dense: Tensor) -> Tensor:
        scores: Tensor = self.top(torch.cat([rows.flatten(1), dense], 1)).squeeze(1)
        return scores


class DeepFM(SparseNN):
    """That network, plus a factorisation machine on the same rows (Guo and others, 2017)."""

    def __init__(self, columns: int, dim: int, dense: int) -> None:
        super().__init__(columns, dim, dense)
        self.linear = nn.Linear(columns * dim + dense, 1)

    def forward(self, rows: Tensor, dense: Tensor) -> Tensor:
        first: Tensor = self.linear(torch.cat([rows.flatten(1), dense], 1)).squeeze(1)
        second = (rows.sum(1).square() - rows.square().sum(1)).sum(1) / 2
        return super().forward(rows, dense) + first + second


class DLRM(nn.Module):
    """A network over the dot products of the rows and a dense vector (Naumov and others, 2019)."""

    def __init__(self, columns: int, dim: int, dense: int) -> None:
        super().__init__()
        self.bottom, self.top = mlp(dense, dim), mlp(dim + columns * (columns + 1) // 2, 1)

    def forward(self, rows: Tensor, dense: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        dots = _pairwise(torch.cat([bottom.unsqueeze(1), rows], 1))
        scores: Tensor = self.top(torch.cat([bottom, dots], 1)).squeeze(1)
        return scores


_HEADS = {"two-tower": TwoTower, "sparse-nn": SparseNN, "deepfm": DeepFM, "dlrm": DLRM}


class Recommender(nn.Module):
    """Gives logits. A missing ID reads zeros, and a missing dense value its column's mean."""

    mean: Tensor
    spread: Tensor

    def __init__(
        self, kind: str, store: Store, columns: Sequence[str], mean: Tensor, spread: Tensor
    ) -> None:
        super().__init__()
        self._columns = list(columns)
        self.features = EmbeddingCollection(store, {c: Feature(c, pooling="mean") for c in columns})
        self.head = _HEADS[kind](len(columns), store.tables[columns[0]].dim, len(mean) + 1)
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread)

    def forward(self, ids: Mapping[str, tuple[Tensor, Tensor]], dense: Tensor) -> Tensor:
        pooled = self.features(ids)
        rows = torch.stack([pooled[column] for column in self._columns], 1)
        logits: Tensor = self.head(rows, standardized(dense, self.mean, self.spread))
        return logits
