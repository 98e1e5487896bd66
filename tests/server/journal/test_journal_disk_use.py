"""The journal stays small, and a full disk loses nothing."""

import contextlib
import os
import resource

import numpy as np
import pytest
from churn import SEED, TABLES, embedded, store_over, take_step, train, undisturbed
from journal_support import Worker, entries_of, files_of, fleet, journalled, newest
from processes import wait_until

import zch
from zch.store import client_of


def bytes_in(directory):
    total = 0
    for path in directory.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


@contextlib.contextmanager
def files_limited(size, process):
    before = resource.prlimit(process, resource.RLIMIT_FSIZE)
    resource.prlimit(process, resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.prlimit(process, resource.RLIMIT_FSIZE, before)


needs_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")


def test_disk_use_is_two_snapshots_and_two_logs_at_most(tmp_path):
    limit, step, sizes = 30_000, 5_000, []
    with (
        Worker(f"--journal={tmp_path}", f"--journal-compact-at={limit}") as worker,
        zch.connect(worker.address, TABLES, seed=SEED) as store,
    ):
        for number in range(200):  # Twice the bound, in the log alone.
            take_step(store, number)
            sizes.append(bytes_in(tmp_path))
        wait_until(lambda: len(list(tmp_path.glob("*/*[0-9]"))) == 2)
    snapshot = newest(tmp_path, "snapshot").stat().st_size + step  # Pending counts come and go.
    assert max(sizes) < 2 * (snapshot + limit + 2 * step) < 320_000
    with journalled(tmp_path) as shard:
        assert store_over([shard]).digest() == undisturbed(200)


@needs_prlimit
def test_a_full_disk_refuses_the_step_on_all_workers(tmp_path):
    flags = "--world-size=2", f"--journal={tmp_path}"
    with (
        Worker("--rank=0", *flags) as first,
        Worker("--rank=1", *flags) as second,
        zch.connect([first.address, second.address], TABLES, seed=SEED) as store,
    ):
        train(store, 6)
        for room in (0, 300):
            with files_limited(newest(tmp_path, "log").stat().st_size + room, second.process.pid):
                with pytest.raises(zch.CheckpointError, match=f"{second.address}.*Free some space"):
                    take_step(store, 6)
                assert store.digest() == undisturbed(6)
        train(store, 9)
        second.crash()
        assert train(store, 12).digest() == undisturbed(12)


@needs_prlimit
def test_a_commit_that_did_not_fit_is_kept_before_a_later_event(tmp_path):
    """Or the abandoned restore would take the place of a step that `update` has confirmed."""
    embedded(1).save(tmp_path / "ckpt")
    with journalled(tmp_path / "trial") as shard:
        train(store_over([shard], TABLES, SEED), 3)
    (_, prepared), (_, committed) = entries_of(newest(tmp_path / "trial", "log"))[-2:]
    with (
        Worker(f"--journal={tmp_path / 'j'}") as worker,
        zch.connect(worker.address, TABLES, seed=SEED) as store,
    ):
        with files_limited((prepared + committed) // 2, worker.process.pid):
            train(store, 3)
        assert entries_of(newest(tmp_path / "j", "log"))[-1][0] == "prepared"
        client_of(store)._writer._commit = None
        with pytest.raises(TypeError):  # The trainer dies with its restore prepared.
            store.restore(tmp_path / "ckpt")
    with journalled(tmp_path / "j") as shard:
        assert (shard.machine.version.step, shard.machine.staged.version.step) == (3, 1)
        shard.machine.discard(shard.machine.staged.version)  # Or connecting would commit it.
        assert store_over([shard]).digest() == undisturbed(3)


def test_a_new_client_reads_a_step_whose_commit_no_journal_has(tmp_path):
    with fleet(tmp_path) as shards:
        train(store_over(shards, TABLES, SEED), 3)
    for log in tmp_path.glob("*/log-*"):
        (kind, end), _ = entries_of(log)[-2:]
        assert kind == "prepared"
        os.truncate(log, end)
    with fleet(tmp_path) as shards:
        assert store_over(shards).digest() == undisturbed(3)


def test_refused_restores_do_not_pile_up(tmp_path):
    saved = zch.Store([zch.Table("t", 64)])
    saved.assign("t", range(4000), np.ones((4000, 64)))
    saved.save(tmp_path / "ckpt")
    with journalled(tmp_path / "journal", compact_at=2**19) as shard:
        store = store_over([shard])
        for refusals in range(1, 5):
            with pytest.raises(zch.InvalidInput, match="would drop"):
                store.restore(tmp_path / "ckpt", tables=[zch.Table("t", 64, capacity=1)])
            wait_until(lambda refusals=refusals: shard.machine.journal.compactions == refusals)
        assert sum(map(len, files_of(tmp_path / "journal").values())) < 2**19
