"""A store whose rows spill gives the bits of one in memory."""

import copy
import dataclasses
import threading
import time

import formula_reference as ref
import numpy as np
import pytest
import same_bits_run
from dictionary_model import random_run
from spill_support import LIMIT, ROWS, TABLES, WITH_CUSTOM, fill, train

import zch
from zch.shard import snapshot, streams

pytestmark = pytest.mark.filterwarnings("ignore:.*capacity:RuntimeWarning")


@pytest.fixture
def where(tmp_path):
    return {"max_memory": LIMIT, "spill": tmp_path / "spill"}


@pytest.fixture
def both(where):
    with zch.Store(TABLES, **where) as spilling:
        yield fill(spilling), fill(zch.Store(TABLES))


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_run(where, world_size):
    ours, plain = (
        fill(zch.Store(WITH_CUSTOM, world_size=world_size, **where)),
        fill(zch.Store(WITH_CUSTOM)),
    )
    assert train(ours, range(40)) == train(plain, range(40))
    assert ours.digest() == plain.digest()
    stats = ours.stats()
    assert all(0.1 < table.hit_rate < 0.95 and table.spilled_bytes for table in stats.values())
    assert stats["large"].spilled_bytes > 9 * LIMIT and stats["small"].expired
    assert 0.8 * LIMIT < sum(table.bytes for table in stats.values()) <= LIMIT
    assert plain.stats()["large"].hit_rate is None


def test_the_same_bits_run(tmp_path):
    steps = same_bits_run.batches(range(3), 300) + same_bits_run.batches(range(3, 12), 20_000)
    steps = [
        {name: (ids[-500:], rows[-500:]) for name, (ids, rows) in step.items()} for step in steps
    ]
    ours = same_bits_run.fingerprint(steps, max_memory="4.4MB", spill=tmp_path)
    assert ours == same_bits_run.fingerprint(steps)


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_the_dictionary_model(eviction, tmp_path):
    tables = [
        zch.Table("a", 1500, capacity=9000, eviction=eviction, ttl=30),
        zch.Table("b", 2700, dtype="bfloat16", min_count=2),
    ]
    universe = [*range(900), *ref.ids_in_bucket(767, 300)][::-1]
    where = {"max_memory": 4_500_000, "spill": tmp_path}
    stats = random_run(tables, universe, 100, 4, tmp_path / "saved", **where)
    assert stats["a"].evicted and stats["a"].spilled_bytes and stats["b"].spilled_bytes


def test_saves_deltas_and_a_load_of_ten_times_the_limit(both, where, tmp_path):
    ours, plain = both
    ours.save(tmp_path / "saved")
    assert train(ours, range(8)) == train(plain, range(8))
    ours.save(tmp_path / "saved", delta=True)
    with zch.Store.load(tmp_path / "saved", world_size=2, **where) as loaded:
        assert train(loaded, range(8, 12)) == train(plain, range(8, 12))
        assert loaded.digest() == plain.digest() == copy.deepcopy(loaded).digest()
    with pytest.raises(zch.OutOfMemory, match="loading the checkpoint"):
        zch.Store.load(tmp_path / "saved", max_memory=LIMIT)


def test_a_restore_and_an_alter_share_the_limit_with_the_old_rows(both, tmp_path):
    ours, plain = both
    for store in both:
        store.save(tmp_path / "saved")
        train(store, range(3))
        store.restore(tmp_path / "saved")
        store.alter(dataclasses.replace(TABLES[0], dtype="bfloat16"))
    assert train(ours, range(9)) == train(plain, range(9)) and ours.digest() == plain.digest()


def test_saves_and_exports_leave_the_hot_rows_and_prefetch_warms_them(both, tmp_path):
    store, ids = both[0], {"large": np.arange(1000, 1300)}
    store.prefetch(ids).result()
    before = store.stats()["large"]
    store.save(tmp_path / "saved")
    assert store.export("large")[1][:, 0].tolist() == list(range(ROWS))
    store.lookup(ids)
    after = store.stats()["large"]
    assert (before.cache_misses, after.cache_misses, after.cache_hits) == (300, 300, 300)


