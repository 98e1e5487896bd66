"""Replaces a directory's checkpoint in one atomic step.

One writer at a time holds the lock file. Before it creates a file, it lists there the names that
it will create or retire. Whoever holds the lock next deletes what is listed and not in the
manifest: so a killed save leaves no litter for long, and no one else's file is ever deleted.
Readers hold a shared lock on the directory, and files are retired only when no reader does.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from zch.checkpoint.files import File, naming
from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import DATA_FILE_NAME, MANIFEST, Manifest, read_manifest
from zch.checkpoint.storage import Files, Mode
from zch.errors import CheckpointError

LOCK = ".zch-lock"
_NEXT_MANIFEST = ".zch-next-manifest"
_LOCK_WAIT_SECONDS = 10.0


class Draft:
    """The files of a checkpoint that is being written."""

    def __init__(self, directory: Path, lock: File, files: Files) -> None:
        self.directory, self.files = directory, files
        self._lock = lock
        self._listing = threading.Lock()

    def current(self) -> Manifest | None:
        """What the directory holds now. No one else can replace it meanwhile."""
        return _manifest_in(self.directory, self.files)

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
        self._list(sorted(_names_in_use(self.directory, self.files)))
        staged = self.directory / _NEXT_MANIFEST
        with File.open(staged, Mode.OVERWRITE, self.files) as file:
            file.write(manifest.encode(), 0)
            file.sync()
        self.files.sync_directory(self.directory)
        self.files.rename(staged, self.directory / MANIFEST)
        self.files.sync_directory(self.directory)

    def _announce(self, stems: list[str]) -> list[Path]:
        token = secrets.token_hex(8)
        names = [f"{stem}-{token}.safetensors" for stem in stems]
        self._list(names)
        return [self.directory / name for name in names]

    def _list(self, names: list[str]) -> None:
        with self._listing:
            end = self._lock.size()
            self._lock.write("".join(f"\n{name}" for name in names).encode(), end)
            self._lock.sync()


def is_announced(path: Path, files: Files = LOCAL) -> bool:
    """Whether a writer in that directory has listed the name, for a file that is yet to be made."""
    with contextlib.suppress(OSError, CheckpointError):
        if DATA_FILE_NAME.fullmatch(path.name) and files.size(path.with_name(LOCK)):
            with File.open(path.with_name(LOCK), Mode.READ, files) as lock:
                return path.name in _listed(lock) and not files.exists(path)
    return False


@contextlib.contextmanager
def drafting(directory: Path, files: Files = LOCAL) -> Iterator[Draft]:
    """Unless the draft is published, the directory keeps the checkpoint that it had."""
    with naming(directory, "write"):
        missing = [path for path in (directory, *directory.parents) if not files.exists(path)]
        files.make_directory(directory)
        for path in missing:
            files.sync_directory(path.parent)
        try:
            _names_in_use(directory, files)
        except CheckpointError as error:
            raise CheckpointError(f"nothing was written, as {error}") from None
        with _writer_lock(directory, files) as lock:
            _sweep(directory, lock, files)
            try:
                yield Draft(directory, lock, files)
            finally:
                # What cannot be deleted now stays listed for the next writer.
                with contextlib.suppress(OSError, CheckpointError):
                    if _sweep(directory, lock, files):
                        files.delete(lock.path)


@contextlib.contextmanager
def reading(directory: Path, files: Files) -> Iterator[None]:
    """Keeps a save from deleting the files of the manifest that is read inside."""
    with contextlib.ExitStack() as stack:
        with naming(directory, "read"):
            if not files.is_directory(directory):
                raise CheckpointError(
                    f"there is no directory {directory}; give the one that was passed to save()"
                )
            stack.enter_context(files.reading(directory))
        yield


def _writer_lock(directory: Path, files: Files) -> File:
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        if lock := File.lock(directory / LOCK, files):
            return lock
        time.sleep(0.05)
    raise CheckpointError(
        f"another save or reshard is writing to {directory}; wait for it, or use another directory"
    )


def _listed(lock: File) -> list[str]:
    return lock.read(0, lock.size()).decode(errors="replace").split()


def _sweep(directory: Path, lock: File, files: Files) -> bool:
    """Deletes the listed files that the manifest does not name. False if a reader prevents it."""
    files.delete(directory / _NEXT_MANIFEST)
    if not (listed := _listed(lock)):
        return True
    unused = set(filter(DATA_FILE_NAME.fullmatch, listed)) - _names_in_use(directory, files)
    if any(files.exists(directory / name) for name in unused):
        # A reader that comes after this look sees the current manifest, whose files stay.
        if files.has_readers(directory):
            return False
        # A writer may have died between its rename and its fsync.
        files.sync_directory(directory)
    for name in sorted(unused):
        files.delete(directory / name)
    lock.resize(0)
    return True


def _manifest_in(directory: Path, files: Files) -> Manifest | None:
    return read_manifest(directory, files) if files.exists(directory / MANIFEST) else None


def _names_in_use(directory: Path, files: Files) -> set[str]:
    return manifest.file_names if (manifest := _manifest_in(directory, files)) else set()
