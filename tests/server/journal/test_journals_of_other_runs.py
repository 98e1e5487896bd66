"""Workers whose journals are of different runs are no store."""

import os
import shutil

import pytest
from churn import SEED, TABLES, embedded, rows_of, store_over, take_step, train
from journal_support import Worker, entries_of, fleet, folder_of, put_back

import zch
from zch.store import client_of


def two_runs(tmp_path, world_size, steps=(4, 4), writers=(1, 1)):
    """Both go on from one backup, with other gradients. Returns their digests."""
    with fleet(tmp_path / "backup", world_size) as shards:
        train(store_over(shards, TABLES, SEED), 1)
    digests = []
    for run in (0, 1):
        with fleet(
            shutil.copytree(tmp_path / "backup", tmp_path / f"run{run}"), world_size
        ) as shards:
            for _ in range(writers[run]):
                store = store_over(shards)
                for step in range(steps[run]):
                    take_step(store, 70 * run + step)
            digests.append(store.digest())
    return digests


@pytest.mark.parametrize("steps", [(4, 4), (3, 4), (4, 3)])
@pytest.mark.parametrize("rank", [0, 2])
def test_the_odd_rank_is_named(tmp_path, rank, steps):
    digests = two_runs(tmp_path, 3, steps)
    shutil.copytree(tmp_path / "run1", tmp_path / "mixed")
    put_back(tmp_path / "run0", tmp_path / "mixed", rank)
    words = f"journal of rank {rank}'s shard {rank} is from another run.*the journals of one run"
    with fleet(tmp_path / "mixed", 3) as shards, pytest.raises(zch.OutOfStep, match=words):
        store_over(shards)
    put_back(tmp_path / "run1", tmp_path / "mixed", rank)
    with fleet(tmp_path / "mixed", 3) as shards:
        assert store_over(shards).digest() == digests[1]


def test_a_step_that_one_run_only_prepared_is_not_committed_for_the_other(tmp_path):
    two_runs(tmp_path, 2, steps=(1, 1))
    (log,) = folder_of(tmp_path / "run0", 1).glob("log-*")
    os.truncate(log, entries_of(log)[-2][1])
    put_back(tmp_path / "run0", tmp_path / "run1", 1)
    with fleet(tmp_path / "run1") as shards, pytest.raises(zch.OutOfStep, match="another run"):
        store_over(shards)


def test_a_later_claim_does_not_hide_it(tmp_path):
    two_runs(tmp_path, 2)
    with fleet(tmp_path / "run0") as shards:
        client_of(store_over(shards))._writer.settle()
    put_back(tmp_path / "run0", tmp_path / "run1", 1)
    with fleet(tmp_path / "run1") as shards, pytest.raises(zch.OutOfStep, match="another run"):
        store_over(shards)


@pytest.mark.parametrize("writers", [(1, 2), (2, 1)])
def test_a_rank_of_another_epoch_is_named(tmp_path, writers):
    two_runs(tmp_path, 3, steps=[4 // count for count in writers], writers=writers)
    put_back(tmp_path / "run0", tmp_path / "run1", 1)
    words = "journal of rank 1's shard 1 is from another run"
    with fleet(tmp_path / "run1", 3) as shards, pytest.raises(zch.OutOfStep, match=words):
        store_over(shards)


def test_two_runs_from_one_checkpoint(tmp_path):
    embedded(2).save(tmp_path / "ckpt")
    for run in ("run0", "run1"):
        with fleet(tmp_path / run, 3, checkpoint=tmp_path / "ckpt") as shards:
            train(store_over(shards), 4)
    put_back(tmp_path / "run0", tmp_path / "run1", 0)
    with (
        fleet(tmp_path / "run1", 3, checkpoint=tmp_path / "ckpt") as shards,
        pytest.raises(zch.OutOfStep, match=r"^rank 0's shard 0 restarted, or belongs to"),
    ):
        store_over(shards)


def test_a_client_that_stays_connected_notices_too(tmp_path):
    two_runs(tmp_path, 2)
    flags = "--world-size=2", f"--journal={tmp_path / 'run1'}"
    with (
        Worker("--rank=0", *flags) as first,
        Worker("--rank=1", *flags) as second,
        zch.connect([first.address, second.address]) as store,
    ):
        second.__exit__()
        put_back(tmp_path / "run0", tmp_path / "run1", 1)
        second.launch()
        for call in (rows_of, zch.Store.digest, lambda store: take_step(store, 0)):
            with pytest.raises(zch.OutOfStep, match="rank 1 holds another run"):
                call(store)
        with pytest.raises(
            zch.OutOfStep, match=f"rank 1's worker {second.address} is from another"
        ):
            zch.connect([first.address, second.address])
