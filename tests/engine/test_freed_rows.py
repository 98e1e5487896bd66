"""Rows that leave a table serve any other, or go back to the system. No result shows it."""

import contextlib
import dataclasses
import functools
import subprocess
import sys

import numpy as np
import pytest
from random_steps import CHURNING, random_step

import zch
from zch.core.records import Chunk
from zch.core.routing import ALL_BUCKETS
from zch.core.schema import Schema
from zch.engine.host import HostEngine
from zch.engine.tensor import sizes
from zch.store import client_of

LIMIT = 6_000_000


@pytest.fixture
def limited(monkeypatch):
    monkeypatch.setattr(zch, "Store", functools.partial(zch.Store, max_memory=LIMIT))


def engine_of(store):
    return client_of(store).transport.local_shards[0].machine.tables.engine


def grow(store, name, start, count=200, **options):
    ids = np.arange(start, start + count)
    gradients = np.random.default_rng(start).standard_normal((count, store.tables[name].dim), "f4")
    store.update({name: (ids, gradients)}, **options)


def fill(store, name, **options):
    """Returns how many rows fitted."""
    with pytest.raises(zch.OutOfMemory, match="--max-memory"):
        for start in range(0, LIMIT, 200):
            grow(store, name, start, **options)
    return start


@pytest.mark.parametrize("other_dim", [128, 256], ids=["same pool", "other pool"])
@pytest.mark.parametrize("every", [1, 2, 10])
def test_scattered_removals_make_room_for_another_table(limited, where, other_dim, every):
    store = zch.Store([zch.Table("a", 128), zch.Table("b", other_dim)], **where)
    ids = np.arange(fill(store, "a"))
    kept = ids[ids % every > 0]
    before = store.lookup({"a": kept})["a"].clone()
    store.remove("a", ids[::every])
    freed = ids[::every].size * 128
    assert fill(store, "b") * other_dim > 0.7 * freed - 200 * other_dim
    assert engine_of(store).memory <= LIMIT
    assert store.lookup({"a": kept})["a"].equal(before)


def test_expiry_makes_room_for_another_table(limited, where):
    store = zch.Store([zch.Table("a", 128, ttl=5), zch.Table("b", 128)], **where)
    held = fill(store, "a", clock=1)
    grow(store, "a", 0, clock=4)
    store.update({}, clock=7)
    assert store.stats()["a"].rows == 200
    assert fill(store, "b", clock=7) > 0.8 * held


@pytest.mark.parametrize("policy", [{"ttl": 40}, {"capacity": 60_000, "eviction": "lfu"}])
def test_queues_and_lists_of_removed_ids_stay_within_the_limit(limited, policy):
    """With rows so narrow, they are a good part of a table."""
    store = zch.Store([zch.Table("t", 1, **policy), zch.Table("filler", 256)])
    for step in range(50):
        grow(store, "t", 2000 * step, 2000, clock=step + 1)
    fill(store, "filler", clock=50)
    held = store.stats()["t"].rows
    for start in range(99_500, 80_000, -500):
        store.remove("t", np.arange(start, start + 500))
        assert engine_of(store).memory <= LIMIT
        with contextlib.suppress(zch.OutOfMemory):
            grow(store, "filler", LIMIT + start, 20, clock=50)
    assert store.stats()["t"].rows < held - 5000


@pytest.mark.parametrize("segment_bytes", [2**31, 2**11], ids=["one segment", "many"])
def test_a_compaction_after_every_step_changes_no_bit(where, monkeypatch, segment_bytes):
    monkeypatch.setattr(sizes, "SEGMENT_BYTES", segment_bytes)
    if where["backend"] == "fbgemm" and segment_bytes < 2**31:
        pytest.skip("its segments are slow to make")
    tables = CHURNING
    if where["backend"] == "fbgemm":
        sgd = zch.optim.SGD(lr=0.1)
        tables = [dataclasses.replace(table, dim=4, optimizer=sgd) for table in tables]
    stores = [zch.Store(tables, **where) for _ in range(2)]
    randoms = [np.random.default_rng(5) for _ in stores]
    for _ in range(25):
        for store, random in zip(stores, randoms, strict=True):
            random_step(store, random)
        for records in engine_of(stores[0]).scan().values():
            records.compact()
    assert stores[0].digest() == stores[1].digest()
    assert engine_of(stores[0]).memory < engine_of(stores[1]).memory


@pytest.mark.parametrize("backend", ["torch", "fbgemm"])
def test_a_pool_gives_its_tensors_back(backend, monkeypatch):
    if backend == "fbgemm":
        pytest.importorskip("fbgemm_gpu")
    monkeypatch.setattr(sizes, "SEGMENT_BYTES", 2**20)
    store = zch.Store([zch.Table("a", 64), zch.Table("b", 64)], backend=backend)
    for start in range(0, 10_000, 1000):
        grow(store, "a", start, 1000)
        grow(store, "b", start, 100)
    store.remove("a", np.flatnonzero(np.arange(10_000) % 10))
    (pool,) = engine_of(store)._pools
    assert sum(len(segment.weights) for segment in pool._segments) <= 2 * 1024 * 9 / 8


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_replica_gives_back_what_a_delta_removes(dtype):
    engine, ids = HostEngine(ALL_BUCKETS, serve_dtype=dtype), np.arange(5000)
    engine.declare(Schema({"t": zch.Table("t", 67)}, 0))
    records = engine.load("t")
    weights = np.random.default_rng(0).standard_normal((ids.size, 67), "f4")
    records.load(Chunk("t", ids, np.ones((ids.size, 3), np.int64), weights, weights[:, :1].copy()))

    def kept_rows():
        return records.rows.copy_out(records.slots_of(False, ids[::5].copy()), False)[0].tobytes()

    full, before = engine.memory, kept_rows()
    records.amend(Chunk("t", pending=np.outer(ids[ids % 5 > 0], [1, 0, 0, 0])))
    assert engine.memory < 0.35 * full and kept_rows() == before


MEASURED = """
import resource, sys, numpy as np, zch
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
def counted():
    return sum(stats.bytes for stats in store.stats().values())
tables, rows = map(int, sys.argv[1:])
names, gradients = [f"t{i}" for i in range(tables)], np.ones((100, 128), np.float32)
store = zch.Store([zch.Table(name, 128) for name in ("first", *names)])
store.update({"first": (np.arange(100), gradients)})
store.remove("first", np.arange(100))
start = resident()
for first in range(0, rows, 100):
    for name in names:
        store.update({name: (np.arange(first, first + 100), gradients)})
print(resident() - start, counted())
for name in names:
    store.remove(name, np.flatnonzero(np.arange(rows) % 8))
print(resident() - start, counted())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("tables", "rows"), [(1, 200_000), (150, 1300)])
def test_the_count_follows_resident_memory_up_and_down(tables, rows):
    command = [sys.executable, "-P", "-c", MEASURED, str(tables), str(rows)]
    full, full_count, thinned, thinned_count = map(int, subprocess.check_output(command).split())
    print(full, full_count, thinned, thinned_count)
    assert full_count == pytest.approx(full, rel=0.1)
    assert thinned_count < 0.25 * full_count and thinned < 0.35 * full
