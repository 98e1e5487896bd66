"""The one directory under which a worker writes and reads its own shard's files."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from zch.checkpoint.files import naming
from zch.checkpoint.listing import LOCK, is_announced
from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import MANIFEST
from zch.checkpoint.places import files_for, is_url, location
from zch.checkpoint.reader import Checkpoint
from zch.checkpoint.storage import Files, Mode
from zch.checks import show
from zch.errors import CheckpointError, InvalidInput, NotShared

_MAX_PATH_LENGTH = 4096


class CheckpointRoot:
    """A caller names a path as it sees it. Unless that is ours too, it gets NotShared."""

    def __init__(self, path: str) -> None:
        self._root = Path(os.path.realpath(path))
        if not (self._root.is_dir() and os.access(self._root, os.R_OK | os.W_OK | os.X_OK)):
            raise InvalidInput(
                f"--checkpoint-root {show(path)} is no directory that this worker may write to; "
                "create or mount it first"
            )

    def new_file(self, path: str) -> Path:
        """A name that a save under way has announced, which shows that we share its directory."""
        directory, name = os.path.split(path)
        file = self._inside(directory) / name
        if os.path.islink(file.parent / LOCK) or not is_announced(file):
            raise NotShared(f"no save to {show(path)} is under way, as this worker sees it")
        # Only a try tells, and the caller can stream instead only if it hears before the records.
        with naming(file, "write"), _needing_permission(f"write into {show(directory)}"):
            LOCAL.open(file, Mode.CREATE).close()
            LOCAL.delete(file)
        return file

    def checkpoint(self, path: str, checksum: str) -> Checkpoint:
        """The caller holds it open for reading meanwhile."""
        directory = self._inside(path)
        self._inside(str(directory / MANIFEST))
        checkpoint = _checkpoint_at(directory, LOCAL, checksum)
        for entry in checkpoint.manifest.files:
            file = self._inside(str(directory / entry.name))
            with naming(file, "read"), _needing_permission(f"read {show(str(file))}"):
                LOCAL.open(file, Mode.READ).close()
        return checkpoint

    def _inside(self, path: str) -> Path:
        """Links are followed first, so that none leads out."""
        if "\0" not in path and os.path.isabs(path) and len(path) < _MAX_PATH_LENGTH:
            # Strictly, or the links that come after a loop of links would stay unresolved.
            with contextlib.suppress(OSError):
                if (real := Path(os.path.realpath(path, strict=True))).is_relative_to(self._root):
                    return real
        raise NotShared(f"{show(path)} is not found under this worker's --checkpoint-root")


class ObjectRoot:
    """The same for a prefix in an object store, which the caller and the worker name alike."""

    def __init__(self, root: Path) -> None:
        self._root, self._files = root, files_for(root)

    def new_file(self, path: str) -> Path:
        if not is_announced(file := self._inside(path), self._files):
            raise NotShared(f"no save to {show(path)} is under way, as this worker sees it")
        return file

    def checkpoint(self, path: str, checksum: str) -> Checkpoint:
        return _checkpoint_at(self._inside(path), self._files, checksum)

    def _inside(self, path: str) -> Path:
        with contextlib.suppress(InvalidInput):
            if is_url(url := location(path)) and url.is_relative_to(self._root):
                return url
        raise NotShared(f"{show(path)} is not found under this worker's --checkpoint-root")


Root: TypeAlias = CheckpointRoot | ObjectRoot


def root_at(path: str) -> Root:
    return ObjectRoot(root) if path and is_url(root := location(path)) else CheckpointRoot(path)


def _checkpoint_at(directory: Path, files: Files, checksum: str) -> Checkpoint:
    try:
        checkpoint = Checkpoint(directory, files)
    except CheckpointError as error:
        raise NotShared(str(error)) from None
    if checkpoint.manifest.checksum != checksum:
        raise NotShared(f"{show(str(directory))} holds another checkpoint, as this worker sees it")
    return checkpoint


@contextlib.contextmanager
def _needing_permission(action: str) -> Iterator[None]:
    """The caller may run as another user, or have the directory mounted otherwise."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise NotShared(f"it may not {action} ({error.strerror})") from None
        raise
