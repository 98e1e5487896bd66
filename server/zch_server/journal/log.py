"""The one log that a journal appends to."""

import contextlib

from zch.errors import CheckpointError
from zch_server.journal.folder import LOG, Folder
from zch_server.journal.frames import Entry, write_entry


class Log:
    """The caller locks."""

    def __init__(self, folder: Folder, number: int, end: int, fsync: bool) -> None:
        """Appends from `end` on, and cuts off whatever follows that."""
        self.number, self.end, self.path = number, end, folder.file(LOG, number)
        self._folder, self._fsync, self._file = folder, fsync, folder.open_log(number)
        self._torn = True  # Bytes may follow `end`.
        self._lost = False
        try:
            self.dropped = self._file.size() - end
            self.finish()
        except CheckpointError:
            self.close()
            raise

    @property
    def is_lost(self) -> bool:
        """Whether a restart would not find this file, as someone deleted, cut or replaced it.

        Writes to such a file still succeed. An exact copy in its place shows after the next one.
        """
        if not (self._lost or self._torn):
            self._lost = not self._folder.has_size(self.path, self.end)
        return self._lost

    def append(self, entry: Entry) -> int:
        """Returns the entry's size."""
        self._cut()
        self._lost = self.is_lost  # A write to a file that was cut would give it its length back.
        start, self._torn = self.end, True
        try:
            end = write_entry(self._file, start, entry)
            if self._fsync:
                self._file.sync()
        except CheckpointError:
            self._cut()
            raise
        self.end, self._torn = end, False
        return end - start

    def finish(self) -> None:
        """Leaves the file at its last entry. Only the newest log may have a torn one."""
        self._cut()
        if self._fsync:
            self._file.sync()

    def _cut(self) -> None:
        """Or the next entry would make a failed one look like damage."""
        if self._torn:
            self._file.resize(self.end)
            self._torn = False

    def close(self) -> None:
        with contextlib.suppress(CheckpointError):
            self._file.close()
