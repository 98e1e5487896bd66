"""Random steps of every kind, on IDs so crowded that buckets overflow."""

import warnings

import numpy as np
from checkpoint_support import TABLES, shard_paths

import zch
from zch.checkpoint.reshard import reshard
from zch.core.routing import buckets_of

_CANDIDATES = np.arange(-100_000, 100_000)
# About 260 in each of four buckets, which is past the bound of a bucket's removal log.
CROWDED = _CANDIDATES[np.isin(buckets_of(_CANDIDATES), [0, 1, 400, 767])]
IDS = np.concatenate([CROWDED, np.setdiff1d(np.arange(-40, 40), CROWDED), [-(2**63), 2**63 - 1]])
CHURNING = [
    *TABLES,
    zch.Table("lru", 2, capacity=20_000),
    zch.Table("all at once", 2, capacity=2, ttl=4, min_count=2),
]


def random_step(store, random, own_clock=False):
    """One step. Few tables and few IDs are as likely as many."""
    tables = [table for name, table in sorted(store.tables.items()) if name != "empty"]
    table, kind = tables[random.integers(len(tables))], random.random()

    def some_ids():
        return random.choice(IDS, random.choice([3, 40, 1200]))

    def rows(ids, table):
        return random.standard_normal((len(ids), table.dim), np.float32)

    if kind < 0.2:
        store.remove(table.name, some_ids())
    elif kind < 0.35 and table.capacity is None:
        ids = np.unique(some_ids())
        store.assign(table.name, ids, rows(ids, table))
    else:
        chosen = [(t, some_ids()) for t in tables if random.random() < 0.6]
        clock = 2 * store.step + 2 if own_clock else None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # Some tables overflow on purpose.
            gradients = {t.name: (ids, rows(ids, t)) for t, ids in chosen}
            store.update(gradients, clock=clock, count=bool(kind < 0.8))


def assert_folds_to_a_full_save(store, chain, scratch):
    """Equal bytes mean equal records, pending counts and counters."""
    store.save(scratch / "full")
    reshard(chain, store.world_size, scratch / "folded")
    for folded, full in zip(*(shard_paths(scratch / n) for n in ("folded", "full")), strict=True):
        assert folded.read_bytes() == full.read_bytes()
