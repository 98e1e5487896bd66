"""One small model twice: over a store, and over torch.nn.Embedding with torch.optim."""

import copy
from dataclasses import dataclass

import torch

import zch

ROWS, DIM = 12, 4
TABLES = ("item", "user")


class Model(torch.nn.Module):
    def __init__(self, item, user, head):
        super().__init__()
        self.item, self.user, self.head = item, user, head

    def forward(self, ids):
        return self.head(self.item(ids) + self.user(ids) * self.item(ids.flip(0)))


def batch(seed):
    """It holds every ID, as torch's momentum moves even the rows that a step leaves out."""
    extra = torch.randint(ROWS, (20,), generator=torch.Generator().manual_seed(seed))
    return torch.cat([torch.arange(ROWS), extra])


def loss_of(model, seed):
    return ((model(batch(seed)).float() - seed % 3 - 1) ** 2).mean()


@dataclass
class Run:
    store: zch.Store | None
    model: Model
    dense: torch.optim.Optimizer
    sparse: torch.optim.Optimizer

    def step(self):
        self.dense.step()
        self.sparse.step()

    def zero_grad(self):
        self.dense.zero_grad()
        self.sparse.zero_grad()

    def train(self, seeds, model=None):
        for seed in seeds:
            self.zero_grad()
            loss_of(self.model if model is None else model, seed).backward()
            self.step()

    def weights(self):
        with torch.no_grad():
            rows = [getattr(self.model, name)(torch.arange(ROWS)) for name in TABLES]
        return [*rows, *(p.detach().clone() for p in self.model.head.parameters())]


def twins(kind="SGD", dense=lambda p: torch.optim.SGD(p, lr=0.05), idle=(), **settings):
    """Our dense optimizer is over all of `model.parameters()`, as in a script left unchanged."""
    settings = {"lr": 0.1, **settings}
    optimizer = getattr(zch.optim, kind)(**settings)
    store = zch.Store([zch.Table(n, DIM, optimizer=optimizer) for n in (*TABLES, *idle)])
    torch.manual_seed(0)
    head = torch.nn.Linear(DIM, 1)
    model = Model(*(zch.Embedding(store, name) for name in TABLES), head)
    rows = store.lookup(dict.fromkeys(TABLES, torch.arange(ROWS)))
    tables = [torch.nn.Embedding.from_pretrained(rows[n].clone(), freeze=False) for n in TABLES]
    twin = Model(*tables, copy.deepcopy(head))
    sparse = getattr(torch.optim, kind)([{"params": [t.weight]} for t in tables], **settings)
    return (
        Run(store, model, dense(model.parameters()), zch.StoreOptimizer(store)),
        Run(None, twin, dense(twin.head.parameters()), sparse),
    )


def assert_agree(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours.weights(), theirs.weights(), atol=tolerance, rtol=tolerance)