def test_hot_rows_outlast_a_stream_of_cold_ones(both):
    store, hot = both[0], np.arange(200)
    for cold in np.array_split(np.arange(200, 4200), 40):
        store.lookup({"large": np.append(hot, cold)})
    assert store.stats()["large"].cache_hits == 39 * len(hot)


@pytest.mark.parametrize("spills", [True, False])
def test_steps_beside_a_save_wait_for_it_rather_than_fail(spills, where, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_LEAST_SHADOW_BYTES", 0)
    monkeypatch.setattr(zch.limits, "CHUNK_BYTES", 2**16)
    plain = fill(zch.Store(TABLES))
    limit = {"max_memory": plain.stats()["large"].bytes + 1_500_000}
    store = fill(zch.Store(TABLES, **where if spills else limit))
    digest, saving = plain.digest(), store.save_async(tmp_path / "saved")
    assert train(store, range(12)) == train(plain, range(12))
    saving.result()
    assert zch.Store.load(tmp_path / "saved").digest() == digest


@pytest.mark.parametrize("leave", ["removed", "expired"])
def test_rows_that_leave_at_once_wait_for_a_slow_save_of_two_shards(leave, tmp_path, monkeypatch):
    def slowly(*arguments, write=streams.write_shard):
        time.sleep(0.2)
        return write(*arguments)

    def noting_size(self, *arguments, keep=snapshot._TableSnapshot.keep):
        keep(self, *arguments)
        kept.append(self.shadow_bytes())

    kept = [0]
    monkeypatch.setattr(streams, "_LEAST_SHADOW_BYTES", 0)
    monkeypatch.setattr(streams, "write_shard", slowly)
    monkeypatch.setattr(streams.Snapshot, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr(snapshot._TableSnapshot, "keep", noting_size)
    table = dataclasses.replace(TABLES[0], ttl=100)
    store = fill(zch.Store([table], world_size=2, max_memory=2 * LIMIT, spill=tmp_path))
    digest, saving = store.digest(), store.save_async(tmp_path / "saved")
    store.remove("large", np.arange(ROWS)) if leave == "removed" else store.update({}, clock=200)
    saving.result()
    assert max(kept) < LIMIT  # The step may go ahead once the rest of the save fits.
    assert not store.stats()["large"].rows and zch.Store.load(tmp_path / "saved").digest() == digest


@pytest.mark.parametrize("spills", [False, True])
def test_a_store_that_is_nearly_full_loads_under_its_own_limit(spills, tmp_path):
    where = {"max_memory": "4MB", "spill": tmp_path if spills else None}
    store = zch.Store([zch.Table("t", 4)], **where)
    with pytest.raises(zch.OutOfMemory):
        for ids in np.arange(200_000).reshape(-1, 2000):
            store.update({"t": (ids, np.ones((2000, 4), np.float32))})
    store.save(tmp_path / "saved")
    assert zch.Store.load(tmp_path / "saved", **where).digest() == store.digest()


def test_lookups_on_many_threads_beside_steps(both):
    (store, plain), wrong, done = both, [], threading.Event()

    def read(seed):
        random = np.random.default_rng(seed)
        while not done.is_set():
            ids = random.integers(ROWS if seed % 2 else 50, size=60)
            if not (store.lookup({"large": ids})["large"].numpy() == ids[:, None]).all():
                wrong.append(ids)

    threads = [threading.Thread(target=read, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    try:
        for step in range(30):
            for each in both:
                each.update(
                    {"large": (ROWS + step * 70 + np.arange(100), np.ones((100, 200), "f4"))}
                )
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not wrong and store.digest() == plain.digest()


def test_a_shard_that_is_short_of_memory_compacts(tmp_path):
    tables = [zch.Table("a", 4), zch.Table("b", 4)]
    stores = zch.Store(tables, max_memory=1_500_000, spill=tmp_path), zch.Store(tables)
    for store in stores:
        for name, rows in (("a", 24_000), ("b", 12_000)):
            for ids in np.arange(rows).reshape(-1, 1000):
                store.update({name: (ids, np.outer(ids, [1, 2, 3, 4]).astype(np.float32))})
            store.remove(name, np.flatnonzero(np.arange(rows) % 10))
    assert stores[0].digest() == stores[1].digest()
