"""An open file of some `Files`, with errors that name it."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import xxhash

from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import FileEntry, damaged
from zch.checkpoint.storage import Files, Handle, Mode
from zch.checks import show
from zch.errors import CheckpointError, InvalidInput
from zch.limits import CHUNK_BYTES

PathLike = str | os.PathLike[str]
# One slash is enough, as a Path has already folded the two.
_URL = re.compile(r"[a-z][a-z0-9+]+:/")


def as_path(path: PathLike) -> Path:
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidInput(f"a checkpoint's path must name a directory, not {show(path)}")
    if _URL.match(text):  # Or a save would quietly make a local directory named "s3:".
        raise InvalidInput(
            f"this path must name a directory, not a URL that begins {show(text.partition('/')[0])}"
            "; use a local or mounted one. A checkpoint may also be at s3:// or gs://"
        )
    return Path(text)


@contextlib.contextmanager
def naming(path: Path, action: str) -> Iterator[None]:
    """Turns the system's errors into CheckpointError."""
    try:
        yield
    except OSError as error:
        raise _failure(path, action, error) from error


def sync_parents(directory: Path, files: Files) -> None:
    """Makes the directory's own name survive a power loss, and the names above it."""
    for parent in directory.absolute().parents:
        try:
            files.sync_directory(parent)
        except OSError as error:
            # Far up, there may be one that we may not read, or a file system with nothing to sync.
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL):
                raise


def is_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _failure(path: Path, action: str, error: OSError) -> CheckpointError:
    full = is_full(error)
    remedy = "Free some space or use another disk" if full else "Check the path and its owner"
    if _URL.match(str(path)) and not full:
        remedy = "Check the URL, the endpoint and the credentials"
    return CheckpointError(
        f"cannot {action} {error.filename or path}: {error.strerror or error}. {remedy}"
    )


class File:
    """The calls that a small read takes do without `naming`, which would double their cost."""

    def __init__(self, path: Path, handle: Handle, mode: Mode = Mode.UPDATE) -> None:
        self.path, self._handle, self._mode = path, handle, mode

    @classmethod
    def open(cls, path: Path, mode: Mode = Mode.READ, files: Files = LOCAL) -> Self:
        try:
            return cls(path, files.open(path, mode), mode)
        except OSError as error:
            raise _failure(path, "open", error) from error

    @classmethod
    def create(cls, path: Path, files: Files = LOCAL) -> Self:
        return cls.open(path, Mode.CREATE, files)

    @classmethod
    def open_checked(cls, directory: Path, entry: FileEntry, files: Files) -> Self:
        """Opens a file of a manifest, and verifies its size and its checked bytes."""
        path = check_size(directory, entry, files)
        file = cls.open(path, Mode.READ, files)
        with contextlib.ExitStack() as on_error:
            on_error.push(file)
            if file.checksum(entry.checked_bytes) != entry.checksum:
                raise damaged(path, "its checksum does not match the manifest's")
            on_error.pop_all()
        return file

    @classmethod
    def lock(cls, path: Path, files: Files) -> Self | None:
        """None if another holds it. Closing the file ends the lock."""
        with naming(path, "open"):
            handle = files.lock(path)
        return None if handle is None else cls(path, handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self._handle.close()
        except OSError as error:
            if self._mode is not Mode.READ:  # Only a write can have been lost.
                raise _failure(self.path, "close", error) from error

    def size(self) -> int:
        with naming(self.path, "read"):
            return self._handle.size()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            count = self._handle.read_into(buffer, offset)
        except OSError as error:
            raise _failure(self.path, "read", error) from error
        if count < buffer.nbytes:
            raise damaged(self.path, "it ends early")

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), offset)
        return data

    def blocks(self, size: int) -> Iterator[bytearray]:
        for offset in range(0, size, CHUNK_BYTES):
            yield self.read(offset, min(CHUNK_BYTES, size - offset))

    def write(self, data: bytes | bytearray | memoryview, offset: int) -> None:
        with naming(self.path, "write"):
            self._handle.write(memoryview(data), offset)

    def resize(self, size: int) -> None:
        with naming(self.path, "write"):
            self._handle.resize(size)

    def sync(self) -> None:
        with naming(self.path, "write"):
            self._handle.sync()

    def checksum(self, size: int) -> str:
        hasher = xxhash.xxh3_64()
        for block in self.blocks(size):
            hasher.update(block)
        return hasher.hexdigest()

    def seal(self, checked_bytes: int | None = None) -> FileEntry:
        """Makes a new file durable, and describes it for the manifest."""
        self.sync()
        size = self.size()
        checked_bytes = checked_bytes or size
        return FileEntry(self.path.name, size, checked_bytes, self.checksum(checked_bytes))


def check_size(directory: Path, entry: FileEntry, files: Files = LOCAL) -> Path:
    path = directory / entry.name
    with naming(path, "read"):
        size = files.size(path)
    if size is None:
        raise CheckpointError(f"{path} is missing; copy the checkpoint's whole directory")
    if size != entry.size:
        raise damaged(path, f"it has {size:,} bytes instead of {entry.size:,}")
    return path
