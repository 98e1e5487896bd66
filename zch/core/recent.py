"""What lookups leave for the update that follows, which is most often of the same IDs."""

import threading
from typing import Generic, TypeVar

from zch.core.native import Int64s, core

T = TypeVar("T")

MOST_IDS = 2**21  # Over all tables.
_IDS_PER_ENTRY = 128  # What an entry costs however few it has.


class Recent(Generic[T]):
    """Each table's last IDs, and some work on them. Nothing is kept before the first `take`."""

    def __init__(self) -> None:
        self.is_wanted = False
        self._entries: dict[str, tuple[Int64s, T]] = {}  # Oldest first.
        self._size = 0
        self._lock = threading.RLock()

    def keep(self, table: str, ids: Int64s, work: T) -> None:
        if not self.is_wanted or ids.size + _IDS_PER_ENTRY > MOST_IDS:
            return
        entry = ids.copy(), work  # The caller may fill its array anew.
        with self._lock:
            self._pop(table)
            self._entries[table] = entry
            self._size += ids.size + _IDS_PER_ENTRY
            while self._size > MOST_IDS and self._entries:
                self._pop(next(iter(self._entries)))

    def take(self, table: str, ids: Int64s) -> T | None:
        with self._lock:
            self.is_wanted, entry = True, self._pop(table)
        return entry[1] if entry and core.same_ids(entry[0], ids) else None

    def _pop(self, table: str) -> tuple[Int64s, T] | None:
        if entry := self._entries.pop(table, None):
            self._size -= entry[0].size + _IDS_PER_ENTRY
        return entry
