"""Appends a shard's events, replays them after a restart, and keeps the log short.

A new snapshot is the cure for everything here: for a long log, and for files that someone deleted.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from zch.core.records import Chunk, StoreState
from zch.errors import CheckpointError, Unavailable, ZchError
from zch.serving import logs
from zch.shard.events import Completed, Event, Prepared, rebuilding
from zch.shard.interface import Stream, Version
from zch.shard.ownership import Ownership
from zch_server.journal import entries
from zch_server.journal.folder import LOG, SNAPSHOT, Folder
from zch_server.journal.frames import Entry, damaged
from zch_server.journal.log import Log
from zch_server.rendezvous import Met

# By default the log may grow to so many times the tables, or to the least.
_LOG_FACTOR = 3
_LEAST_LOG_BYTES = 16 * 2**20
# A tiny entry takes as long to replay as so many bytes do.
_LEAST_ENTRY_BYTES = 2048
# A snapshot that fails is tried again so many times while the next log fills.
_RETRIES_PER_LOG = 4


class _Start(NamedTuple):
    """The shard as it was when the open log began."""

    version: Version
    state: StoreState
    ownership: Ownership


class Journal:
    """First `replay` or `begin`. Then any thread may record."""

    def __init__(self, folder: Folder, fsync: bool, compact_at: int | None) -> None:
        self.last_met: Met | None = None
        self.compactions, self.waits_for_disk = 0, fsync
        # The bytes logged since the newest snapshot, or since the first try at one that is owed.
        self.backlog = 0
        self._folder, self._fsync, self._compact_at = folder, fsync, compact_at
        self._most_backlog = compact_at or math.inf  # By default it follows the tables' size.
        self._log: Log | None = None
        self._start: _Start | None = None
        self._unused_log: int | None = None  # One that could not be begun, and may yet be on disk.
        # The stamps of the snapshot and the earlier logs, which a restart needs besides that log.
        self._needed: dict[Path, object] = {}
        self._lost: Path | None = None  # One of those that is gone, or is no longer ours.
        # A snapshot is owed from its first try until it is whole, and the older files are deleted.
        self._owed = False
        self._failure = ""  # Of the last try.
        self._retry_at = 0.0
        self._appending = threading.Lock()
        self._compaction: tuple[threading.Thread, Stream[Chunk]] | None = None
        self._closing, self._keeps_spares = False, True

    @property
    def exists(self) -> bool:
        """A first start that was killed before its snapshot was whole has left nothing to keep."""
        folder = self._folder
        if folder.numbers(SNAPSHOT):
            return True
        kept = folder.numbers(LOG)
        if kept and (kept != [1] or any(event for event, _ in folder.read(LOG, 1))):
            raise damaged(folder.path, "it has a log but no snapshot")
        return False

    def begin(self, events: Iterable[Event]) -> None:
        """After `replay`, this replaces all that the journal held."""
        self.last_met, self.backlog, self._owed = None, 0, False
        number = self._log.number + 1 if self._log else 1
        self._begin_log(number)
        self._folder.create(SNAPSHOT, number, events)
        self._needed = self._folder.stamps([self._folder.file(SNAPSHOT, number)])
        self._folder.sweep(number)

    def replay(self) -> Iterator[Event]:
        """No file changes until the last event has been taken."""
        folder = self._folder
        first = folder.numbers(SNAPSHOT)[-1]
        last = max([first, *folder.numbers(LOG)])
        files = [(SNAPSHOT, first), *((LOG, number) for number in range(first, last + 1))]
        self._owed = last > first
        for kind, number in files:
            start, counts = 0, kind == LOG and (number > first or not self._owed)
            for event, end in folder.read(kind, number, (kind, number) == (LOG, last)):
                self.backlog += max(end - start, _LEAST_ENTRY_BYTES) * counts
                start = end
                if isinstance(event, Met):
                    self.last_met = event
                elif event is not None:
                    yield event
        self._needed = folder.stamps(folder.file(*file) for file in files[:-1])
        self._log = Log(folder, last, start, self._fsync, is_new=False)
        if dropped := self._log.dropped:
            logs.event(logging.WARNING, "dropped the journal's torn last entry", bytes=dropped)
        folder.sweep(first)

    def record(self, event: Event | Met) -> None:
        """Only an attempt at a change waits for a snapshot, as only then can one begin."""
        entry, is_attempt = entries.encode(event), isinstance(event, Prepared | Completed)
        with self._appending:
            if (log := self._log) is None:
                raise Unavailable("it is stopping")
            if is_attempt:
                self._lost = self._lost or self._folder.first_changed(self._needed)
                self._check_whole(log)
            if isinstance(event, Prepared) and self._owed and self._is_long:
                raise self._waiting("its log is full")
            compacting = self._compacting
            try:
                self._discard_unused_log()
                self.backlog += max(self._append(log, entry), _LEAST_ENTRY_BYTES)
            except CheckpointError as error:
                logs.refusal(logging.ERROR, "journal", "DATA_LOSS", str(error), "")
                if compacting and isinstance(event, Prepared):  # However that ends, it makes room.
                    raise self._waiting(str(error)) from None
                raise CheckpointError(f"its journal cannot keep the call: {error}") from None
            if is_attempt:
                self._check_whole(log)
            if isinstance(event, Met):
                self.last_met = event

    def _append(self, log: Log, entry: Entry) -> int:
        try:
            return log.append(entry)
        except CheckpointError:
            if not self._give_back_room():
                raise
        return log.append(entry)

    def sync(self) -> None:
        """A save goes on even if this fails, as it may be the rescue from that very disk."""
        try:
            if not self._fsync:
                self._folder.sync()
        except CheckpointError as error:
            logs.refusal(logging.ERROR, "journal", "DATA_LOSS", str(error), "")

    def _check_whole(self, log: Log) -> None:
        if lost := self._lost or (log.path if log.is_lost else None):
            self._lost, reason = lost, f"{lost} was deleted or changed"
            logs.refusal(logging.ERROR, "journal", "UNAVAILABLE", reason, "")
            raise self._waiting(reason)

    def _waiting(self, reason: str) -> Unavailable:
        failure = f". The last try failed: {self._failure}" if self._failure else ""
        return Unavailable(f"steps wait for its journal's snapshot, as {reason}{failure}")

    @property
    def _compacting(self) -> bool:
        return self._compaction is not None and self._compaction[0].is_alive()

    @property
    def _is_long(self) -> bool:
        return self.backlog >= self._most_backlog

    def wants_compaction(self, held_bytes: int) -> bool:
        self._most_backlog = self._compact_at or max(_LEAST_LOG_BYTES, _LOG_FACTOR * held_bytes)
        if self._compacting or self._closing:
            return False
        return self._is_long or bool(self._lost) or (self._owed and self.backlog >= self._retry_at)

    def compact(self, ownership: Ownership, stream: Stream[Chunk]) -> None:
        with self._appending:
            if (log := self._log) is None:
                stream.close()
                return
            if not self._owed:
                self._owed, self.backlog, self._start = True, 0, None
            try:
                number, start = self._log_from(log, _Start(stream.version, stream.state, ownership))
            except CheckpointError as error:
                stream.close()
                self._failed(error)
                return
            arguments = number, start.ownership, stream, self.backlog
            thread = threading.Thread(target=self._write_snapshot, args=arguments)
            self._compaction = thread, stream
            thread.start()

    def purge(self, compact: Callable[[], None]) -> None:
        """The new files must not be written over old ones, and none of those may stay."""
        self._await_snapshot()
        self._folder.drop_spares()
        compact()
        self._await_snapshot()
        with self._appending:
            if self._owed or self._log is None:
                raise CheckpointError(
                    "the IDs are removed, but its journal still holds them, as its snapshot "
                    f"failed: {self._failure}. Remove them again"
                )
            self._log.trim()
            self._folder.drop_spares()
            self._folder.check_has_no_spares()
        self._folder.sync()

    def _await_snapshot(self) -> None:
        if (compaction := self._compaction) is not None:
            compaction[0].join()

    def _log_from(self, log: Log, now: _Start) -> tuple[int, _Start]:
        """A log that begins here. Tries with no step between them share one, so none pile up."""
        folder, start = self._folder, self._start
        # With the lock gone, another worker may have used the folder.
        is_ours = not folder.lock_again() and not log.is_lost
        if is_ours and start and (start.version, start.state) == (now.version, now.state):
            return log.number, start
        if is_ours:
            self._discard_unused_log()
            log.finish()
            stamps = folder.stamps([log.path])
        else:
            with contextlib.suppress(CheckpointError):
                self._discard_unused_log()
                log.finish()
            self._lost, stamps = self._lost or log.path, {}
        number = 1 + max([log.number, *folder.numbers(LOG), *folder.numbers(SNAPSHOT)])
        self._begin_log(number)
        self._needed, self._start = self._needed | stamps, now
        return number, now

    def _begin_log(self, number: int) -> None:
        try:
            end = self._folder.create(LOG, number, [self.last_met] if self.last_met else [])
            log = Log(self._folder, number, end, self._fsync, is_new=True)
        except CheckpointError:
            self._unused_log = number
            with contextlib.suppress(CheckpointError):
                self._discard_unused_log()
            raise
        self._close_log()
        self._log, self._unused_log = log, None

    def _discard_unused_log(self) -> None:
        """Or a restart would take the present log for an earlier one, which is never torn."""
        if self._unused_log is not None:
            self._folder.discard_log(self._unused_log)
            self._unused_log = None

    def _write_snapshot(
        self, number: int, ownership: Ownership, stream: Stream[Chunk], replaced_bytes: int
    ) -> None:
        folder, began = self._folder, time.monotonic()
        try:
            size = folder.create(SNAPSHOT, number, rebuilding(ownership, stream))
            with self._appending:
                self._needed, self._lost = folder.stamps([folder.file(SNAPSHOT, number)]), None
            # A far larger file held a restore, or tables that have since shrunk.
            folder.sweep(number, 2 * max(self._most_backlog, size) if self._keeps_spares else 0)
        except ZchError as error:
            with self._appending:
                self._failed(error)
            return
        finally:
            stream.close()
        with self._appending:
            self._owed, self._failure = False, ""
            self.backlog -= replaced_bytes
        self.compactions += 1
        seconds = round(time.monotonic() - began, 3)
        logs.event(logging.INFO, "journal compacted", bytes=size, seconds=seconds)

    def _failed(self, error: ZchError) -> None:
        """The older files stay. Steps that wait keep trying, so a repeat is not logged again."""
        retry_at = self.backlog + self._most_backlog / _RETRIES_PER_LOG
        if not self._closing and (retry_at, str(error)) != (self._retry_at, self._failure):
            logs.event(logging.ERROR, "journal not compacted", reason=str(error))
        self._retry_at, self._failure = retry_at, str(error)
        self._give_back_room()

    def _give_back_room(self) -> bool:
        """What is only kept to be written over. Returns whether there were spares.

        The disk may be short of that room, so none are kept from now on.
        """
        if self._log is None:  # A start that has failed must change nothing.
            return False
        self._keeps_spares = False
        with contextlib.suppress(CheckpointError):
            self._log.trim()
        return self._folder.drop_spares()

    def _close_log(self) -> None:
        if self._log is not None:
            self._log.close()
            self._log = None

    def close(self) -> None:
        self._closing = True
        with self._appending:
            self._give_back_room()
            self._close_log()
        if self._compaction is not None:
            thread, stream = self._compaction
            stream.close()
            thread.join()
            self._folder.drop_spares()
        self._folder.close()
