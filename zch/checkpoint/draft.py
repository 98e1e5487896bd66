"""A checkpoint that is being written. commit.py and object_commit.py say how each is published."""

import abc
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from zch.checkpoint.files import File
from zch.checkpoint.listing import NEW, Line
from zch.checkpoint.manifest import MANIFEST, FileEntry, Manifest, read_manifest
from zch.checkpoint.storage import Files


class Drafter(Protocol):
    """What a store's save needs of a `Draft`."""

    directory: Path
    files: Files

    def current(self) -> Manifest | None: ...

    def write_extra(self, data: bytes | None) -> FileEntry | None: ...

    def shard_paths(
        self, world_size: int, ranks: Iterable[int] | None = None, delta: bool = False
    ) -> list[Path]: ...

    def publish(self, manifest: Manifest) -> None: ...


class Draft(abc.ABC):
    def __init__(self, directory: Path, files: Files) -> None:
        self.directory, self.files = directory, files

    @abc.abstractmethod
    def current(self) -> Manifest | None:
        """The checkpoint that `publish` replaces, or else fails."""

    @abc.abstractmethod
    def publish(self, manifest: Manifest) -> None:
        """The files that `manifest` names are sealed."""

    @abc.abstractmethod
    def _list(self, line: Line) -> None:
        """Puts the names on record, so that a later save can delete what this one leaves."""

    def shard_paths(
        self, world_size: int, ranks: Iterable[int] | None = None, delta: bool = False
    ) -> list[Path]:
        """New names with each call, so that no attempt at a file can meet an earlier one."""
        kind, ranks = "delta" if delta else "shard", range(world_size) if ranks is None else ranks
        return self._announce([f"{kind}-{rank:03}-of-{world_size:03}" for rank in ranks])

    def extra_path(self) -> Path:
        return self._announce(["extra"])[0]

    def write_extra(self, data: bytes | None) -> FileEntry | None:
        if data is None:
            return None
        with File.create(self.extra_path(), self.files) as file:
            file.write(data, 0)
            return file.seal()

    def _announce(self, stems: list[str]) -> list[Path]:
        token = secrets.token_hex(8)
        names = tuple(f"{stem}-{token}.safetensors" for stem in stems)
        self._list(Line(NEW, names))
        return [self.directory / name for name in names]


def manifest_in(directory: Path, files: Files) -> Manifest | None:
    return read_manifest(directory, files) if files.exists(directory / MANIFEST) else None
