"""Who may touch a shard when."""

import contextlib
import threading
import time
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
        _refuse_reentry(threading.get_ident() in self._readers)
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


class Pins:
    """Streams that keep a shard at its version. A stalled reader must not stop training."""

    IDLE_SECONDS = 20.0

    def __init__(self) -> None:
        self._last_active: dict[object, list[float]] = {}

    def hold(self, pin: object) -> None:
        self._last_active[pin] = [time.monotonic()]

    def renew(self, pin: object) -> None:
        """In place, so that it cannot bring back a pin that another thread has just released."""
        self._last_active.get(pin, [0.0])[0] = time.monotonic()

    def release(self, pin: object) -> None:
        self._last_active.pop(pin, None)

    def held(self) -> bool:
        cutoff = time.monotonic() - self.IDLE_SECONDS
        return any(active > cutoff for (active,) in list(self._last_active.values()))
