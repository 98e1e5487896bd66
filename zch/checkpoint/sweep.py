"""Deletes the listed files that neither the manifest nor a reader needs.

A save retires a base together with its deltas, and an extra file by itself. A reader holds a shared
lock on the first file of each, which keeps just those, for as long as it takes.

Every reader also locks the directory. Those of the first release lock nothing else, so a writer
cannot tell what they read. While the directory is locked, it therefore keeps the first that was
retired, which a frozen reader has, and the last few, which the live ones have.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from zch.checkpoint.files import File, naming
from zch.checkpoint.listing import BARE, OLD, Line, read_lines, replace_lines
from zch.checkpoint.manifest import Manifest
from zch.checkpoint.storage import Files

_LAST_KEPT = 2


class Kept(NamedTuple):
    """What a sweep has left for readers."""

    names: tuple[str, ...] = ()
    overdue: bool = False  # There have been readers at more saves than are kept for them.


def retired_together(manifest: Manifest) -> list[tuple[str, ...]]:
    shards = tuple(entry.name for layer in manifest.layers for entry in layer.shards)
    return [shards, (manifest.extra.name,)] if manifest.extra else [shards]


@contextlib.contextmanager
def holding(directory: Path, manifest: Manifest, files: Files) -> Iterator[None]:
    """Keeps the manifest's files through any number of saves."""
    with contextlib.ExitStack() as stack:
        for first, *_ in retired_together(manifest):
            # A worker may lack the files of other ranks, or the right to read them.
            with contextlib.suppress(OSError):
                if files.size(directory / first) is not None:
                    stack.enter_context(files.reading(directory / first))
        yield


def sweep(directory: Path, lock: File, in_use: set[str], files: Files) -> Kept:
    """`in_use` are the manifest's files. Only what is kept stays on the list."""
    if not (lines := read_lines(lock)):
        return Kept()
    with naming(directory, "tidy"):
        unused = {name for line in lines for name in line.names} - in_use
        present = {name for name in unused if files.exists(directory / name)}
        kept_lines, overdue = _for_readers(directory, lines, present, files)
        kept = tuple(name for line in kept_lines for name in line.names)
        if doomed := sorted(present.difference(kept)):
            files.sync_directory(directory)  # A writer may have died just after its rename.
            for name in doomed:
                files.delete(directory / name)
        if kept_lines != lines:
            files.sync_directory(directory)  # Or a file could come back, and not be on the list.
            replace_lines(lock, kept_lines)
        for name in sorted(unused - present):  # See `create_announced`.
            files.delete(directory / name)
    return Kept(kept, overdue)


def _for_readers(
    directory: Path, lines: list[Line], present: set[str], files: Files
) -> tuple[list[Line], bool]:
    """A reader that comes after this look sees the current manifest, whose files stay."""
    retired = _retired(lines, present)
    kept = {line for line in retired if files.has_readers(directory / line.names[0])}
    overdue = False
    if retired and files.has_readers(directory):
        kept |= {line for line in retired if line.mark == BARE}
        for of_extra in (False, True):
            alike = [line for line in retired if line.mark == OLD and _is_extra(line) == of_extra]
            kept |= {*alike[:1], *alike[-_LAST_KEPT:]}
            overdue |= len(alike) > 1 + _LAST_KEPT
    return [line for line in retired if line in kept], overdue


def _retired(lines: list[Line], present: set[str]) -> list[Line]:
    """The present files that a manifest may have named. Bare names count as one line."""
    bare = [name for line in lines if line.mark == BARE for name in line.names]
    merged = [Line(BARE, tuple(dict.fromkeys(bare)))]
    merged += [line for line in lines if line.mark == OLD]
    left = (Line(mark, tuple(n for n in names if n in present)) for mark, names in merged)
    return list(dict.fromkeys(line for line in left if line.names))


def _is_extra(line: Line) -> bool:
    return line.names[0].startswith("extra")
