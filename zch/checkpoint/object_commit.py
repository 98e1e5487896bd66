"""Replaces the checkpoint under a prefix, by one conditional put of its manifest.

Before a writer uploads or retires files, it names them in a small *list* object. Once it has
committed, every list that was there before is of a writer that has ended or must fail. So it
deletes what those name and its manifest does not. A reader thus has until the save after next.
"""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

from zch.checkpoint.draft import Draft, manifest_in
from zch.checkpoint.files import naming
from zch.checkpoint.listing import LIST_PREFIX, NEW, OLD, Line, given_up, list_name
from zch.checkpoint.manifest import DATA_FILE_NAME, MANIFEST, Manifest
from zch.checkpoint.objects import ObjectFiles, Overtaken
from zch.errors import CheckpointError


class ObjectDraft(Draft):
    def __init__(self, directory: Path, files: ObjectFiles) -> None:
        super().__init__(directory, files)
        self._objects = files
        self._stamp: object = None
        self._own_lists: list[str] = []
        self._may_be_published = self._closed = False
        # The stamp comes first, so that it is never newer than the manifest.
        with contextlib.suppress(FileNotFoundError):
            self._stamp = files.stamp(directory / MANIFEST)
        self._current = manifest_in(directory, files)

    def current(self) -> Manifest | None:
        return self._current

    def publish(self, manifest: Manifest) -> None:
        directory, files, staying = self.directory, self._objects, manifest.file_names
        if retired := (self._current.file_names if self._current else set()) - staying:
            self._list(Line(OLD, tuple(sorted(retired))))
        earlier = {n for n in files.names(directory) if n.startswith(LIST_PREFIX)}
        self._may_be_published = True
        try:
            files.put_if(directory / MANIFEST, manifest.encode(), self._stamp)
        except Overtaken:
            # The library may have sent it again, after a first try whose answer was lost.
            now = manifest_in(directory, files)
            if now is None or not now.file_names >= staying:
                self._may_be_published = False
                raise CheckpointError(
                    f"another writer has saved to {directory} meanwhile, and its checkpoint "
                    "stands; stop one of the two, or give each its own path"
                ) from None
        with contextlib.suppress(OSError):  # The next save tries again.
            self._sweep(sorted(earlier.difference(self._own_lists)), staying | retired)

    def close(self) -> None:
        """Unless it may have been published, its new files go."""
        self._closed = True
        if not self._may_be_published:
            with contextlib.suppress(OSError, CheckpointError):
                now = manifest_in(self.directory, self.files)
                self._sweep(self._own_lists, now.file_names if now else set())

    def _list(self, line: Line) -> None:
        if self._closed:
            raise given_up(self.directory)
        name = list_name(line.names[0]) if line.mark == NEW else LIST_PREFIX + secrets.token_hex(8)
        self._own_lists.append(name)
        self._objects.put(self.directory / name, " ".join(line.names).encode())

    def _sweep(self, lists: list[str], in_use: set[str]) -> None:
        directory, files = self.directory, self._objects
        present = set(files.names(directory)) if lists else set()
        for name in filter(present.__contains__, lists):
            words = files.read(directory / name).decode(errors="replace").split()
            unused = set(filter(DATA_FILE_NAME.fullmatch, words)) - in_use
            files.abort_uploads(directory, unused - present)
            for doomed in [*sorted(unused & present), name]:
                files.delete(directory / doomed)


@contextlib.contextmanager
def drafting_objects(directory: Path, files: ObjectFiles) -> Iterator[Draft]:
    with naming(directory, "write"), contextlib.closing(ObjectDraft(directory, files)) as draft:
        yield draft
