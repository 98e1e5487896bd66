"""Saving from workers, starting them from a checkpoint, and restoring into them."""

import shutil

import pytest
import torch
from processes import PATIENCE
from service_helpers import IDS, TABLES, count_up, running, tallies, train

import zch


@pytest.mark.parametrize("world_size", [1, 4])
def test_a_resharded_run_equals_an_unbroken_one(
    world_size, store, embedded, start_workers, tmp_path
):
    train(store, range(3))
    store.save(tmp_path / "ckpt", extra={"epoch": 2})
    with running("zch-reshard", tmp_path / "ckpt", "--to-world-size", world_size) as reshard:
        assert reshard.wait(PATIENCE) == 0
    workers = start_workers(world_size, checkpoint=tmp_path / "ckpt")
    with zch.connect(workers.addresses, TABLES) as resumed:
        train(resumed, range(3, 7))
        train(embedded, range(7))
        assert resumed.digest() == embedded.digest()
    assert zch.load_extra(tmp_path / "ckpt") == {"epoch": 2}


def test_a_reader_follows_a_restore_to_an_earlier_step(store, reader, tmp_path):
    count_up(store)
    store.save(tmp_path / "ckpt")
    count_up(store)
    count_up(store)
    assert (reader.step, tallies(reader)) == (3, [3])
    store.restore(tmp_path / "ckpt")
    assert (tallies(reader), reader.step) == ([1], 1)
    count_up(store)
    assert (reader.step, tallies(reader)) == (2, [2])


def test_a_reader_follows_a_restore_of_other_tables(store, reader, tmp_path):
    other = zch.Store([zch.Table("tally", dim=5), zch.Table("new", dim=4)], seed=99)
    other.save(tmp_path / "other")
    store.restore(tmp_path / "other")
    both = {"tally": IDS, "new": IDS}
    for name, rows in reader.lookup(both).items():
        assert torch.equal(rows, other.lookup(both)[name])
    assert (reader.seed, set(reader.tables)) == (99, {"tally", "new"})
    assert reader.digest() == other.digest()


def test_a_restore_deposes_the_writer(store, reader, tmp_path):
    count_up(store)
    store.save(tmp_path / "ckpt")
    reader.restore(tmp_path / "ckpt")
    with pytest.raises(zch.OutOfStep, match="another writer"):
        count_up(store)
    assert tallies(reader) == [1]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize("damage", [flip_a_bit, truncate, lambda path: path.unlink()])
def test_a_damaged_checkpoint_changes_nothing(damage, store, embedded, raw, tmp_path):
    train(store, range(2))
    store.save(tmp_path / "ckpt")
    train(store, [2])
    # The other workers' files are whole, so those stage the restore.
    victim = sorted((tmp_path / "ckpt").glob("*.safetensors"))[-1]
    damage(victim)
    with pytest.raises(zch.CheckpointError, match=victim.name):
        store.restore(tmp_path / "ckpt")
    assert not any(info.HasField("staged") for info in raw.describe())
    train(store, [3])
    train(embedded, range(4))
    assert store.digest() == embedded.digest()


def test_workers_need_their_checkpoint_only_to_start(embedded, start_workers, tmp_path):
    train(embedded, range(2))
    embedded.save(tmp_path / "ckpt")
    workers = start_workers(2, checkpoint=tmp_path / "ckpt")
    shutil.rmtree(tmp_path / "ckpt")
    with zch.connect(workers.addresses) as store:
        assert store.digest() == embedded.digest()
