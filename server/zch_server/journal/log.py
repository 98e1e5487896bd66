"""The one log that a journal appends to."""

import contextlib

from zch.errors import CheckpointError
from zch_server.journal.folder import LOG, Folder
from zch_server.journal.frames import Entry, end_mark, read_entries, salt_of, write_entry


class Log:
    """The caller locks."""

    def __init__(self, folder: Folder, number: int, end: int, fsync: bool, is_new: bool) -> None:
        """Appends from `end` on. Unless it `is_new`, it cuts off whatever follows that."""
        self.number, self.end, self.path = number, end, folder.file(LOG, number)
        self._folder, self._fsync, self._file = folder, fsync, folder.open_log(number)
        self._lost = False
        try:
            self._salt = salt_of(self.path, next(read_entries(self._file, False))[0])
            # An old log's bytes follow, for the next entries to be written over.
            self._is_marked = bool(self._salt) and folder.has_at(self.path, end, self._mark)
            self.dropped = 0 if self._is_marked else self._file.size() - end
            self._torn = not self._is_marked  # Bytes of a failed entry may follow `end`.
            if not (is_new and self._is_marked):
                self.finish()
        except CheckpointError:
            self.close()
            raise

    @property
    def _mark(self) -> bytes:
        return end_mark(self._salt)

    @property
    def is_lost(self) -> bool:
        """Whether a restart would not find this file, as someone deleted, cut or replaced it.

        Writes to such a file still succeed. An exact copy in its place shows after the next one.
        """
        if self._lost or self._torn:
            return self._lost
        if self._is_marked:
            self._lost = not self._folder.has_at(self.path, self.end, self._mark)
        else:
            self._lost = not self._folder.has_size(self.path, self.end)
        return self._lost

    def append(self, entry: Entry) -> int:
        """Returns the entry's size."""
        self._cut()
        self._lost = self.is_lost  # A write to a file that was cut would give it its length back.
        start, self._torn = self.end, True
        try:
            end = write_entry(self._file, start, entry, self._salt)
            if self._is_marked:
                self._file.write(self._mark, end)
            if self._fsync:
                self._file.sync()
        except CheckpointError:
            self._cut()
            raise
        self.end, self._torn = end, False
        return end - start

    def finish(self) -> None:
        """Leaves the file at its last entry. Only the newest log may have a torn one."""
        self.trim()
        if self._fsync:
            self._file.sync()

    def trim(self) -> None:
        """Gives back the room of the old log that this is written over."""
        # To resize a file that was cut would give it its length back.
        self._torn |= self._is_marked and not self.is_lost
        self._cut()

    def _cut(self) -> None:
        """Or the next entry would make a failed one look like damage."""
        if self._torn:
            self._file.resize(self.end)
            self._torn = self._is_marked = False

    def close(self) -> None:
        with contextlib.suppress(CheckpointError):
            self._file.close()
