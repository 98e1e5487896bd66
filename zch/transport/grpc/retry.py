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

    def watch(self, cancel: Callable[[], object]) -> None:
        def run() -> None:
            while not self._stopped.wait(self._due - time.monotonic()):
                late = time.monotonic() - self._due
                if late > _FROZEN_SECONDS:  # The silence was ours, and the answer may be there.
                    self._due = time.monotonic() + _FROZEN_SECONDS
                elif late >= 0:
                    self.blames_us = self._our_turn
                    cancel()
                    return

        threading.Thread(target=run, name="zch-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
