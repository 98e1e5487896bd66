"""A bound on some calls in flight, and on the bytes that they hold."""

import threading

from zch.errors import Unavailable

# The count of calls bounds these, so a Commit is never turned away for others' bytes.
_SMALL_BYTES = 2**17


class Lane:
    """Calls that compete with each other, and with no others."""

    def __init__(self, what: str, most_calls: int, most_bytes: int) -> None:
        self.what, self.calls, self.bytes = what, 0, 0
        self._most_calls, self._most_bytes = most_calls, most_bytes
        self._held: dict[object, int] = {}
        self._lock = threading.Lock()

    def has_room(self) -> bool:
        return self.calls < self._most_calls and self.bytes < self._most_bytes

    def enter(self, call: object) -> None:
        with self._lock:
            if self.calls >= self._most_calls:
                raise self._busy()
            self._held[call] = 0
            self.calls += 1

    def hold(self, call: object, size: int) -> None:
        """Only the others' bytes count against a call, or small ones could starve a large one."""
        with self._lock:
            if (own := self._held.get(call)) is None:
                raise Unavailable("the call was cancelled")  # Its thread outlived it.
            if own + size > _SMALL_BYTES and self.bytes - own >= self._most_bytes:
                raise self._busy()
            self._held[call] += size
            self.bytes += size

    def leave(self, call: object) -> None:
        with self._lock:
            self.bytes -= self._held.pop(call)
            self.calls -= 1

    def _busy(self) -> Unavailable:
        return Unavailable(f"it is busy with {self.calls:,} {self.what} of {self.bytes:,} bytes")
