"""No step is confirmed that a restart would not find, whatever happens to the journal's files."""

import os
import shutil

import pytest
from churn import SEED, TABLES, embedded, store_over, take_step, train, undisturbed
from journal_support import Worker, files_of, folder_of, journalled, move_away, newest
from processes import wait_until
from resize_support import command, move

import zch


def replace(path, change=lambda data: data):
    path.with_name("copy").write_bytes(change(path.read_bytes()))
    path.with_name("copy").replace(path)


def replace_by_copy(directory):
    move_away(directory)
    shutil.copytree(directory.with_name("journal-moved"), directory)


def replace_by_another_run(directory):
    shutil.rmtree(directory)
    with journalled(directory, compact_at=1) as shard:
        train(store_over([shard], TABLES, SEED + 1), 8)


MISHAPS = {
    "directory deleted": shutil.rmtree,
    "directory moved": move_away,
    "directory replaced by a copy": replace_by_copy,
    "directory replaced by another run": replace_by_another_run,
    "folder deleted": lambda d: shutil.rmtree(folder_of(d)),
    "lock deleted": lambda d: (folder_of(d) / "lock").unlink(),
    "lock replaced": lambda d: replace(folder_of(d) / "lock"),
    "log deleted": lambda d: newest(d, "log").unlink(),
    "log emptied": lambda d: os.truncate(newest(d, "log"), 0),
    "log replaced by a copy": lambda d: replace(newest(d, "log")),
    "log replaced by an older copy": lambda d: replace(newest(d, "log"), lambda data: data[:999]),
    "snapshot deleted": lambda d: newest(d, "snapshot").unlink(),
    "snapshot emptied": lambda d: os.truncate(newest(d, "snapshot"), 0),
    "snapshot replaced": lambda d: replace(newest(d, "snapshot"), lambda data: data[::-1]),
}


@pytest.mark.parametrize("new_writer", [False, True])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_journal_is_whole_again_before_the_next_step(tmp_path, mishap, new_writer):
    directory = tmp_path / "journal"
    with journalled(directory) as shard:
        store = train(store_over([shard], TABLES, SEED), 4)
        MISHAPS[mishap](directory)
        take_step(store_over([shard]) if new_writer else store, 4)
        wait_until(lambda: shard.machine.journal.compactions)
        with pytest.raises(zch.CheckpointError, match="another worker"), journalled(directory):
            pass
    with journalled(directory) as shard:
        assert store_over([shard]).digest() == undisturbed(5)
    assert len(files_of(directory)) == 3


def test_nor_is_a_restore_confirmed(tmp_path):
    embedded(2).save(tmp_path / "ckpt")
    with journalled(tmp_path / "journal") as shard:
        store = train(store_over([shard], TABLES, SEED), 4)
        shutil.rmtree(tmp_path / "journal")
        store.restore(tmp_path / "ckpt")
    with journalled(tmp_path / "journal") as shard:
        assert store_over([shard]).digest() == undisturbed(2)


def test_steps_wait_while_another_worker_has_the_folder(tmp_path):
    with journalled(tmp_path / "journal") as shard:
        store = train(store_over([shard], TABLES, SEED), 4)
        shutil.rmtree(tmp_path / "journal")
        with journalled(tmp_path / "journal"):
            theirs, shard.patience = files_of(tmp_path), 0
            for words in (
                "was deleted",
                "another worker.*stop it",
            ):  # The first try finds that out.
                with pytest.raises(zch.Unavailable, match=words):
                    take_step(store, 4)
            assert (store.digest(), files_of(tmp_path)) == (undisturbed(4), theirs)
        del shard.patience
        train(store, 6)
    with journalled(tmp_path / "journal") as shard:
        assert store_over([shard]).digest() == undisturbed(6)


def test_a_trainer_notices_nothing(tmp_path):
    flags = "--world-size=2", f"--journal={tmp_path / 'journal'}", "--journal-fsync"
    with (
        Worker("--rank=0", *flags) as first,
        Worker("--rank=1", *flags) as second,
        zch.connect([first.address, second.address], TABLES, seed=SEED) as store,
    ):
        train(store, 3)
        shutil.rmtree(tmp_path / "journal")
        train(store, 4)
        first.crash()
        second.crash()
        assert train(store, 6).digest() == undisturbed(6)


def test_a_resize_does_not_switch_to_a_worker_whose_journal_is_gone(tmp_path, start_workers):
    old, new = start_workers(1).addresses, Worker(f"--journal={tmp_path / 'journal'}")
    with train(zch.connect(old, TABLES, seed=SEED), 4) as store:
        with new, pytest.raises(zch.OutOfStep, match=r"journal was deleted.*run zch resize again"):
            move(old, [new.address], lambda: shutil.rmtree(tmp_path / "journal"))
        train(store, 6)
        with new:
            command(old, [new.address])
            new.crash()
            assert train(store, 8).digest() == undisturbed(8)
