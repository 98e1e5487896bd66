"""Who may touch a shard when."""

import contextlib
import threading
import time
from collections.abc import Iterator


class ReadWriteLock:
    """Many readers or one writer. A waiting writer goes before new readers."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._changed = threading.Condition(threading.Lock())
        # A set, not a count, so that leaving is right wherever a KeyboardInterrupt struck.
        self._readers: set[object] = set()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        ticket = object()
        try:
            with self._turn:
                self._readers.add(ticket)
            yield
        finally:
            self._readers.discard(ticket)
            if self._turn.locked():
                with self._changed:
                    self._changed.notify_all()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._turn:
            if self._readers:
                with self._changed:
                    self._changed.wait_for(lambda: not self._readers)
            yield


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
