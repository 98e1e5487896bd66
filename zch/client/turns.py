"""How the calls of one client take turns, each within its own deadline."""

import threading
from collections.abc import Callable
from typing import TypeVar

from zch.transport import deadlines
from zch.transport.deadlines import Deadline
from zch.transport.transport import Transport

T = TypeVar("T")


class Turns:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._lock = threading.RLock()
        self._holder: Deadline | None = None

    def take(self, call: Callable[[], T]) -> T:
        """Runs it once no other thread's call is under way."""
        deadline = deadlines.current(self._transport.timeout)
        deadline.wait(self._acquire, lambda: self._holder, self._cause)
        try:
            self._holder = deadline
            return deadline.run(call)
        finally:
            self._lock.release()

    def _acquire(self, seconds: float) -> bool:
        return self._lock.acquire(timeout=seconds)

    def _cause(self) -> str:
        return self._transport.held_up("other threads' calls on this store")
