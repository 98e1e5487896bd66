"""The one retry loop."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from zch.errors import StreamBroken
from zch.transport import deadlines

T = TypeVar("T")

LEAST_SECONDS = 0.05
# Its own generator, so that a retry leaves the user's random stream alone.
_jitter = random.SystemRandom()


def attempts(seconds: float) -> Iterator[float]:
    """Yields the time left, with a growing, jittered pause between yields, until none is."""
    deadline = time.monotonic() + seconds
    yield max(LEAST_SECONDS, seconds)
    for number in itertools.count():
        pause = _jitter.uniform(0.5, 1.0) * min(0.5, 0.002 * 2 ** min(number, 10))
        # An attempt with no time to finish would hide the last real error behind a timeout.
        if time.monotonic() + pause + LEAST_SECONDS >= deadline:
            return
        time.sleep(pause)
        yield max(LEAST_SECONDS, deadline - time.monotonic())


def restarting(read: Callable[[], T], timeout: float) -> T:
    """Begins a read of streams again when one breaks off, for the time that the call has left."""
    deadline = deadlines.current(timeout)
    try:
        return deadline.run(read)
    except StreamBroken as error:
        if deadline.left() < LEAST_SECONDS:
            raise
        broken = error
    for _ in attempts(deadline.left()):
        try:
            return deadline.run(read)
        except StreamBroken as error:
            broken = error
    raise broken
