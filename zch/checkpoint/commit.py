"""Replaces a directory's checkpoint in one atomic step.

One writer at a time holds the lock file. Before it creates a file, it lists there the names that
it will create or retire. Whoever holds the lock next deletes what is listed and not in the
manifest: so a killed save leaves no litter for long, and no one else's file is ever deleted.
Readers hold a shared lock on the directory, and files are retired only when no reader does.
"""

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from zch.checkpoint.files import File, naming
from zch.checkpoint.manifest import DATA_FILE_NAME, MANIFEST, Manifest, read_manifest
from zch.errors import CheckpointError

_LOCK = ".zch-lock"
_NEXT_MANIFEST = ".zch-next-manifest"
_LOCK_WAIT_SECONDS = 10.0


class Draft:
    """The files of a checkpoint that is being written."""

    def __init__(self, directory: Path, lock: File) -> None:
        self.directory = directory
        self._lock = lock
        self._token = secrets.token_hex(8)

    def shard_paths(self, world_size: int) -> list[Path]:
        return self._announce([f"shard-{r:03}-of-{world_size:03}" for r in range(world_size)])

    def extra_path(self) -> Path:
        return self._announce(["extra"])[0]

    def publish(self, manifest: Manifest) -> None:
        """The files that `manifest` names are sealed."""
        self._list(sorted(_names_in_use(self.directory)))
        staged = self.directory / _NEXT_MANIFEST
        with File(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
            file.write(manifest.encode(), 0)
            file.sync()
        _sync_directory(self.directory)
        os.replace(staged, self.directory / MANIFEST)
        _sync_directory(self.directory)

    def _announce(self, stems: list[str]) -> list[Path]:
        names = [f"{stem}-{self._token}.safetensors" for stem in stems]
        self._list(names)
        return [self.directory / name for name in names]

    def _list(self, names: list[str]) -> None:
        end = os.fstat(self._lock.descriptor).st_size
        self._lock.write("".join(f"\n{name}" for name in names).encode(), end)
        self._lock.sync()


@contextlib.contextmanager
def drafting(directory: Path) -> Iterator[Draft]:
    """Unless the draft is published, the directory keeps the checkpoint that it had."""
    with naming(directory, "write"):
        missing = [path for path in (directory, *directory.parents) if not path.exists()]
        directory.mkdir(parents=True, exist_ok=True)
        for path in missing:
            _sync_directory(path.parent)
        try:
            _names_in_use(directory)
        except CheckpointError as error:
            raise CheckpointError(f"nothing was written, as {error}") from None
        with _writer_lock(directory) as lock:
            _sweep(directory, lock)
            try:
                yield Draft(directory, lock)
            finally:
                # What cannot be deleted now stays listed for the next writer.
                with contextlib.suppress(OSError, CheckpointError):
                    if _sweep(directory, lock):
                        lock.path.unlink()


@contextlib.contextmanager
def reading(directory: Path) -> Iterator[None]:
    """Keeps a save from deleting the files of the manifest that is read inside."""
    with naming(directory, "read"):
        if not directory.is_dir():
            raise CheckpointError(
                f"there is no directory {directory}; give the one that was passed to save()"
            )
    with File(directory, os.O_RDONLY) as handle:
        # Some network file systems lock no directories. A reader there may have to try again.
        with contextlib.suppress(OSError):
            fcntl.flock(handle.descriptor, fcntl.LOCK_SH)
        try:
            yield
        finally:
            _unlock(handle)


@contextlib.contextmanager
def _writer_lock(directory: Path) -> Iterator[File]:
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        with File(directory / _LOCK, os.O_RDWR | os.O_CREAT) as lock:
            try:
                fcntl.flock(lock.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder may have unlinked the file after we opened it.
                held = os.path.samestat(os.fstat(lock.descriptor), lock.path.stat())
            except (BlockingIOError, FileNotFoundError):
                held = False
            if held:
                try:
                    yield lock
                finally:
                    _unlock(lock)
                return
        time.sleep(0.05)
    raise CheckpointError(
        f"another save or reshard is writing to {directory}; wait for it, or use another directory"
    )


def _unlock(file: File) -> None:
    # Closing is not enough: a child that was forked meanwhile shares the lock.
    with contextlib.suppress(OSError):
        fcntl.flock(file.descriptor, fcntl.LOCK_UN)


def _sweep(directory: Path, lock: File) -> bool:
    """Deletes the listed files that the manifest does not name. False if a reader prevents it."""
    (directory / _NEXT_MANIFEST).unlink(missing_ok=True)
    listed = lock.read(0, os.fstat(lock.descriptor).st_size).decode(errors="replace").split()
    if not listed:
        return True
    unused = set(filter(DATA_FILE_NAME.fullmatch, listed)) - _names_in_use(directory)
    if any((directory / name).exists() for name in unused):
        if _has_readers(directory):
            return False
        # A writer may have died between its rename and its fsync.
        _sync_directory(directory)
    for name in unused:
        (directory / name).unlink(missing_ok=True)
    lock.resize(0)
    return True


def _has_readers(directory: Path) -> bool:
    # A reader that comes after this look sees the current manifest, whose files stay.
    with File(directory, os.O_RDONLY) as handle:
        try:
            fcntl.flock(handle.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        _unlock(handle)
    return False


def _names_in_use(directory: Path) -> set[str]:
    return read_manifest(directory).file_names if os.path.lexists(directory / MANIFEST) else set()


def _sync_directory(directory: Path) -> None:
    with File(directory, os.O_RDONLY) as handle:
        handle.sync()
