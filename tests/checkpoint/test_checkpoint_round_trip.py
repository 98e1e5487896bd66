"""What is saved comes back, at any world size, and trains on as if nothing had happened."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint_support import contents, digest_at, ids_in_bucket, small_store, train, varied_store

import zch
from zch.checkpoint.reshard import reshard
from zch.limits import CHUNK_BYTES


def counts(store):
    return {
        name: (stats.rows, stats.pending, stats.evicted, stats.expired, stats.rejected)
        for name, stats in store.stats().items()
    }


@pytest.mark.parametrize("world_size", [None, 1, 3, 16])
def test_every_kind_of_table_resumes(tmp_path, world_size):
    store = varied_store()
    assert np.array(list(counts(store).values())).any(axis=0).all(), "a counter is not exercised"
    store.save(tmp_path)
    loaded = zch.Store.load(tmp_path, world_size=world_size)
    assert (loaded.world_size, loaded.step, loaded.seed) == (world_size or 4, 5, 7)
    assert dict(loaded.tables) == dict(store.tables)
    for _ in range(2):
        assert counts(loaded) == counts(store)
        assert loaded.digest() == store.digest()
        for name in store.tables:
            assert all(map(torch.equal, loaded.export(name), store.export(name)))
        train(store, 2), train(loaded, 2)


def test_restore_replaces_all_that_the_store_holds(tmp_path):
    saved = varied_store()
    saved.save(tmp_path)
    store = small_store(steps=9, world_size=3)
    store.restore(tmp_path)
    assert (store.world_size, set(store.tables)) == (3, set(saved.tables))
    assert train(store, 1).digest() == train(saved, 1).digest()


@pytest.mark.parametrize("tables", [[], [zch.Table("empty", 2)]])
def test_a_store_without_records(tmp_path, tables):
    store = zch.Store(tables, world_size=2, seed=-1)
    store.save(tmp_path / "made" / "on demand")
    reshard(tmp_path / "made" / "on demand", 3)
    assert digest_at(tmp_path / "made" / "on demand") == store.digest()


def test_a_trainers_clock_is_kept(tmp_path):
    store = zch.Store([zch.Table("t", 1, ttl=10)])
    store.update({"t": ([1], torch.ones(1, 1))}, clock=50)
    store.save(tmp_path)
    loaded = zch.Store.load(tmp_path)
    for clock, alive in ((None, True), (60, True), (61, False)):
        loaded.update({}, clock=clock)
        assert loaded.contains("t", [1]).item() == alive


def test_names_are_never_paths(tmp_path):
    names = ["a", "a/ids", "a/buckets", "../up", "/", ".", "é商品🙂", '"\\', "__metadata__", "A"]
    store = train(zch.Store([zch.Table(name, 2) for name in [*names, "x" * 256]]), 1, 20)
    store.save(tmp_path / "ckpt")
    reshard(tmp_path / "ckpt", 2)
    assert digest_at(tmp_path / "ckpt") == store.digest()
    assert [path.name for path in tmp_path.iterdir()] == ["ckpt"]


def test_a_bucket_larger_than_a_chunk(tmp_path):
    ids = ids_in_bucket(400, 300)
    weights = torch.randn(len(ids), 16_384, generator=torch.Generator().manual_seed(0))
    assert weights.nbytes > 2 * CHUNK_BYTES
    store = zch.Store([zch.Table("wide", 16_384)])
    store.assign("wide", ids, weights)
    store.save(tmp_path)
    reshard(tmp_path, 3)
    assert torch.equal(zch.Store.load(tmp_path).lookup({"wide": ids})["wide"], weights)


def test_dropping_records_on_load_takes_consent(tmp_path):
    store = varied_store()
    store.save(tmp_path)
    smaller = [dataclasses.replace(store.tables["rowwise"], capacity=1)]
    with pytest.raises(zch.InvalidInput, match="allow_drop"):
        zch.Store.load(tmp_path, tables=smaller)
    stats = zch.Store.load(tmp_path, tables=smaller, allow_drop=True).stats()["rowwise"]
    assert 0 < stats.rows <= stats.max_rows < store.stats()["rowwise"].rows
    with pytest.raises(zch.InvalidInput, match=r"drop columns.*allow_drop"):
        zch.Store.load(tmp_path, tables=[zch.Table("rowwise", 4)])


@pytest.mark.parametrize(
    "path", ["", None, "a\0b", "hdfs://host/ckpt", Path("ftp://b/c"), "x" * 300]
)
def test_what_cannot_be_a_directory_is_refused(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    for call in (small_store().save, zch.Store.load, zch.load_extra):
        with pytest.raises(zch.ZchError, match="path"):
            call(path)
    assert not contents(tmp_path)
