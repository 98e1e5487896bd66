"""Positioned reads and writes, with errors that name the file."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import xxhash

from zch.checkpoint.manifest import FileEntry, damaged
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
            f"a checkpoint's path must name a directory, not the URL {show(text)}; "
            "use a local or mounted one, and copy it"
        )
    return Path(text)


@contextlib.contextmanager
def naming(path: Path, action: str) -> Iterator[None]:
    """Turns the system's errors into CheckpointError."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space or use another disk" if full else "Check the path and its owner"
        raise CheckpointError(
            f"cannot {action} {error.filename or path}: {error.strerror or error}. {remedy}"
        ) from error


class File:
    def __init__(self, path: Path, flags: int) -> None:
        self.path = path
        with naming(path, "open"):
            self.descriptor = os.open(path, flags, 0o666)

    @classmethod
    def create(cls, path: Path) -> Self:
        return cls(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)

    @classmethod
    def open_checked(cls, directory: Path, entry: FileEntry) -> Self:
        """Opens a file of a manifest, and verifies its size and its checked bytes."""
        path = check_size(directory, entry)
        file = cls(path, os.O_RDONLY)
        with contextlib.ExitStack() as on_error:
            on_error.push(file)
            if file.checksum(entry.checked_bytes) != entry.checksum:
                raise damaged(path, "its checksum does not match the manifest's")
            on_error.pop_all()
        return file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with naming(self.path, "close"):
            os.close(self.descriptor)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer.nbytes:
            with naming(self.path, "read"):
                count = os.preadv(self.descriptor, [buffer], offset)
            if count == 0:
                raise damaged(self.path, "it ends early")
            buffer, offset = buffer[count:], offset + count

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), offset)
        return data

    def blocks(self, size: int) -> Iterator[bytearray]:
        for offset in range(0, size, CHUNK_BYTES):
            yield self.read(offset, min(CHUNK_BYTES, size - offset))

    def write(self, data: bytes | bytearray | memoryview, offset: int) -> None:
        rest = memoryview(data)
        while rest.nbytes:
            with naming(self.path, "write"):
                count = os.pwrite(self.descriptor, rest, offset)
            rest, offset = rest[count:], offset + count

    def resize(self, size: int) -> None:
        with naming(self.path, "write"):
            os.ftruncate(self.descriptor, size)

    def sync(self) -> None:
        with naming(self.path, "write"):
            os.fsync(self.descriptor)

    def checksum(self, size: int) -> str:
        hasher = xxhash.xxh3_64()
        for block in self.blocks(size):
            hasher.update(block)
        return hasher.hexdigest()

    def seal(self, checked_bytes: int | None = None) -> FileEntry:
        """Makes a new file durable, and describes it for the manifest."""
        self.sync()
        size = os.fstat(self.descriptor).st_size
        checked_bytes = checked_bytes or size
        return FileEntry(self.path.name, size, checked_bytes, self.checksum(checked_bytes))


class ClosedFile:
    """A file that is open only during a read."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with File(self.path, os.O_RDONLY) as file:
            file.read_into(buffer, offset)


def check_size(directory: Path, entry: FileEntry) -> Path:
    path = directory / entry.name
    with naming(path, "read"):
        if not path.is_file():
            raise CheckpointError(f"{path} is missing; copy the checkpoint's whole directory")
        if (size := path.stat().st_size) != entry.size:
            raise damaged(path, f"it has {size:,} bytes instead of {entry.size:,}")
    return path


def sync_directory(directory: Path) -> None:
    with File(directory, os.O_RDONLY) as handle:
        handle.sync()
