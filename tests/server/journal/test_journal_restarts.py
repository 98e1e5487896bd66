"""A worker that is killed, and started with the same command, changes no bit."""

import numpy as np
import pytest
from churn import SEED, TABLES, embedded, store_over, train, undisturbed
from journal_support import Worker, journalled
from processes import wait_until

import zch


def test_either_of_two_workers_recovers_from_a_shared_directory(tmp_path):
    flags = "--world-size=2", f"--journal={tmp_path}"
    with (
        Worker("--rank=0", *flags, "--journal-fsync") as first,
        Worker("--rank=1", *flags, "--journal-compact-at=20kB") as second,
        zch.connect([first.address, second.address], TABLES, seed=SEED) as store,
    ):
        train(store, 6)
        first.crash()
        train(store, 30)
        second.crash()
        assert train(store, 40).digest() == undisturbed(40)
        ours, theirs = store.stats()["lru"], embedded(40).stats()["lru"]
        assert ours.expired == theirs.expired > 0
        assert ours.evicted == theirs.evicted > 0


def test_the_journal_outranks_the_checkpoint_and_keeps_a_restore(tmp_path):
    embedded(5).save(tmp_path / "start")
    embedded(2).save(tmp_path / "earlier")
    with (
        Worker(f"--journal={tmp_path / 'j'}", f"--checkpoint={tmp_path / 'start'}") as worker,
        zch.connect(worker.address) as store,
    ):
        train(store, 12)
        worker.crash()
        assert store.digest() == undisturbed(12)
        store.restore(tmp_path / "earlier")
        worker.crash()
        assert train(store, 9).digest() == undisturbed(9)


def test_a_shard_at_its_memory_limit_recovers_and_keeps_the_limit(tmp_path):
    tables, limit = [zch.Table("narrow", 1)], 2 * 10**6

    def fill_up(store, first):
        for start in range(first, first + limit, 500):
            store.update({"narrow": (np.arange(start, start + 500), np.ones((500, 1), "f4"))})

    with journalled(tmp_path, compact_at=1, max_memory=limit) as shard:
        journal, shard.machine.journal = shard.machine.journal, None
        store = store_over([shard], tables)
        with pytest.raises(zch.OutOfMemory):
            fill_up(store, 0)
        shard.machine.journal = journal
        store.remove("narrow", [])
        digest = store.digest()
        wait_until(lambda: journal.compactions)
    with journalled(tmp_path, max_memory=limit) as shard:
        store = store_over([shard])
        assert store.digest() == digest
        with pytest.raises(zch.OutOfMemory):
            fill_up(store, limit)


def test_an_empty_journal_does_not_stand_in_for_a_checkpoint(tmp_path, start_workers):
    embedded(2).save(tmp_path / "ckpt")
    with journalled(tmp_path / "journal"):
        pass
    with pytest.raises(zch.Unavailable, match="empty the --journal directory"):
        start_workers(1, checkpoint=tmp_path / "ckpt", flags=[f"--journal={tmp_path / 'journal'}"])
