"""One worker's journal files. `snapshot-N` is the shard as it was when `log-N` began."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from zch.checkpoint.files import File, naming, sync_parents
from zch.checkpoint.local import LOCAL
from zch.checkpoint.storage import Files, Mode
from zch.errors import CheckpointError
from zch.shard.events import Event
from zch_server.journal import entries
from zch_server.journal.frames import Entry, damaged, read_entries, write_entry
from zch_server.rendezvous import Met

FORMAT_VERSION = 1
LOG, SNAPSHOT = "log", "snapshot"

_FORMAT = "zch-journal"
_FOLDER_NAME = re.compile(r"rank-\d{3}-of-(\d{3})", re.ASCII)
_FILE_NAME = re.compile(r"(log|snapshot)-(\d{10})(\.part)?", re.ASCII)
_END = Entry({"kind": "end"})


class Folder:
    """Each rank has its own under the journal's directory, so that workers can share that."""

    def __init__(
        self, directory: Path, rank: int, world_size: int, fsync: bool, files: Files = LOCAL
    ) -> None:
        self.path = directory / f"rank-{rank:03}-of-{world_size:03}"
        self._fsync, self._owner = fsync, {"rank": rank, "world_size": world_size}
        self._files = files
        self._lock: File | None = None
        self._lock_stamp: dict[Path, object] = {}
        with naming(directory, "keep a journal in"):
            files.make_directory(directory)
            for match in filter(None, map(_FOLDER_NAME.fullmatch, files.names(directory))):
                if int(match[1]) != world_size:
                    raise CheckpointError(
                        f"{directory} holds a journal of world size {int(match[1])}, not "
                        f"{world_size}. Start with that world size, or with another --journal; to "
                        "change the world size, use zch resize"
                    )
        self.lock_again()

    def lock_again(self) -> bool:
        """Makes the folder and takes its lock. False if we have both still."""
        if self._lock is not None and not self.first_changed({}):
            return False
        self.close()
        files, directory = self._files, self.path.parent
        with naming(directory, "keep a journal in"):
            files.make_directory(self.path)
            if self._fsync:
                sync_parents(self.path, files)
        if (lock := File.lock(self.path / "lock", files)) is None:
            raise CheckpointError(
                f"another worker is using the journal {self.path}; stop it, or give this one "
                "another --journal"
            )
        with contextlib.ExitStack() as on_error:
            on_error.push(lock)
            self._lock_stamp = self.stamps([lock.path])
            on_error.pop_all()
        self._lock = lock
        return True

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            with contextlib.suppress(CheckpointError):
                lock.close()

    def stamps(self, paths: Iterable[Path]) -> dict[Path, object]:
        with naming(self.path, "read"):
            return {path: self._files.stamp(path) for path in paths}

    def first_changed(self, stamps: dict[Path, object]) -> Path | None:
        """Of those files and the lock, one that was deleted, replaced or written to since."""
        for path, stamp in (stamps | self._lock_stamp).items():
            with contextlib.suppress(OSError):
                if self._files.stamp(path) == stamp:
                    continue
            return path
        return None

    def has_size(self, path: Path, size: int) -> bool:
        try:
            return self._files.size(path) == size
        except OSError:
            return False

    def file(self, kind: str, number: int) -> Path:
        return self.path / f"{kind}-{number:010}"

    def numbers(self, kind: str) -> list[int]:
        return sorted(int(m[2]) for m in self._names() if m[1] == kind and not m[3])

    def create(self, kind: str, number: int, events: Iterable[Event | Met]) -> int:
        """The file appears whole or not at all. Returns its size."""
        path = self.file(kind, number)
        part = path.with_suffix(".part")
        try:
            with File.open(part, Mode.OVERWRITE, self._files) as file:
                end = write_entry(file, 0, self._opening(kind, number))
                for event in events:
                    end = write_entry(file, end, entries.encode(event))
                if kind == SNAPSHOT:
                    end = write_entry(file, end, _END)
                if self._fsync:
                    file.sync()
            with naming(path, "write"):
                self._files.rename(part, path)
        finally:
            with naming(part, "delete"):
                self._files.delete(part)
        if self._fsync:
            with naming(self.path, "write"):
                self._files.sync_directory(self.path)
        return end

    def sync(self) -> None:
        """A compaction may replace a file meanwhile. A power loss then leaves a journal that is
        whole or is refused, but none that ends earlier.
        """
        for path in [self.path / match[0] for match in self._names() if not match[3]]:
            with (
                naming(path, "write"),
                contextlib.suppress(FileNotFoundError),
                contextlib.closing(self._files.open(path, Mode.UPDATE)) as handle,
            ):
                handle.sync()
        with naming(self.path, "write"):
            self._files.sync_directory(self.path)
            sync_parents(self.path, self._files)

    def open_log(self, number: int) -> File:
        return File.open(self.file(LOG, number), Mode.UPDATE, self._files)

    def discard_log(self, number: int) -> None:
        """It may not exist."""
        with naming(self.path, "delete from"):
            self._files.delete(self.file(LOG, number))
            if self._fsync:
                self._files.sync_directory(self.path)

    def read(
        self, kind: str, number: int, may_be_torn: bool = False
    ) -> Iterator[tuple[Event | Met | None, int]]:
        """Each event and where it ends; None stands for the file's own first and last entries."""
        path, last = self.file(kind, number), None
        with naming(path, "read"):
            if not self._files.exists(path):
                raise damaged(path, "it is missing")
        with File.open(path, Mode.READ, self._files) as file:
            for entry, end in read_entries(file, may_be_torn):
                if last is None:
                    self._check_opening(path, entry, self._opening(kind, number))
                yield (
                    (None if last is None or entry.head == _END.head else _decode(path, entry)),
                    end,
                )
                last = entry.head
        if last is None or (kind == SNAPSHOT and last != _END.head):
            raise damaged(path, "it ends early")

    def sweep(self, number: int) -> None:
        """Deletes what `snapshot-number` has replaced, and what a kill left half written."""
        with naming(self.path, "delete from"):
            if self._fsync:  # An earlier process may have died between its rename and its fsync.
                self._files.sync_directory(self.path)
            for match in self._names():
                if int(match[2]) < number or match[3]:
                    self._files.delete(self.path / match[0])

    def _names(self) -> list[re.Match[str]]:
        with naming(self.path, "read"):
            return list(filter(None, map(_FILE_NAME.fullmatch, self._files.names(self.path))))

    def _opening(self, kind: str, number: int) -> Entry:
        format_ = {"format": _FORMAT, "format_version": FORMAT_VERSION}
        return Entry({"kind": kind, **format_, **self._owner, "number": number})

    def _check_opening(self, path: Path, found: Entry, expected: Entry) -> None:
        version = found.head.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"the journal {path} has format version {version}, newer than the "
                f"{FORMAT_VERSION} that this release reads; upgrade zch"
            )
        if found.head != expected.head:
            raise damaged(path, "it is another worker's, or was renamed")


def _decode(path: Path, entry: Entry) -> Event | Met:
    try:
        return entries.decode(entry)
    except (ValueError, TypeError, LookupError) as error:
        raise damaged(path, f"an entry is malformed ({error!r})") from None
