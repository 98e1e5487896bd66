"""Who may touch a shard when."""

import contextlib
import threading
from collections.abc import Iterator

from zch.errors import ZchError


class ReadWriteLock:
    """Many readers or one writer. A waiting writer goes before new readers.

    A signal handler may read within a read. Any other reentry raises rather than hangs.
    """

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._changed = threading.Condition()
        # A set, not a count, so that leaving is right wherever a KeyboardInterrupt struck.
        self._readers: set[int] = set()
        self._writing = False

    @property
    def is_read_here(self) -> bool:
        return threading.get_ident() in self._readers

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._readers:
            yield
            return
        try:
            with self._turn:
                _refuse_reentry(self._writing)
                self._readers.add(thread)
            yield
        finally:
            self._readers.discard(thread)
            if self._writing:
                with self._changed:
                    self._changed.notify_all()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        _refuse_reentry(self.is_read_here)
        with self._turn:
            _refuse_reentry(self._writing)
            try:
                self._writing = True
                if self._readers:
                    with self._changed:
                        self._changed.wait_for(lambda: not self._readers)
                yield
            finally:
                self._writing = False


def _refuse_reentry(reentered: bool) -> None:
    if reentered:
        raise ZchError(
            "a signal handler called zch in the middle of another call; let the handler set a "
            "flag, and act on it between steps"
        )
