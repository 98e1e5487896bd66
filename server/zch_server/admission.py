"""Bounds on the calls in flight, and on the bytes that they hold."""

import threading
from dataclasses import dataclass

from zch import limits
from zch.errors import Unavailable

# The count of calls bounds these, so a Commit is never turned away for others' bytes.
_SMALL_BYTES = 2**17


@dataclass(frozen=True)
class Bounds:
    reply_bytes: int  # Of one lookup.
    step_bytes: int  # Of one step, over all its trainers.
    read_calls: int = 1024
    streams: int = 64
    # Every trainer's part, and a retry of each.
    write_calls: int = 2 * limits.MAX_TRAINERS + 64

    @classmethod
    def of(cls, max_memory: int) -> "Bounds":
        """The floors keep ordinary batches working under a very small limit."""
        return cls(min(max(max_memory, 2**24), limits.MAX_REPLY_BYTES), max(max_memory, 2**28))


class Lane:
    """Calls that compete with each other, and with no others."""

    def __init__(self, what: str, most_calls: int, most_bytes: int) -> None:
        self.what, self.calls, self.bytes = what, 0, 0
        self._most_calls, self._most_bytes = most_calls, most_bytes
        self._held: dict[object, int] = {}
        self._lock = threading.Lock()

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


class Lanes:
    """Readers cannot crowd out a trainer for whom the others wait, nor streams a lookup."""

    def __init__(self, bounds: Bounds) -> None:
        self.reads = Lane("reads", bounds.read_calls, bounds.reply_bytes)
        # Of the read-only token, whose holders must not keep a trainer from its lookups.
        self.guest_reads = Lane("read-only reads", bounds.read_calls, bounds.reply_bytes)
        self.streams = Lane("streams", bounds.streams, bounds.reply_bytes)
        # All parts of a step fit, even beside those that a displaced writer left waiting.
        self.writes = Lane("writes", bounds.write_calls, 2 * bounds.step_bytes)


@dataclass(frozen=True, eq=False)
class Call:
    lane: Lane
    may_write: bool

    def hold(self, size: int) -> None:
        """Counts `size` more bytes until the call ends."""
        self.lane.hold(self, size)
