"""Replicas take each save whole, and a lookup sees one save on all of them."""

import shutil

import numpy as np
import pytest
from churn import IDS, SEED, TABLES, embedded, rows_of, store_over, train
from memory_files import MemoryFiles
from replica_support import following, same_exports

import zch
from zch.checkpoint.reshard import reshard
from zch.store import client_of

ADDED = zch.Table("added", 7)


def saves(path):
    """Changes the checkpoint in every way, and yields after each."""
    store = zch.Store.load(path, world_size=2)
    for until in (4, 6, 7, 15):  # An assignment, a removal, one update, and a ttl's worth.
        train(store, until).save(path, delta=True)
        yield
    train(store, 16).save(path, delta=True)
    train(store, 17).save(path, delta=True)
    yield
    reshard(path, 6)
    yield
    train(store, 19).save(path, delta=True)
    yield
    store = zch.Store.load(path, tables=[ADDED])
    store.update({"added": (IDS, np.ones((IDS.size, 7), np.float32))})
    train(store, 22).save(path, delta=True)
    yield
    train(store, 24).save(path)
    yield
    embedded(3).save(path)  # A rollback, to fewer tables.
    yield
    train(zch.Store(TABLES, seed=SEED + 1), 3).save(path)  # Another run, at the same step.
    yield


@pytest.mark.parametrize(("world_size", "dtype"), [(1, "float32"), (3, "float32"), (4, "int8")])
def test_a_lookup_sees_the_save_before_until_the_last_replica_has_the_new(
    tmp_path, world_size, dtype
):
    embedded(3).save(tmp_path)
    store, followers = following(tmp_path, world_size, dtype)
    for _ in saves(tmp_path):
        saved = zch.Store.load(tmp_path)
        expected = saved if dtype == "float32" else following(tmp_path, 1, dtype)[0]
        before, after = rows_of(store), rows_of(expected)
        for follower in followers:
            assert rows_of(store) == before
            assert rows_of(store_over(client_of(store).transport.shards)) == before  # A new client.
            assert follower.poll()
            assert not follower.poll()
        assert rows_of(store) == after
        assert same_exports(store, expected)
        followers.reverse()


def test_a_replica_may_lag_by_several_deltas(tmp_path):
    trained = embedded(3)
    trained.save(tmp_path)
    store, (quick, slow) = following(tmp_path, 2)
    before, known = rows_of(trained), trained.contains("adam", IDS)
    for until in (6, 12, 13):
        train(trained, until).save(tmp_path, delta=True)
        assert quick.poll()
        assert rows_of(store) == before
        assert store.contains("adam", IDS).equal(known)
    assert slow.poll()
    assert rows_of(store) == rows_of(trained)


def test_a_replica_follows_through_files_alone(tmp_path):
    trained, files = embedded(3), MemoryFiles()
    on_disk, in_memory = tmp_path / "ckpt", tmp_path / "nowhere"
    trained.save(on_disk)
    files.copy_in(on_disk, in_memory)
    store, (follower,) = following(in_memory, 1, files=files)
    assert not follower.poll()
    train(trained, 6).save(on_disk, delta=True)
    files.copy_in(on_disk, in_memory)
    assert follower.poll()
    assert rows_of(store) == rows_of(trained)


@pytest.mark.parametrize("delta", [False, True])
def test_a_damaged_or_missing_save_leaves_the_last_one_in_service(tmp_path, delta, caplog):
    trained, path = embedded(3), tmp_path / "ckpt"
    trained.save(path)
    store, (follower,) = following(path, 1)
    before, known = rows_of(trained), set(path.iterdir())
    train(trained, 9).save(path, delta=delta)
    (file,) = set(path.glob("*.safetensors")) - known
    data = bytearray(file.read_bytes())
    data[-20] ^= 1
    file.write_bytes(data)
    assert not follower.poll()
    assert file.name in caplog.records[-1].fields["reason"]
    shutil.rmtree(path)
    assert not follower.poll()
    assert rows_of(store) == before
    trained.save(path)
    assert follower.poll()
    assert rows_of(store) == rows_of(trained)


@pytest.mark.parametrize("delta", [False, True])
def test_a_save_over_the_memory_limit_leaves_the_last_one_in_service(tmp_path, delta, caplog):
    trained = embedded(3)
    trained.save(tmp_path)
    store, (follower,) = following(tmp_path, 1, max_memory=500_000)
    before = rows_of(trained)
    trained.assign("adam", np.arange(20_000), np.ones((20_000, 5), np.float32))
    trained.save(tmp_path, delta=delta)
    assert not follower.poll()
    assert "--max-memory" in caplog.records[-1].fields["reason"]
    assert rows_of(store) == before
