"""Who may touch a shard when."""

import contextlib
import operator
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Protocol

from zch.errors import ZchError


class LockTimeout(Exception):
    """A lock was not free in time."""


class UnfinishedRead(Protocol):
    def finish(self) -> None:
        """It never raises."""


class ReadWriteLock:
    """Many readers or one writer. A waiting writer goes before new readers.

    A signal handler may read within a read. Any other reentry raises rather than hangs.
    With a `timeout`, a longer wait raises `LockTimeout`.
    """

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._changed = threading.Condition()
        # A set, not a count, so that leaving is right wherever a KeyboardInterrupt struck.
        self._readers: set[int] = set()
        self._writing = False
        self._unfinished: list[weakref.ref[UnfinishedRead]] = []

    @property
    def is_read_here(self) -> bool:
        return threading.get_ident() in self._readers

    def finish_before_writing(self, read: UnfinishedRead) -> None:
        """Lets a read go on without the lock. The next writer finishes it, if it still exists."""
        with self._changed:
            self._unfinished = [*filter(operator.call, self._unfinished), weakref.ref(read)]

    def is_free(self, to_write: bool) -> bool:
        """Only a hint, as another thread may take it the next moment."""
        return not (self._writing or (to_write and self._readers))

    @contextlib.contextmanager
    def reading(self, timeout: float | None = None) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._readers:
            yield
            return
        try:
            # Where it will do, a plain `with` is quicker, and no Ctrl-C can leave it held.
            with self._turn_within(timeout) if timeout and self._writing else self._turn:
                _refuse_reentry(self._writing)
                self._readers.add(thread)
            yield
        finally:
            self._readers.discard(thread)
            if self._writing:
                with self._changed:
                    self._changed.notify_all()

    @contextlib.contextmanager
    def writing(self, timeout: float | None = None) -> Iterator[None]:
        _refuse_reentry(self.is_read_here)
        began = time.monotonic()
        with self._turn if timeout is None else self._turn_within(timeout):
            _refuse_reentry(self._writing)
            try:
                self._writing = True
                if self._readers:
                    left = None if timeout is None else began + timeout - time.monotonic()
                    with self._changed:
                        if not self._changed.wait_for(lambda: not self._readers, left):
                            raise LockTimeout
                while self._unfinished:
                    if (read := self._unfinished.pop()()) is not None:
                        read.finish()
                        del read  # Or its rows would last as long as this write.
                yield
            finally:
                self._writing = False

    @contextlib.contextmanager
    def _turn_within(self, timeout: float) -> Iterator[None]:
        if not self._turn.acquire(timeout=timeout):
            raise LockTimeout
        try:
            yield
        finally:
            self._turn.release()


def _refuse_reentry(reentered: bool) -> None:
    if reentered:
        raise ZchError(
            "a signal handler called zch in the middle of another call; let the handler set a "
            "flag, and act on it between steps"
        )
