"""One worker's journal files. `snapshot-N` is the shard as it was when `log-N` began.

A log and a snapshot that are no longer needed stay as *spares*, and the next ones are written over
them. To write into a file's cached pages takes a fraction of the time that fresh ones do.
"""

import contextlib
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from zch.checkpoint.files import File, naming, sync_parents
from zch.checkpoint.local import LOCAL
from zch.checkpoint.storage import Files, Mode
from zch.errors import CheckpointError
from zch.shard.events import Event
from zch_server.journal import entries
from zch_server.journal.frames import Entry, damaged, end_mark, read_entries, salt_of, write_entry
from zch_server.rendezvous import Met

# Only a file that is written over a spare needs the second.
FORMAT_VERSION = 2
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

    def has_at(self, path: Path, offset: int, data: bytes) -> bool:
        with contextlib.suppress(CheckpointError), File.open(path, Mode.READ, self._files) as file:
            return file.read(offset, len(data)) == data
        return False

    def file(self, kind: str, number: int) -> Path:
        return self.path / f"{kind}-{number:010}"

    def numbers(self, kind: str) -> list[int]:
        return sorted(int(m[2]) for m in self._names() if m[1] == kind and not m[3])

    def create(self, kind: str, number: int, events: Iterable[Event | Met]) -> int:
        """The file appears whole or not at all. Returns where its last entry ends."""
        path = self.file(kind, number)
        part = path.with_suffix(".part")
        try:
            reused = self._take_spare(kind, part)
            salt = 1 + secrets.randbelow(2**64 - 1) if reused else 0
            with File.open(part, Mode.UPDATE if reused else Mode.OVERWRITE, self._files) as file:
                end = write_entry(file, 0, self._opening(kind, number, salt))
                for event in events:
                    end = write_entry(file, end, entries.encode(event), salt)
                if kind == SNAPSHOT:
                    end = write_entry(file, end, _END, salt)
                if reused and kind == SNAPSHOT:
                    file.resize(end)
                elif reused:
                    file.write(end_mark(salt), end)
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

    def _spare(self, kind: str) -> Path:
        """Named as a half-written file, which a start deletes."""
        return self.file(kind, 0).with_suffix(".part")

    def _take_spare(self, kind: str, target: Path) -> bool:
        with contextlib.suppress(OSError):
            # A backup may be a hard link, and must stay as it is.
            if self._files.has_one_name(spare := self._spare(kind)):
                self._files.rename(spare, target)
                return True
        return False

    def drop_spares(self) -> bool:
        """Returns whether there were any."""
        dropped = False
        for kind in (LOG, SNAPSHOT) if self._lock and not self.first_changed({}) else ():
            with contextlib.suppress(OSError):
                if self._files.exists(spare := self._spare(kind)):
                    self._files.delete(spare)
                    dropped = True
        return dropped

    def check_has_no_spares(self) -> None:
        for match in self._names():
            if match[3]:
                raise CheckpointError(f"{self.path / match[0]} cannot be deleted; check its owner")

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
                    self._check_opening(path, entry, kind, number)
                yield (
                    (None if last is None or entry.head == _END.head else _decode(path, entry)),
                    end,
                )
                last = entry.head
        if last is None or (kind == SNAPSHOT and last != _END.head):
            raise damaged(path, "it ends early")

    def sweep(self, number: int, spare_bytes: float = 0) -> None:
        """Deletes what `snapshot-number` has replaced, and what a kill left half written.

        A replaced file of up to `spare_bytes` stays as a spare.
        """
        with naming(self.path, "delete from"):
            # An earlier process may have died between its rename and its fsync. And no power loss
            # may bring back a file, in its old role, that has since been written over.
            if self._fsync or spare_bytes:
                self._files.sync_directory(self.path)
            names = self._names()
            for match in names:
                if match[3]:
                    self._files.delete(self.path / match[0])
            for match in sorted(names, key=lambda match: match[0]):
                if int(match[2]) >= number or match[3]:
                    continue
                if 0 < (self._files.size(path := self.path / match[0]) or 0) <= spare_bytes:
                    self._files.rename(path, self._spare(match[1]))
                else:
                    self._files.delete(path)

    def _names(self) -> list[re.Match[str]]:
        with naming(self.path, "read"):
            return list(filter(None, map(_FILE_NAME.fullmatch, self._files.names(self.path))))

    def _opening(self, kind: str, number: int, salt: int) -> Entry:
        format_ = {"format_version": 2, "salt": salt} if salt else {"format_version": 1}
        return Entry({"kind": kind, "format": _FORMAT, **format_, **self._owner, "number": number})

    def _check_opening(self, path: Path, found: Entry, kind: str, number: int) -> None:
        version = found.head.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"the journal {path} has format version {version}, newer than the "
                f"{FORMAT_VERSION} that this release reads; upgrade zch"
            )
        if found.head != self._opening(kind, number, salt_of(path, found)).head:
            raise damaged(path, "it is another worker's, or was renamed")


def _decode(path: Path, entry: Entry) -> Event | Met:
    try:
        return entries.decode(entry)
    except (ValueError, TypeError, LookupError) as error:
        raise damaged(path, f"an entry is malformed ({error!r})") from None
