"""A reader keeps the save that it reads, and one that is frozen does not keep all later ones."""

import contextlib
import errno
import fcntl
import os
import random
import warnings
from pathlib import Path

import pytest
from checkpoint_support import litter, small_store, train
from faulty_files import FaultyFiles
from power_loss_support import kills_during, mounted, noting

import zch
from zch.checkpoint.commit import drafting
from zch.checkpoint.listing import LOCK
from zch.checkpoint.local import LocalFiles
from zch.checkpoint.manifest import MANIFEST, read_manifest
from zch.checkpoint.reader import Checkpoint, open_checkpoint
from zch.checkpoint.reshard import reshard, verify

pytestmark = pytest.mark.filterwarnings("ignore:several saves in a row")


@contextlib.contextmanager
def as_first_release(path):
    """Its readers lock only the directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield Checkpoint(path)
    finally:
        os.close(descriptor)


def copies(path):
    """Of the rows, and of `extra`."""
    return len(list(path.glob("shard-000-*"))), len(list(path.glob("extra-*")))


def save_often(store, path, times, delta=False):
    for _ in range(times):
        train(store, 1, 10).save(path, extra=store.step, delta=delta)


@pytest.fixture
def store(tmp_path):
    """It has saved a base, a delta and an extra file."""
    store = small_store()
    save_often(store, tmp_path, 2, delta=True)
    return store


@pytest.mark.parametrize("reader", [open_checkpoint, as_first_release])
def test_a_frozen_reader_keeps_a_bounded_number_of_saves_and_can_go_on(store, tmp_path, reader):
    digest = store.digest()
    with reader(tmp_path) as frozen:
        save_often(store, tmp_path, 5, delta=True)  # These retire only extra files.
        reshard(tmp_path, 3)  # And this only the rows.
        save_often(store, tmp_path, 4)
        listed = (tmp_path / LOCK).stat().st_size
        for _ in range(6):
            save_often(store, tmp_path, 1)
            assert (copies(tmp_path), (tmp_path / LOCK).stat().st_size) == ((4, 4), listed)
        verify(frozen)
        assert frozen.digest() == digest
    save_often(store, tmp_path, 1)
    assert not litter(tmp_path)


def test_readers_that_overlap_each_keep_their_own_save(store, tmp_path):
    with contextlib.ExitStack() as stack:
        readers = []
        for _ in range(3):
            readers.append(stack.enter_context(open_checkpoint(tmp_path)))
            save_often(store, tmp_path, 4)
        assert copies(tmp_path) == (6, 6)
        for reader in readers:
            verify(reader)


def test_beside_a_frozen_reader_one_of_the_first_release_outlasts_two_saves(store, tmp_path):
    with open_checkpoint(tmp_path):
        save_often(store, tmp_path, 5)
        with as_first_release(tmp_path) as live:
            save_often(store, tmp_path, 2)
            verify(live)


def test_what_the_first_release_kept_for_a_reader_stays_until_it_ends(store, tmp_path):
    with as_first_release(tmp_path) as frozen:
        save_often(store, tmp_path, 1)
        names = frozen.manifest.file_names | read_manifest(tmp_path).file_names
        (tmp_path / LOCK).write_text("".join(f"\n{name}" for name in sorted(names)))
        save_often(store, tmp_path, 6)
        verify(frozen)
    save_often(store, tmp_path, 1)
    assert not litter(tmp_path)


def test_a_reader_still_shows_to_a_writer_of_the_first_release(store, tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    with open_checkpoint(tmp_path), pytest.raises(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(descriptor)


def test_the_fourth_save_warns_of_the_reader_and_is_kept(store, tmp_path):
    with open_checkpoint(tmp_path), warnings.catch_warnings():
        warnings.simplefilter("error")
        save_often(store, tmp_path, 3)
        with pytest.raises(RuntimeWarning, match=r"is reading there\. If one is frozen, resume"):
            save_often(store, tmp_path, 1)
    assert zch.load_extra(tmp_path) == store.step


def test_a_full_disk_names_the_reader_that_holds_space():
    def full(call, path):
        if call == "write" and path.name.startswith("shard"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store, path = small_store(), Path("/zch-test")
    with mounted(FaultyFiles()) as files:
        store.save(path)
        with open_checkpoint(path):
            store.save(path)
            files.before = full
            with pytest.raises(zch.CheckpointError, match=r"No space left.*is reading there"):
                store.save(path)
        with pytest.raises(zch.CheckpointError, match=r"No space left.*another disk$"):
            store.save(path)


def test_without_locks_the_reader_blames_the_save_and_not_the_copy(store, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalFiles, "has_readers", lambda *_: False)
    with (
        pytest.raises(zch.CheckpointError, match=r"a later save has replaced step 4 .* again"),
        open_checkpoint(tmp_path) as overtaken,
    ):
        save_often(store, tmp_path, 1)
        verify(overtaken)
    assert zch.Store.load(tmp_path).digest() == store.digest()


def test_the_list_of_what_is_kept_outlives_a_power_loss_while_it_is_shortened():
    store, path, chance = small_store(), Path("/zch-test"), random.Random(0)
    with mounted(FaultyFiles()) as files:
        store.save(path, extra=0)
        with open_checkpoint(path):
            save_often(store, path, 3)
            points = kills_during(lambda _: save_often(store, path, 1), files)
    for point, killed, _ in points:
        for disk in killed.after_power_losses(chance):
            with noting(point):
                with drafting(path, disk):
                    pass
                assert set(disk.names(path)) == {MANIFEST, *read_manifest(path, disk).file_names}
