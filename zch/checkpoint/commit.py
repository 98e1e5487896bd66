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
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from zch.checkpoint.files import File, naming, sync_directory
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
        self._listing = threading.Lock()

    def current(self) -> Manifest | None:
        """What the directory holds now. No one else can replace it meanwhile."""
        return _manifest_in(self.directory)

    def shard_paths(
        self, world_size: int, ranks: Iterable[int] | None = None, delta: bool = False
    ) -> list[Path]:
        """New names with each call, so that no attempt at a file can meet an earlier one."""
        kind, ranks = "delta" if delta else "shard", range(world_size) if ranks is None else ranks
        return self._announce([f"{kind}-{rank:03}-of-{world_size:03}" for rank in ranks])

    def extra_path(self) -> Path:
        return self._announce(["extra"])[0]

    def publish(self, manifest: Manifest) -> None:
        """The files that `manifest` names are sealed."""
        self._list(sorted(_names_in_use(self.directory)))
        staged = self.directory / _NEXT_MANIFEST
        with File(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
            file.write(manifest.encode(), 0)
            file.sync()
        sync_directory(self.directory)
        os.replace(staged, self.directory / MANIFEST)
        sync_directory(self.directory)

    def _announce(self, stems: list[str]) -> list[Path]:
        token = secrets.token_hex(8)
        names = [f"{stem}-{token}.safetensors" for stem in stems]
        self._list(names)
        return [self.directory / name for name in names]

    def _list(self, names: list[str]) -> None:
        with self._listing:
            end = os.fstat(self._lock.descriptor).st_size
            self._lock.write("".join(f"\n{name}" for name in names).encode(), end)
            self._lock.sync()


def is_announced(path: Path) -> bool:
    """Whether a writer in that directory has listed the name, for a file that is yet to be made."""
    lock = path.with_name(_LOCK) if path.name else path
    with contextlib.suppress(OSError):
        if DATA_FILE_NAME.fullmatch(path.name) and lock.is_file() and not lock.is_symlink():
            return path.name.encode() in lock.read_bytes().split() and not os.path.lexists(path)
    return False


@contextlib.contextmanager
def drafting(directory: Path) -> Iterator[Draft]:
    """Unless the draft is published, the directory keeps the checkpoint that it had."""
    with naming(directory, "write"):
        missing = [path for path in (directory, *directory.parents) if not path.exists()]
        directory.mkdir(parents=True, exist_ok=True)
        for path in missing:
            sync_directory(path.parent)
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
        sync_directory(directory)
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


def _manifest_in(directory: Path) -> Manifest | None:
    return read_manifest(directory) if os.path.lexists(directory / MANIFEST) else None


def _names_in_use(directory: Path) -> set[str]:
    return manifest.file_names if (manifest := _manifest_in(directory)) else set()
