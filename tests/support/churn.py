"""A seeded run that admits, evicts, expires, assigns and removes."""

import functools

import numpy as np
from one_by_one import OneByOne

import zch
import zch.store
from zch.client.client import Client
from zch.core.routing import buckets_of

SEED = 11
TABLES = [
    zch.Table("adam", 5, optimizer=zch.optim.Adam(lr=0.01)),
    zch.Table("lru", 3, capacity=500, ttl=4),
    zch.Table("lfu", 2, capacity=500, eviction="lfu", min_count=2),
]
_CANDIDATES = np.arange(-15_000, 15_000)
# In twelve buckets, so that those overflow, and every rank of a small world has some.
IDS = _CANDIDATES[buckets_of(_CANDIDATES) % 64 == 0]


def take_step(store, step, rank=0, trainers=1):
    """One or two trainers make the same bits: each has its own IDs, and halving is exact."""
    random = np.random.default_rng(step)

    def batch(table, size, repeats):
        ids = random.choice(IDS, size, replace=repeats)
        ours = ids % trainers == rank
        return ids[ours], random.standard_normal((size, table.dim), np.float32)[ours]

    if step % 7 == 3:
        store.assign("adam", *batch(TABLES[0], 20, repeats=False))
    elif step % 7 == 5:
        store.remove("adam", batch(TABLES[0], 60, repeats=False)[0])
    else:
        batches = {table.name: batch(table, 40, repeats=True) for table in TABLES}
        store.update({name: (ids, grads * trainers) for name, (ids, grads) in batches.items()})


def train(store, until):
    for step in range(store.step, until):
        take_step(store, step)
    return store


def embedded(steps):
    return train(zch.Store(TABLES, seed=SEED), steps)


@functools.cache
def undisturbed(steps):
    return embedded(steps).digest()


def rows_of(store):
    """The bytes of one lookup of all IDs in all tables."""
    rows = store.lookup({table.name: IDS for table in TABLES})
    return b"".join(rows[table.name].numpy().tobytes() for table in TABLES)


def store_over(shards, tables=(), seed=None, timeout=60):
    """A store whose shards are these objects of this process."""
    client = Client(OneByOne(shards, timeout))
    client.session.open({table.name: table for table in tables}, seed)
    return zch.store.store_over(client, zch.Store)
