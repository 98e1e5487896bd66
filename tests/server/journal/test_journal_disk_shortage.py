"""A disk that is short of room for a while holds training up for that while, and no longer."""

import errno
import os
import threading

import pytest
from churn import SEED, TABLES, store_over, take_step, train, undisturbed
from journal_support import files_of, journalled
from processes import wait_until

import zch
from zch.checkpoint.local import LocalFiles

LOG = 100_000
# Two snapshots and two logs, but not three logs. Tiny entries count for more than their bytes.
ROOM = 2 * (105_000 + 62_000)


class SmallDisk(LocalFiles):
    """One of `ROOM` bytes. While it is crowded, a neighbour leaves room for steps only."""

    def __init__(self, directory):
        self.directory, self.crowded, self.failures = directory, False, 0
        self._counting = threading.Lock()

    def open(self, path, mode):
        handle = super().open(path, mode)
        write = handle.write

        def bounded(data, offset):
            with self._counting:
                used = sum(file.stat().st_size for file in self.directory.glob("*/*"))
                too_long = self.crowded and path.name.startswith("snapshot") and offset > 0
                if too_long or used + len(data) > ROOM:
                    self.failures += 1
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                write(data, offset)

        handle.write = bounded
        return handle

    def rename(self, source, target):
        with self._counting:
            super().rename(source, target)

    def delete(self, path):
        with self._counting:
            super().delete(path)


def train_until_held_up(shard):
    store, shard.patience = store_over([shard]), 0
    with pytest.raises(zch.Unavailable, match="wait for its journal's snapshot"):
        train(store, store.step + 200)
    del shard.patience
    return store


@pytest.mark.parametrize("restarts", [0, 3])
def test_training_resumes_when_there_is_room_again(tmp_path, restarts):
    disk = SmallDisk(tmp_path)
    with journalled(tmp_path, compact_at=LOG, files=disk) as shard:
        train(store_over([shard], TABLES, SEED), 40)
    disk.crowded = True
    for _ in range(restarts):
        with journalled(tmp_path, compact_at=LOG, files=disk) as shard:
            train_until_held_up(shard)
    with journalled(tmp_path, compact_at=LOG, files=disk) as shard:
        store = train_until_held_up(shard)
        assert store.digest() == undisturbed(store.step)
        disk.crowded = False
        train(store, 200)
    with journalled(tmp_path) as shard:
        assert store_over([shard]).digest() == undisturbed(200)


def test_tries_name_the_cause_and_leave_no_files(tmp_path):
    disk = SmallDisk(tmp_path)
    with journalled(tmp_path, compact_at=LOG, files=disk) as shard:
        store_over([shard], TABLES, SEED)
        disk.crowded = True
        store, shard.patience = train_until_held_up(shard), 0

        def has_failed(times):
            with pytest.raises(zch.Unavailable) as caught:
                take_step(store, store.step)
            return disk.failures >= times and "Free some space" in str(caught.value)

        times = disk.failures + 12
        wait_until(lambda: has_failed(times))
    assert len(files_of(tmp_path)) <= 8  # The lock, a snapshot, its log, and those of five tries.


def test_a_short_shortage_holds_up_no_step(tmp_path):
    disk = SmallDisk(tmp_path)
    with journalled(tmp_path, compact_at=LOG, files=disk) as shard:
        store, journal = store_over([shard], TABLES, SEED), shard.machine.journal
        disk.crowded, shard.patience = True, 0
        while not disk.failures:
            take_step(store, store.step)
            wait_until(lambda: not journal._compacting)
        disk.crowded = False
        while not journal.compactions:
            take_step(store, store.step)
            wait_until(lambda: not journal._compacting)
        assert len(list(tmp_path.glob("*/*[0-9]"))) == 2
