"""The model of a disk is as harsh as the other tests rely on, and the real one syncs."""

import errno
import os
import random
from pathlib import Path

import pytest
from faulty_files import FaultyFiles

from zch.checkpoint.local import LOCAL
from zch.checkpoint.storage import Mode

ROOT, A, B = Path("/"), Path("/a"), Path("/b")


def written(files, path, data, sync=False):
    handle = files.open(path, Mode.OVERWRITE)
    handle.write(memoryview(data), 0)
    if sync:
        handle.sync()
    return handle


def outcomes(files, *paths):
    """For each, the bytes of those files, or None."""
    disks = [files.after_power_losses(random.Random(seed)) for seed in range(20)]
    found = ([disk.contents.get(path) for path in paths] for some in disks for disk in some)
    return {tuple(data if data is None else bytes(data) for data in one) for one in found}


def test_bytes_and_names_are_synced_apart():
    files = FaultyFiles()
    handle = written(files, A, b"new")
    assert outcomes(files, A) == {(None,), (b"",), (b"\0\0\0",), (b"new",)}
    handle.sync()
    assert outcomes(files, A) == outcomes(files.after_kill(), A) == {(None,), (b"new",)}
    files.sync_directory(ROOT)
    assert outcomes(files, A) == {(b"new",)}


def test_a_later_sector_survives_without_an_earlier_one():
    files = FaultyFiles()
    written(files, A, b"x" * 1024)
    assert (bytes(512) + b"x" * 512,) in outcomes(files, A)


def test_a_deletion_overtakes_a_rename_which_stays_atomic():
    files, new = FaultyFiles(), Path("/new")
    for path in (A, B, new):
        written(files, path, path.name.encode(), sync=True)
    files.sync_directory(ROOT)
    files.rename(new, A)
    files.delete(B)
    assert outcomes(files, A, B) == {(a, b) for a in (b"a", b"new") for b in (b"b", None)}


def test_a_directory_is_lost_with_its_parent():
    files, file = FaultyFiles(), A / "b" / "file"
    files.make_directory(file.parent)
    written(files, file, b"new", sync=True)
    for directory in file.parents:
        assert (None,) in outcomes(files, file)
        files.sync_directory(directory)
    assert outcomes(files, file) == {(b"new",)}


def test_a_second_sync_does_not_make_up_for_a_failed_one():
    files = FaultyFiles()
    handle = written(files, A, b"new")
    files.sync_directory(ROOT)
    files.fail(0)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        handle.sync()
    handle.sync()
    assert (files.contents[A], outcomes(files, A)) == (b"new", {(b"\0\0\0",)})


def test_the_local_disk_passes_syncs_to_the_system(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino) or fsync(fd))
    written(LOCAL, tmp_path / "file", b"new", sync=True).close()
    LOCAL.sync_directory(tmp_path)
    assert synced == [(tmp_path / "file").stat().st_ino, tmp_path.stat().st_ino]
