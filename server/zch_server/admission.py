"""Bounds on the calls in flight, and on the bytes that they hold."""

from dataclasses import dataclass

from zch import limits
from zch.serving.lane import Lane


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
