"""Each rank writes and reads its own file, in one commit."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from golden_runs import TABLES, InOrder, Run, take_steps
from group_support import group_store

import zch
from zch.checkpoint.commit import LockedDraft
from zch.checkpoint.local import LocalFiles
from zch.checkpoint.manifest import read_manifest

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")


def train(store, steps):
    take_steps(Run(dist.get_rank(), "cpu"), InOrder(store), range(steps))


def opened_shard_files():
    names, open_file = set(), LocalFiles.open
    LocalFiles.open = lambda *a: names.add(a[1].name) or open_file(*a)
    return lambda: sorted({n[:16] for n in names if n.startswith(("shard", "delta"))})


def save_with_deltas(path):
    store, opened = group_store(seed=11), opened_shard_files()
    for number in range(3):
        train(store, 2)
        store.save(path, extra={"rank": dist.get_rank(), "number": number}, delta=True)
    return store.digest(), opened()


def load_and_go_on(path):
    opened = opened_shard_files()
    store = zch.Store.load(path, group=dist.group.WORLD)
    loaded, files = store.digest(), opened()
    train(store, 1)
    store.restore(path)
    assert store.digest() == loaded
    train(store, 1)
    store.save(path, delta=True)
    return loaded, files, store.digest()


@pytest.mark.slow
def test_a_chain_of_saves_moves_between_sizes_and_to_workers(on_ranks, start_workers, tmp_path):
    (digest, first), (same, second) = on_ranks(2, save_with_deltas, tmp_path)
    assert (first, second) == tuple([f"delta-00{r}-of-002", f"shard-00{r}-of-002"] for r in (0, 1))
    assert zch.Store.load(tmp_path).digest() == digest == same
    assert zch.load_extra(tmp_path) == {"rank": 0, "number": 2}

    loaded, files, later = zip(*on_ranks(4, load_and_go_on, tmp_path), strict=True)
    assert set(loaded) == {digest} and files == (first, first, second, second)
    assert len(read_manifest(tmp_path).deltas) == 3
    with zch.connect(start_workers(3, [f"--checkpoint={tmp_path}"]).addresses) as served:
        assert {served.digest()} == set(later)
        served.update({})
        served.save(tmp_path, delta=True)
        assert {result[0] for result in on_ranks(3, load_and_go_on, tmp_path)} == {served.digest()}


def refused_saves(path):
    store, rank = group_store(), dist.get_rank()
    store.save(path / "shared")
    train(store, 1)
    with pytest.raises(zch.CheckpointError, match="rank 1 does not see the directory"):
        store.save(path / str(rank))
    with pytest.raises(zch.CheckpointError, match="there is no directory"):
        store.restore(path / ("shared", "elsewhere")[rank])
    with pytest.raises(zch.CheckpointError, match="there is no directory"):
        zch.Store.load(path / ("shared", "elsewhere")[rank], group=dist.group.WORLD)
    with pytest.raises(zch.InvalidInput, match="extra"):
        store.save(path / "shared", extra=object())
    with pytest.raises(zch.InvalidInput, match="rank 1 saves with delta=True"):
        store.save(path / "shared", delta=rank == 1)

    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(
                os, "pwrite", lambda *_: os.write(os.open("/dev/full", os.O_WRONLY), b"x")
            )
        with pytest.raises(zch.CheckpointError, match="space"):
            store.save(path / "shared")
    store.save(path / "other")
    with pytest.raises(zch.InvalidInput, match="disagree on the checksum of the checkpoint"):
        store.restore(path / ("shared", "other")[rank])
    return store.step


@pytest.mark.slow
def test_a_save_that_fails_on_one_rank_leaves_the_old_checkpoint(on_ranks, tmp_path):
    assert on_ranks(2, refused_saves, tmp_path) == [1, 1]
    assert zch.Store.load(tmp_path / "shared").step == 0
    assert len(os.listdir(tmp_path / "shared")) == 3 and not (tmp_path / "0").exists()


def restore_a_damaged_file(path):
    store = group_store()
    train(store, 2)
    store.save(path)
    train(store, 1)
    before = store.digest()
    if dist.get_rank() == 1:
        with (path / read_manifest(path).shards[1].name).open("r+b") as file:
            file.seek(-2000, os.SEEK_END)
            file.write(b"damage")
    dist.barrier()
    with pytest.raises(zch.CheckpointError, match="shard-001"):
        store.restore(path)
    assert store.digest() == before
    train(store, 1)
    return store.step


@pytest.mark.slow
def test_a_file_that_one_rank_cannot_load_changes_none(on_ranks, tmp_path):
    assert on_ranks(2, restore_a_damaged_file, tmp_path) == [4, 4]


def die_within_a_save(path, victim):
    store = group_store()
    store.save(path)
    train(store, 1)
    if dist.get_rank() == victim:
        die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        LockedDraft.publish = die
        if victim:
            os.fsync = die
    with pytest.raises(zch.Unavailable):
        store.save(path)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_in_a_save_leaves_the_old_checkpoint(victim, on_ranks, tmp_path):
    on_ranks(2, die_within_a_save, tmp_path, victim, lost=[victim])
    store = zch.Store.load(tmp_path)
    assert store.step == 0
    store.save(tmp_path)
    assert len(os.listdir(tmp_path)) == 3


def save_slowly(path):
    store, publish = group_store(TABLES[:1], timeout=2), LockedDraft.publish
    LockedDraft.publish = lambda *arguments: time.sleep(3) or publish(*arguments)
    store.update({"user": ([1], torch.ones(1, 16))})
    encode = zch.store.encode_extra
    zch.store.encode_extra = lambda *arguments: time.sleep(3) or encode(*arguments)
    store.save(path, extra=1)
    return store.digest()


@pytest.mark.slow
def test_a_save_may_outlast_the_timeout(on_ranks, tmp_path):
    assert set(on_ranks(2, save_slowly, tmp_path)) == {zch.Store.load(tmp_path).digest()}
