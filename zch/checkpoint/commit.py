"""Replaces a directory's checkpoint in one atomic step.

One writer at a time holds the lock file. Before it creates a file, it lists there the names that
it will create or retire. Whoever holds the lock next deletes what is listed and not in the
manifest: so a killed save leaves no litter for long, and no one else's file is ever deleted.
sweep.py says what stays for readers.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import cast

from zch.checkpoint.draft import Draft, manifest_in
from zch.checkpoint.files import File, is_full, naming, sync_parents
from zch.checkpoint.listing import LOCK, OLD, Line, append_line, given_up
from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import MANIFEST, Manifest
from zch.checkpoint.object_commit import drafting_objects
from zch.checkpoint.objects import ObjectFiles
from zch.checkpoint.places import files_for, is_url
from zch.checkpoint.storage import Files, Mode
from zch.checkpoint.sweep import Kept, retired_together, sweep
from zch.errors import CheckpointError, warn

_NEXT_MANIFEST = ".zch-next-manifest"
_LOCK_WAIT_SECONDS = 10.0


class LockedDraft(Draft):
    def __init__(self, directory: Path, lock: File, files: Files) -> None:
        super().__init__(directory, files)
        self._lock: File | None = lock
        self._listing = threading.Lock()

    def current(self) -> Manifest | None:
        return manifest_in(self.directory, self.files)

    def publish(self, manifest: Manifest) -> None:
        if (current := self.current()) is None:
            # The directory may be new, whoever has made it.
            sync_parents(self.directory, self.files)
        else:
            staying = manifest.file_names
            for names in retired_together(current):
                if not staying.issuperset(names):
                    self._list(Line(OLD, names))
        staged = self.directory / _NEXT_MANIFEST
        with File.open(staged, Mode.OVERWRITE, self.files) as file:
            file.write(manifest.encode(), 0)
            file.sync()
        self.files.sync_directory(self.directory)  # The names, before the manifest that needs them.
        self.files.rename(staged, self.directory / MANIFEST)
        self.files.sync_directory(self.directory)

    def close(self) -> None:
        """After Ctrl-C, threads of the save may still ask for names."""
        with self._listing:
            self._lock = None

    def _list(self, line: Line) -> None:
        with self._listing:
            if self._lock is None:
                raise given_up(self.directory)
            append_line(self._lock, line)


def drafting(directory: Path, files: Files = LOCAL) -> AbstractContextManager[Draft]:
    """Unless the draft is published, the directory keeps the checkpoint that it had."""
    if is_url(directory):
        return drafting_objects(directory, cast(ObjectFiles, files_for(directory)))
    return _drafting_under_lock(directory, files)


@contextlib.contextmanager
def _drafting_under_lock(directory: Path, files: Files) -> Iterator[Draft]:
    with naming(directory, "write"):
        files.make_directory(directory)
        try:
            manifest_in(directory, files)
        except CheckpointError as error:
            raise CheckpointError(f"nothing was written, as {error}") from None
        with _writer_lock(directory, files) as lock:
            kept = _tidy(directory, lock, files)
            try:
                files.sync_directory(directory)  # The list's name, before any file on the list.
                with contextlib.closing(LockedDraft(directory, lock, files)) as draft:
                    yield draft
            except CheckpointError as error:
                if kept.names and is_full(error.__cause__):
                    raise CheckpointError(f"{error}. {_held_back(directory)}") from error
                raise
            finally:
                # What cannot be deleted now stays listed for the next writer.
                with contextlib.suppress(OSError, CheckpointError):
                    if not (kept := _tidy(directory, lock, files)).names:
                        files.delete(lock.path)
    if kept.overdue:
        warn(f"several saves in a row have met a reader. {_held_back(directory)}")


def _held_back(directory: Path) -> str:
    return (
        f"Older saves still take space in {directory}, because a replica, load or restore is "
        "reading there. If one is frozen, resume or stop it; the next save then deletes them"
    )


def _writer_lock(directory: Path, files: Files) -> File:
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        if lock := File.lock(directory / LOCK, files):
            return lock
        time.sleep(0.05)
    raise CheckpointError(
        f"another save or reshard is writing to {directory}; wait for it, end it if it hangs, or "
        "use another directory"
    )


def _tidy(directory: Path, lock: File, files: Files) -> Kept:
    files.delete(directory / _NEXT_MANIFEST)
    if not lock.size():
        return Kept()
    manifest = manifest_in(directory, files)
    return sweep(directory, lock, manifest.file_names if manifest else set(), files)
