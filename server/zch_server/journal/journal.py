"""Appends a shard's events, replays them after a restart, and keeps the log short."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterable, Iterator

from zch.checkpoint.files import File
from zch.core.records import Chunk
from zch.errors import CheckpointError, Unavailable, ZchError
from zch.serving import logs
from zch.shard.events import Event, Prepared, rebuilding
from zch.shard.interface import Stream
from zch.shard.ownership import Ownership
from zch_server.journal import entries
from zch_server.journal.folder import LOG, SNAPSHOT, Folder
from zch_server.journal.frames import Entry, damaged, write_entry
from zch_server.rendezvous import Met

# By default the log may grow to so many times the tables, or to the least.
_LOG_FACTOR = 3
_LEAST_LOG_BYTES = 16 * 2**20
# A tiny entry takes as long to replay as so many bytes do.
_LEAST_ENTRY_BYTES = 2048


class Journal:
    """First `replay` or `begin`. Then any thread may record."""

    def __init__(self, folder: Folder, fsync: bool, compact_at: int | None) -> None:
        self.last_met: Met | None = None
        self.compactions = 0
        # What a restart would replay after the newest snapshot, or the one being written.
        self.backlog = 0
        self._folder, self._fsync, self._compact_at = folder, fsync, compact_at
        self._most_backlog = compact_at or _LEAST_LOG_BYTES
        self._log: File | None = None
        self._number = self._end = 0
        self._torn = False
        self._appending = threading.Lock()
        self._compaction: tuple[threading.Thread, Stream[Chunk]] | None = None
        self._closing = False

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
        self._open(1, self._folder.create(LOG, 1, ()))
        self._folder.create(SNAPSHOT, 1, events)

    def replay(self) -> Iterator[Event]:
        """No file changes until the last event has been taken."""
        folder = self._folder
        first = folder.numbers(SNAPSHOT)[-1]
        last = max([first, *folder.numbers(LOG)])
        for kind, number in [(SNAPSHOT, first), *((LOG, n) for n in range(first, last + 1))]:
            start = 0
            for event, end in folder.read(kind, number, (kind, number) == (LOG, last)):
                self.backlog += max(end - start, _LEAST_ENTRY_BYTES) * (kind == LOG)
                start = end
                if isinstance(event, Met):
                    self.last_met = event
                elif event is not None:
                    yield event
        if dropped := self._open(last, start):
            logs.event(logging.WARNING, "dropped the journal's torn last entry", bytes=dropped)
        folder.sweep(first)

    def record(self, event: Event | Met) -> None:
        entry = entries.encode(event)
        with self._appending:
            if self._log is None:
                raise Unavailable("it is stopping")
            if isinstance(event, Prepared) and self._compacting and self._is_long:
                raise Unavailable("steps wait for its journal's snapshot, as the disk is behind")
            try:
                end = self._append(self._log, entry)
            except CheckpointError as error:
                logs.refusal(logging.ERROR, "journal", "DATA_LOSS", str(error), "")
                raise CheckpointError(f"its journal cannot keep the call: {error}") from None
            self.backlog += max(end - self._end, _LEAST_ENTRY_BYTES)
            self._end = end
            if isinstance(event, Met):
                self.last_met = event

    def _append(self, log: File, entry: Entry) -> int:
        if self._torn:  # Or the next entry would make a failed one look like damage.
            log.resize(self._end)
        self._torn = True
        try:
            end = write_entry(log, self._end, entry)
            if self._fsync:
                log.sync()
        except CheckpointError:
            log.resize(self._end)
            self._torn = False
            raise
        self._torn = False
        return end

    @property
    def _compacting(self) -> bool:
        return self._compaction is not None and self._compaction[0].is_alive()

    @property
    def _is_long(self) -> bool:
        return self.backlog >= self._most_backlog

    def wants_compaction(self, held_bytes: int) -> bool:
        self._most_backlog = self._compact_at or max(_LEAST_LOG_BYTES, _LOG_FACTOR * held_bytes)
        return self._is_long and not (self._compacting or self._torn or self._closing)

    def compact(self, ownership: Ownership, stream: Stream[Chunk]) -> None:
        with self._appending:
            number, self.backlog = self._number + 1, 0
            try:
                met = [self.last_met] if self.last_met else []
                self._open(number, self._folder.create(LOG, number, met))
            except CheckpointError as error:
                stream.close()
                # Or a restart would take the present log for an earlier one, which is never torn.
                self._folder.discard_log(number)
                logs.event(logging.ERROR, "journal not compacted", reason=str(error))
                return
            thread = threading.Thread(target=self._write_snapshot, args=(number, ownership, stream))
            self._compaction = thread, stream
            thread.start()

    def _write_snapshot(self, number: int, ownership: Ownership, stream: Stream[Chunk]) -> None:
        began = time.monotonic()
        try:
            size = self._folder.create(SNAPSHOT, number, rebuilding(ownership, stream))
            self._folder.sweep(number)
        except ZchError as error:
            if not self._closing:  # The older snapshot and its logs still hold everything.
                logs.event(logging.ERROR, "journal not compacted", reason=str(error))
            return
        finally:
            stream.close()
        self.compactions += 1
        seconds = round(time.monotonic() - began, 3)
        logs.event(logging.INFO, "journal compacted", bytes=size, seconds=seconds)

    def _open(self, number: int, end: int) -> int:
        """Appends from `end` on. Returns the bytes that it cut off."""
        log = self._folder.open_log(number)
        dropped = log.size() - end
        log.resize(end)
        self._close_log()
        self._log, self._number, self._end = log, number, end
        return dropped

    def _close_log(self) -> None:
        if self._log is not None:
            with contextlib.suppress(CheckpointError):
                self._log.close()
            self._log = None

    def close(self) -> None:
        self._closing = True
        with self._appending:
            self._close_log()
        if self._compaction is not None:
            thread, stream = self._compaction
            stream.close()
            thread.join()
        self._folder.close()
