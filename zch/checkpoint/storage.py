"""`Files`: all that checkpoints and journals do to storage.

A path is only a name here: nothing above this interface does I/O with it. Every method raises
OSError when the storage fails, and any thread may call any method.
"""

import enum
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol


class Mode(enum.Enum):
    READ = enum.auto()  # The file must exist.
    UPDATE = enum.auto()  # The file must exist, and keeps its bytes.
    CREATE = enum.auto()  # The file must not exist.
    OVERWRITE = enum.auto()  # The file starts empty, whether or not it existed.


class Handle(Protocol):
    """An open file."""

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Returns the bytes read, which are fewer than asked only at the end of the file."""

    def write(self, data: memoryview, offset: int) -> None:
        """Writes all of `data`. After an error, any part of it may have been written."""

    def size(self) -> int: ...

    def resize(self, size: int) -> None:
        """Cuts the file, or extends it with zeros."""

    def sync(self) -> None:
        """Makes the file's bytes survive a power loss. Its name takes `sync_directory`."""

    def close(self) -> None: ...


class Files(Protocol):
    def open(self, path: Path, mode: Mode) -> Handle: ...

    def size(self, path: Path) -> int | None:
        """None unless `path` is a regular file."""

    def stamp(self, path: Path) -> object:
        """Differs from an earlier stamp once the file has been written to or replaced."""

    def has_one_name(self, path: Path) -> bool:
        """Whether it is a regular file, and neither is a link nor has one. It must exist."""

    def exists(self, path: Path) -> bool:
        """Whether anything has that name, even a link that leads nowhere."""

    def rename(self, source: Path, target: Path) -> None:
        """Replaces `target` in one atomic step. Both are in one directory."""

    def delete(self, path: Path) -> None:
        """A missing file is no error."""

    def is_directory(self, path: Path) -> bool: ...

    def is_same_directory(self, a: Path, b: Path) -> bool: ...

    def make_directory(self, path: Path) -> None:
        """Makes its parents too. An existing directory is no error."""

    def remove_directory(self, path: Path) -> None:
        """It must be empty."""

    def names(self, directory: Path) -> list[str]:
        """In any order."""

    def sync_directory(self, directory: Path) -> None:
        """Makes the creations, renames and deletions in it survive a power loss."""

    def lock(self, path: Path) -> Handle | None:
        """Opens or creates a file for one holder, or gives None at once if it has another.

        The lock ends when the handle closes or its process dies. The holder may delete the file.
        """

    def reading(self, path: Path) -> AbstractContextManager[None]:
        """Of a file or a directory.

        Inside, `has_readers` is true of it in every process, if the storage can tell.
        """

    def has_readers(self, path: Path) -> bool: ...
