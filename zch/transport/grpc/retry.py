"""What a failed RPC raises, and a deadline for streams that follows their progress."""

import threading
import time
from collections.abc import Callable

import grpc

from zch.errors import StreamBroken, ZchError
from zch.transport.grpc.status import RETRYABLE, error_of

# A watchdog that wakes so late has been frozen, with all of its process.
_FROZEN_SECONDS = 1.0


def translated(error: grpc.RpcError, worker: str) -> ZchError:
    if error.code() in RETRYABLE:
        return StreamBroken(
            f"{worker} stopped answering ({error.details()}); check it and try again"
        )
    return error_of(error.code(), f"{worker}: {error.details()}")


class Watchdog:
    """Cancels a stream that is silent for too long. One that moves may take any time."""

    def __init__(self, first: float, later: float) -> None:
        """The seconds of silence that it allows before it is first fed, and after."""
        self._due, self._seconds = time.monotonic() + first, later
        self._stopped = threading.Event()
        self._our_turn = self.blames_us = False

    def feed(self, our_turn: bool = False) -> None:
        """`our_turn` if the stream now waits for this process, and not for the worker."""
        self._due, self._our_turn = time.monotonic() + self._seconds, our_turn

    def seconds_left(self) -> float:
        return self._due - time.monotonic()

    def has_expired(self) -> bool:
        late = -self.seconds_left()
        if late > _FROZEN_SECONDS:  # The silence was ours, and the answer may be there.
            self._due = time.monotonic() + _FROZEN_SECONDS
            return False
        self.blames_us = late >= 0 and self._our_turn
        return late >= 0

    def watch(self, cancel: Callable[[], object]) -> None:
        """From a thread, for a caller who cannot wait with a timeout."""

        def run() -> None:
            while not self._stopped.wait(self.seconds_left()):
                if self.has_expired():
                    cancel()
                    return

        threading.Thread(target=run, name="zch-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
