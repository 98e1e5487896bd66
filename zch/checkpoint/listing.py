"""The list, in a directory's lock file, of the files that saves have made and may delete.

    new NAME NAME ...    A save is about to create these.
    old NAME NAME ...    A save is about to retire these, which a reader needs together.

The first release lists bare names of both kinds, and skips the words that are no names.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from zch.checkpoint.files import File, naming
from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import DATA_FILE_NAME
from zch.checkpoint.places import is_url
from zch.checkpoint.storage import Files, Mode
from zch.errors import CheckpointError

LOCK = ".zch-lock"
LIST_PREFIX = ".zch-list-"  # In an object store, each line is an object of its own.
NEW, OLD, BARE = "new", "old", ""


class Line(NamedTuple):
    mark: str
    names: tuple[str, ...]


def list_name(new_name: str) -> str:
    """The names of one line of new files end in one token."""
    return LIST_PREFIX + new_name.removesuffix(".safetensors")[-16:]


def read_lines(lock: File) -> list[Line]:
    """Oldest first."""
    lines = []
    for text in lock.read(0, lock.size()).decode(errors="replace").split("\n"):
        words = text.split()
        if names := tuple(filter(DATA_FILE_NAME.fullmatch, words)):
            lines.append(Line(words[0] if words[0] in (NEW, OLD) else BARE, names))
    return lines


def append_line(lock: File, line: Line) -> None:
    lock.write(_encode([line]), lock.size())
    lock.sync()


def replace_lines(lock: File, lines: Sequence[Line]) -> None:
    """In place, as the lock is on this very file. At each point, one whole copy is on the disk."""
    if text := _encode(lines):
        end = max(lock.size(), len(text))
        lock.write(text, end)
        lock.sync()
        lock.write(text.ljust(end), 0)
        lock.sync()
    lock.resize(len(text))


def _encode(lines: Sequence[Line]) -> bytes:
    # A line break on both sides keeps what a torn write leaves from spoiling a whole line.
    return "".join(f"\n{mark} {' '.join(names)}\n" for mark, names in lines).encode()


def is_announced(path: Path, files: Files = LOCAL) -> bool:
    """Whether a writer in that directory has listed the name, for a file that is yet to be made."""
    with contextlib.suppress(OSError, CheckpointError):
        return _is_listed(path, files) and not files.exists(path)
    return False


def create_announced(path: Path, files: Files) -> File:
    """For a worker or a thread, which may get here after its save has failed and tidied up.

    No later save would know the file. So this looks at the list after it has created the file,
    and a sweep deletes once more after it has cleared the list: one of the two sees the other.
    """
    with contextlib.ExitStack() as unless_listed, naming(path, "write"):
        file = File.create(path, files)
        unless_listed.callback(_discard, file, files)
        if not _is_listed(path, files):
            raise given_up(path.parent)
        unless_listed.pop_all()
    return file


def given_up(directory: Path) -> CheckpointError:
    return CheckpointError(f"the save to {directory} has been given up; save again")


def _discard(file: File, files: Files) -> None:
    with contextlib.suppress(OSError), file:
        files.delete(file.path)


def _is_listed(path: Path, files: Files) -> bool:
    if is_url(path) and DATA_FILE_NAME.fullmatch(path.name):
        return files.exists(path.with_name(list_name(path.name)))
    if not (DATA_FILE_NAME.fullmatch(path.name) and files.size(path.with_name(LOCK))):
        return False
    with File.open(path.with_name(LOCK), Mode.READ, files) as lock:
        return path.name.encode() in lock.read(0, lock.size()).split()
