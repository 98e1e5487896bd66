"""A run that grows, evicts, expires, rejects, assigns and removes."""

import warnings

import torch

import zch
from zch.optim import FTRL, SGD, Adagrad, Adam, AdamW, RowwiseAdagrad, RowwiseAdam

FUSED = [
    zch.Table("rowwise", 8),
    zch.Table("same pool", 8, optimizer=RowwiseAdagrad(0.2), init=zch.init.Normal()),
    zch.Table("lru", 8, capacity=300),
    zch.Table("full", 4, optimizer=SGD(0.1), capacity=10, eviction=None),
    zch.Table("ttl", 36, optimizer=Adagrad(0.1, eps=1e-3), ttl=1, min_count=2),
]
OTHERS = [
    zch.Table("odd", 3, optimizer=RowwiseAdagrad(0.1, weight_decay=0.1)),
    zch.Table("momentum", 1, optimizer=SGD(0.1, 0.9, 0.1), capacity=300, eviction="lfu"),
    zch.Table("decay", 8, optimizer=Adagrad(0.1, eps=1e-3, weight_decay=0.1)),
    zch.Table("adam", 19, optimizer=Adam(0.1, eps=1e-3, weight_decay=0.1)),
    zch.Table("adamw", 8, optimizer=AdamW(0.1, eps=1e-3)),
    zch.Table("rowwise adam", 5, optimizer=RowwiseAdam(0.1, eps=1e-3, weight_decay=0.1)),
    zch.Table("ftrl", 8, optimizer=FTRL(l1=0.3, l2=0.1)),
]


def tables_for(where):
    return FUSED if where["backend"] == "fbgemm" else FUSED + OTHERS


def run(store, rounds, device="cpu"):
    """Returns the last lookup, on the CPU."""
    for number in rounds:
        generator = torch.Generator().manual_seed(number)
        ids = torch.randint(-6000 * (number + 1), 6000, (5000,), generator=generator).to(device)
        gradients = {
            name: (ids, torch.randn(5000, table.dim, generator=generator).to(device))
            for name, table in sorted(store.tables.items())
        }
        with warnings.catch_warnings(action="ignore"):
            store.update(gradients, lr={"rowwise": 0.1 / (number + 1)})
        if number % 2:
            store.remove("rowwise", ids[:500])
            rows = torch.rand(100, 9, generator=generator).to(device)
            state = rows[:, 8:] if number == 1 else None
            store.assign("rowwise", range(100), rows[:, :8], state=state)
    probe = torch.arange(-7000, 7000, 3, device=device)
    found = store.lookup(dict.fromkeys(store.tables, probe))
    assert {rows.device for rows in found.values()} == {probe.device}
    return {name: rows.cpu() for name, rows in found.items()}


def counts(store):
    return {
        name: (s.rows, s.pending, s.evicted, s.expired, s.rejected)
        for name, s in store.stats().items()
    }
