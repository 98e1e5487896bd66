"""One run with every call that changes, saves or reads a running store."""

import dataclasses

import torch
from golden_runs import Run

import zch

USER = zch.Table("user", 4, optimizer=zch.optim.Adam(0.1))
ITEM = zch.Table("item", 3, ttl=20, min_count=2)
TABLES = [USER, ITEM]


def train(store, run, steps=2):
    for _ in range(steps):
        ids = {name: run.ids(200, among=300) for name in sorted(store.tables)}
        store.update({n: (i, run.floats(200, store.tables[n].dim)) for n, i in ids.items()})


def life_cycle(store, path, rank=0):
    """The hash of all that one trainer saw."""
    run = Run(rank, "cpu")
    train(store, run)
    store.save(path, keep=2, extra="first")
    store.create(zch.Table("tag", 2))
    train(store, run)
    digest, saving = store.digest(), store.save_async(path, delta=True, keep=2)
    train(store, run)
    store.alter(dataclasses.replace(USER, dim=6, min_count=2))
    store.remove("item", run.ids(20), purge=True)
    saving.result()
    store.save_async(path, delta=True, keep=2)
    store.drop("tag")
    train(store, run)
    run.note(*store.records("user", run.ids(50)), *store.records("item", buckets=range(100, 600)))
    run.note(*store.top("user", 10))
    run.note_store(store)
    store.restore(f"{path}/000001")
    assert store.digest() == digest and zch.load_extra(path) == "first"
    store.restore(path)
    assert store.lookup({"user": torch.arange(2)})["user"].shape == (2, 6)
    run.note_store(store)
    return run.result()
