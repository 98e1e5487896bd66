"""A journal that has lost saved steps gives way to `--checkpoint`. A restore is no such loss."""

import os
import shutil

import pytest
from churn import SEED, TABLES, embedded, store_over, take_step, train, undisturbed
from journal_support import Worker, cut, entries_of, files_of, fleet, journalled, newest
from processes import wait_until

import zch
from zch.store import client_of

EXTRA = {"dense": 12}


@pytest.fixture
def saves(tmp_path):
    """A journal of 12 steps from "ckpt", saved at step 5 to "early" and at step 12 to "ckpt"."""
    zch.Store(TABLES, seed=SEED).save(tmp_path / "ckpt")
    with journalled(tmp_path / "journal", checkpoint=tmp_path / "ckpt") as shard:
        store = store_over([shard])
        train(store, 5).save(tmp_path / "early")
        train(store, 12).save(tmp_path / "ckpt", extra=EXTRA)
    return tmp_path


def restarted(saves, **options):
    return journalled(saves / "journal", checkpoint=saves / "ckpt", **options)


def test_workers_that_all_lost_saved_steps_go_on_from_the_checkpoint(tmp_path):
    journal, checkpoint = tmp_path / "journal", tmp_path / "ckpt"
    zch.Store(TABLES, seed=SEED).save(checkpoint)
    flags = "--world-size=2", f"--journal={journal}", f"--checkpoint={checkpoint}"
    workers = [Worker(f"--rank={rank}", *flags) for rank in (0, 1)]
    addresses = [worker.address for worker in workers]
    with workers[0], workers[1], zch.connect(addresses) as store:
        train(store, 20).save(checkpoint, extra=EXTRA)
    cut(journal, 0, 5)
    cut(journal, 1, 9)
    with workers[0], workers[1], zch.connect(addresses) as store:
        assert store.digest() == undisturbed(20)
        train(store, 21).save(checkpoint, delta=True)
    assert zch.Store.load(checkpoint).digest() == undisturbed(21)
    assert zch.load_extra(checkpoint) == EXTRA


@pytest.mark.parametrize("step", [0, 1, 5, 11])
def test_the_replaced_journal_keeps_later_steps(saves, step, caplog):
    cut(saves / "journal", 0, step)
    with restarted(saves) as shard:
        assert "the journal is behind --checkpoint" in caplog.text
        assert store_over([shard]).digest() == undisturbed(12)
        train(store_over([shard]), 14)
    with restarted(saves) as shard:
        assert store_over([shard]).digest() == undisturbed(14)
    assert len(files_of(saves / "journal")) == 3


@pytest.mark.parametrize("compact_at", [None, 1])
def test_a_later_writer_may_be_lost_whole(saves, compact_at):
    with restarted(saves, compact_at=compact_at) as shard:
        train(store_over([shard]), 13)
        wait_until(lambda: shard.machine.journal.compactions or not compact_at)
    with restarted(saves) as shard:
        client_of(store_over([shard]))._writer.settle()  # A writer that never takes a step.
    shutil.copytree(saves / "journal", saves / "backup")
    with restarted(saves) as shard:
        train(store_over([shard]), 15).save(saves / "ckpt")
    with journalled(saves / "backup", checkpoint=saves / "ckpt") as shard:
        assert store_over([shard]).digest() == undisturbed(15)


def test_a_saved_step_that_lacks_only_its_commit_keeps_the_journal(saves):
    with restarted(saves) as shard:
        incarnation = shard.describe().incarnation
    log = newest(saves / "journal", "log")
    os.truncate(log, entries_of(log)[-2][1])
    with restarted(saves) as shard:
        assert (shard.describe().incarnation, shard.describe().version.step) == (incarnation, 12)
        assert store_over([shard]).digest() == undisturbed(12)


@pytest.mark.parametrize("compact_at", [None, 1])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_rollback_holds_across_restarts(saves, steps, compact_at, caplog):
    with restarted(saves, compact_at=compact_at) as shard:
        store = store_over([shard])
        store.restore(saves / "early")
        train(store, 5 + steps)
        wait_until(lambda: shard.machine.journal.compactions or not compact_at)
    for _ in range(2):
        with restarted(saves) as shard:
            assert store_over([shard]).digest() == undisturbed(5 + steps)
            client_of(store_over([shard]))._writer.settle()
    assert "the journal does not lead through --checkpoint" in caplog.text
    words = "in full, without that checkpoint's extra"
    with restarted(saves) as shard, pytest.warns(RuntimeWarning, match=words):
        store_over([shard]).save(saves / "ckpt", delta=True)
    assert zch.Store.load(saves / "ckpt").digest() == undisturbed(5 + steps)


def test_a_rollback_that_is_only_prepared_holds(saves):
    with restarted(saves) as shard:
        store_over([shard]).restore(saves / "early")
    log = newest(saves / "journal", "log")
    os.truncate(log, entries_of(log)[-2][1])
    with restarted(saves) as shard:
        assert store_over([shard]).step == 5


def test_steps_that_were_saved_after_a_rollback_are_not_lost(saves):
    with restarted(saves) as shard:
        store = store_over([shard])
        store.restore(saves / "early")
        train(store, 8).save(saves / "ckpt")
    log = newest(saves / "journal", "log")
    os.truncate(log, entries_of(log)[-7][1])
    with restarted(saves) as shard:
        assert store_over([shard]).digest() == undisturbed(8)


def test_a_journal_outranks_another_run_or_a_checkpoint_that_is_gone(saves, caplog):
    embedded(20).save(saves / "ckpt")
    with restarted(saves) as shard:
        assert store_over([shard]).digest() == undisturbed(12)
    assert "the journal does not lead through --checkpoint" in caplog.text
    shutil.rmtree(saves / "ckpt")
    with restarted(saves) as shard:
        assert store_over([shard]).digest() == undisturbed(12)


def test_a_later_checkpoint_that_is_damaged_leaves_the_journal(saves):
    cut(saves / "journal", 0, 5)
    before = files_of(saves / "journal")
    next((saves / "ckpt").glob("shard-*")).unlink()
    with pytest.raises(zch.CheckpointError, match="is missing"), restarted(saves):
        pass
    assert files_of(saves / "journal") == before


@pytest.mark.parametrize("remedy", ["restore", "replace"])
@pytest.mark.parametrize("steps", [0, 1])
def test_a_delta_leaves_a_later_save_of_its_run_alone(tmp_path, steps, remedy):
    """These workers have no --checkpoint, so they cannot know what they have lost."""
    journal, checkpoint = tmp_path / "journal", tmp_path / "ckpt"
    with fleet(journal, compact_at=1) as shards:
        train(store_over(shards, TABLES, SEED), 1)
        wait_until(lambda: all(shard.machine.journal.compactions for shard in shards))
    with fleet(journal) as shards:
        train(store_over(shards), 12).save(checkpoint, extra=EXTRA)
    for rank in (0, 1):
        cut(journal, rank, 1)
    before = files_of(checkpoint)
    with fleet(journal) as shards:
        store = train(store_over(shards), 1 + steps)
        with pytest.raises(zch.CheckpointError, match=r"step 12 of this same run.*restore it"):
            store.save(checkpoint, delta=True)
        assert files_of(checkpoint) == before
        if remedy == "restore":
            store.restore(checkpoint)
        else:
            store.save(checkpoint, extra=EXTRA)
        take_step(store, store.step)
        store.save(checkpoint, delta=True)
    assert zch.Store.load(checkpoint).digest() == undisturbed(
        13 if remedy == "restore" else 2 + steps
    )
    assert zch.load_extra(checkpoint) == EXTRA
