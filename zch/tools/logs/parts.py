"""Reads several files, globs and folders of parts as one log."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from zch.errors import InvalidInput
from zch.tools.logs.cells import Block
from zch.tools.logs.events import LogSpec
from zch.tools.logs.formats import read_blocks
from zch.tools.logs.names import NoSuchColumn, folded
from zch.tools.logs.source import EmptyFile

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def files_of(spec: LogSpec) -> list[Path]:
    """In order of name, and each once."""
    files = sorted(file for path in (spec.path, *spec.more_paths) for file in _expanded(Path(path)))
    return list({os.path.realpath(file): file for file in files}.values())


def _expanded(path: Path) -> list[Path]:
    if os.path.isdir(path):
        found = _parts_in(path)
    elif not os.path.lexists(path) and re.search(r"[*?[]", str(path)):
        # What a wildcard stands for must be data too, or `**` would lead into Spark's drafts.
        matched = map(Path, glob.glob(str(path), recursive=True))
        kept = (m for m in matched if all(p in path.parts or _is_data(Path(p)) for p in m.parts))
        found = [file for match in kept for file in _parts_in(match)]
    else:
        return [path]
    if not found:
        raise InvalidInput(f"{path} has no files of a log; check the path")
    return found


def _parts_in(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    try:
        return [file for child in filter(_is_data, path.iterdir()) for file in _parts_in(child)]
    except OSError as error:
        raise InvalidInput(f"cannot list {path}: {error.strerror}; check the path") from None


def _is_data(path: Path) -> bool:
    """Spark and its kin name their markers, checksums and drafts so."""
    return not path.name.startswith((".", "_"))


def size_of(file: Path) -> int:
    """For the progress bar. To read a file that is not there gives the error."""
    return os.path.getsize(file) if os.path.isfile(file) else 0


def blocks_of(spec: LogSpec, files: Sequence[Path]) -> Iterator[tuple[Path, Block]]:
    """Each block's `bytes_done` counts from the first file."""
    done, has_spaces = 0, dict[bool, Path]()
    for file in files:
        try:
            for block in _blocks_of_file(spec, file, {}):
                has_spaces.setdefault(block.separator == " ", file)
                if len(has_spaces) > 1:  # Any note or checksum passes for cells between spaces.
                    raise InvalidInput(
                        f"{has_spaces[True]} has spaces between its cells, and {has_spaces[False]} "
                        "has not; if one is no part of the log, name the parts with a glob"
                    )
                yield file, dataclasses.replace(block, bytes_done=done + block.bytes_done)
        except EmptyFile:
            if len(files) == 1:  # Among others, it is the part of a task that had no rows.
                raise
        done += size_of(file)


def _blocks_of_file(spec: LogSpec, file: Path, fixed: Mapping[str, str]) -> Iterator[Block]:
    """A column that the file lacks may have a `fixed` value, from a folder such as `day=3`."""
    own = tuple(name for name in spec.wanted if name not in fixed)
    blocks = read_blocks(
        dataclasses.replace(spec, path=file, ids=own, label=None, dense=(), time=None)
    )
    try:
        block = next(blocks, None)
    except NoSuchColumn as error:
        pairs = (folder.split("=", 1) for folder in file.parent.parts if "=" in folder)
        value = {folded(unquote(key)): unquote(text) for key, text in pairs}.get(folded(error.name))
        if value is None or len(own) == 1:
            raise
        yield from _blocks_of_file(
            spec, file, {**fixed, error.name: "" if value == _NO_VALUE else value}
        )
        return
    while block is not None:
        constant = {name: pa.repeat(value, len(block.places)) for name, value in fixed.items()}
        yield dataclasses.replace(block, cells={**block.cells, **constant})
        block = next(blocks, None)
