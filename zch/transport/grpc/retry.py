"""The one retry loop, and a deadline for streams that follows their progress."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc

from zch.errors import StreamBroken, Unavailable, ZchError
from zch.transport.grpc.status import RETRYABLE, error_of

T = TypeVar("T")

# Its own generator, so that a retry leaves the user's random stream alone.
_jitter = random.SystemRandom()


def attempts(seconds: float) -> Iterator[float]:
    """Yields the time left, with a growing, jittered pause between yields, until none is."""
    deadline = time.monotonic() + seconds
    yield seconds
    for number in itertools.count():
        pause = _jitter.uniform(0.5, 1.0) * min(0.5, 0.002 * 2 ** min(number, 10))
        # An attempt with no time to finish would hide the last real error behind a timeout.
        if time.monotonic() + pause + 0.05 >= deadline:
            return
        time.sleep(pause)
        yield max(0.05, deadline - time.monotonic())


def with_retries(send: Callable[[float], T], worker: str, seconds: float) -> T:
    """Calls `send(time left)`, which sends the same bytes each time."""
    for left in attempts(seconds):
        try:
            return send(left)
        except grpc.RpcError as error:
            if error.code() not in RETRYABLE:
                raise translated(error, worker) from None
            details = error.details()
    raise Unavailable(
        f"{worker} did not answer within {seconds:g} s ({details}); check that it is running and "
        "reachable, or raise the timeout"
    )


def restarting(read: Callable[[], T], seconds: float) -> T:
    """Begins a read of streams again when one breaks off, for `seconds` from the first break."""
    try:
        return read()
    except StreamBroken as error:
        broken = error
    for _ in attempts(seconds):
        try:
            return read()
        except StreamBroken as error:
            broken = error
    raise broken


def translated(error: grpc.RpcError, worker: str) -> ZchError:
    if error.code() in RETRYABLE:
        return StreamBroken(
            f"{worker} stopped answering ({error.details()}); check it and try again"
        )
    return error_of(error.code(), f"{worker}: {error.details()}")


class Watchdog:
    """Cancels a stream that is silent for too long. One that moves may take any time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._stopped = threading.Event()
        self.feed()

    def feed(self) -> None:
        self._fed = time.monotonic()

    def watch(self, cancel: Callable[[], object]) -> None:
        def run() -> None:
            while not self._stopped.wait(self._fed + self._seconds - time.monotonic()):
                if time.monotonic() >= self._fed + self._seconds:
                    cancel()
                    return

        threading.Thread(target=run, name="zch-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
