"""The saves of `keep=N`: a numbered folder for each full one, with its deltas, under one path."""

import contextlib
import os
import re
from pathlib import Path

from zch.checkpoint.files import File, naming
from zch.checkpoint.listing import LIST_PREFIX, LOCK
from zch.checkpoint.manifest import DATA_FILE_NAME, MANIFEST
from zch.checkpoint.storage import Files, Mode
from zch.errors import CheckpointError

# Only a folder that has this file is one of ours.
MARK = ".zch-kept"
_FOLDER_NAME = re.compile(r"\d{6,18}", re.ASCII)


def newest(path: Path, files: Files) -> Path:
    """The checkpoint that a reader of `path` gets: its own, or that of its last whole folder."""
    if files.exists(path / MANIFEST):
        return path
    return next(
        (folder for folder in numbered_folders(path, files) if _is_whole(folder, files)), path
    )


def marked_folders(path: Path, files: Files) -> list[Path]:
    """The newest first. Some may be of saves that were killed, or are under way."""
    return [folder for folder in numbered_folders(path, files) if files.exists(folder / MARK)]


def begin_folder(path: Path, files: Files) -> Path:
    """For the next full save. It is that of a killed one, if that is the last."""
    with naming(path, "write"):
        if files.exists(path / MANIFEST):
            raise CheckpointError(
                f"{path} holds a checkpoint that was saved without keep; give keep a new path"
            )
        last = next(iter(numbered_folders(path, files)), None)
        if last and files.exists(last / MARK) and not files.exists(last / MANIFEST):
            return last
        files.make_directory(folder := path / f"{int(last.name) + 1 if last else 1:06}")
        with File.open(folder / MARK, Mode.OVERWRITE, files) as mark:
            mark.write(b"zch deletes this folder's checkpoint once it has enough newer ones.\n", 0)
            mark.sync()
    return folder


def prune(path: Path, keep: int, files: Files) -> None:
    """What is being read, or cannot be deleted, waits for the next save."""
    whole = 0
    with contextlib.suppress(OSError):
        for folder in numbered_folders(path, files):
            if whole < keep:
                whole += _is_whole(folder, files)
            elif os.path.islink(folder):  # Someone has moved it, to keep it.
                continue
            elif files.exists(folder / MARK) and not files.has_readers(folder):
                _delete(folder, files)


def _delete(folder: Path, files: Files) -> None:
    """The manifest goes first, so that no reader takes what is left. Others' files stay."""
    files.delete(folder / MANIFEST)
    files.sync_directory(folder)
    for name in files.names(folder):
        if DATA_FILE_NAME.fullmatch(name) or name == LOCK or name.startswith(LIST_PREFIX):
            files.delete(folder / name)
    files.delete(folder / MARK)
    with contextlib.suppress(OSError):
        files.remove_directory(folder)


def numbered_folders(path: Path, files: Files) -> list[Path]:
    names = files.names(path) if files.is_directory(path) else []
    numbered = sorted(filter(_FOLDER_NAME.fullmatch, names), key=int, reverse=True)
    return [path / name for name in numbered]


def _is_whole(folder: Path, files: Files) -> bool:
    return files.exists(folder / MANIFEST) and files.exists(folder / MARK)
