"""Retries of gRPC calls, and a deadline for streams that follows their progress."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

import grpc

from zch.errors import StreamBroken, Unavailable, ZchError
from zch.transport.grpc.status import RETRYABLE, error_of
from zch.transport.retry import attempts

T = TypeVar("T")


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
