"""A reply whose pieces are read from the shard only as the wire takes them.

Each piece is then still in the cache when it is sent. The shard stays unlocked meanwhile, so a
slow client holds up no step: whoever next changes the shard reads the remaining pieces first.
"""

import collections
import threading
from collections.abc import Iterator
from typing import Any

from zch.core.locks import ReadWriteLock


class PacedReply:
    def __init__(self, pieces: Iterator[Any], lock: ReadWriteLock) -> None:
        """The caller holds the lock for reading."""
        self._pieces = pieces
        self._ready: collections.deque[Any] = collections.deque([next(pieces)])
        self._failure: Exception | None = None
        self._reading = threading.Lock()
        lock.finish_before_writing(self)

    def take(self) -> Any | None:
        """None after the last piece."""
        if not self._ready:
            self._read_one()
        if self._failure is not None:
            raise self._failure
        return self._ready.popleft() if self._ready else None

    def finish(self) -> None:
        while self._read_one():
            pass

    def _read_one(self) -> bool:
        with self._reading:
            try:
                self._ready.append(next(self._pieces))
            except StopIteration:
                return False
            except Exception as error:  # It is the reader's loss, and not the writer's.
                self._failure = error
                return False
            return True
