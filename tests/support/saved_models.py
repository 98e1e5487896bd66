"""A model whose saved states are in tests/nn/fixtures, as the first release wrote them.

`python saved_models.py FOLDER` writes them, with whichever zch is installed.
"""

import lzma
import pickle
import sys
from pathlib import Path

import torch

import zch

IDS = torch.arange(6).view(3, 2)
DECLARATIONS = [
    zch.Table("t", 3, optimizer=zch.optim.AdamW(0.5), init=zch.init.Normal(), capacity=9, ttl=4),
    zch.Table("u", 2, optimizer=zch.optim.SGD(momentum=0.5), init=zch.init.Zeros(), min_count=2),
    zch.optim.Adam(),
    zch.optim.Adagrad(),
    zch.Feature("t", "sum", padding_idx=-1),
]


class Model(torch.nn.Module):
    """Anchors stand before the dense parameters, and right after a bias of their own shape."""

    def __init__(self, store, pooled, single):
        super().__init__()
        features = {name: zch.Feature(name, "sum") for name in pooled}
        self.names, self.pooled = pooled, zch.EmbeddingCollection(store, features)
        self.head = torch.nn.Linear(4, 1)
        self.single = torch.nn.ModuleDict({name: zch.Embedding(store, name) for name in single})
        self.scale = torch.nn.Parameter(torch.ones(1))

    def forward(self):
        rows = sum(self.pooled(dict.fromkeys(self.names, IDS)).values())
        rows = rows + sum(module(IDS[:, 0]) for module in self.single.values())
        return (self.head(rows) * self.scale - 1).square().sum()


class Run:
    def __init__(self, pooled=("item", "user"), single=("shop",), dense=torch.optim.Adam):
        # A table that starts at zero leaves the first loss after it is added as it was.
        names = dict.fromkeys((*pooled, *single))
        self.tables = [zch.Table(name, 4, init=zch.init.Zeros()) for name in names]
        self.store = zch.Store(self.tables)
        torch.manual_seed(0)
        self.model = Model(self.store, pooled, single)
        self.dense, self.sparse = dense(self.model.parameters()), zch.StoreOptimizer(self.store)
        self.parts = {"model": self.model, "dense": self.dense, "sparse": self.sparse}

    def train(self, steps):
        for _ in range(steps):
            self.model.zero_grad()
            self.model().backward()
            self.dense.step()
            self.sparse.step()
        return self

    def states(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def dense_weights(self):
        return [p.detach().clone() for p in (*self.model.head.parameters(), self.model.scale)]


if __name__ == "__main__":
    folder, run = Path(sys.argv[1]), Run()
    run.sparse.param_groups[0]["lr"] = 0.25
    run.train(3).store.save(folder / "rows")
    torch.save(run.states(), folder / "states.pt")
    torch.save(run.train(1).dense_weights(), folder / "next_weights.pt")
    slots = zch.ManagedCollisionHash(1)
    given = slots(torch.arange(50)).tolist()
    with lzma.open(folder / "pickles.xz", "wb") as file:
        pickle.dump([DECLARATIONS, slots, given], file)
