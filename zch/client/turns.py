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
        self._thread: int | None = None
        self._holder: Deadline | None = None

    def take(self, call: Callable[[], T]) -> T:
        """Runs it once no other thread's call is under way."""
        deadline, thread = deadlines.current(self._transport.timeout), threading.get_ident()
        if self._thread == thread:  # A signal handler, which may save.
            return deadline.run(call)
        # Written so that the lock is free again wherever Ctrl-C strikes.
        try:
            deadline.wait(self._acquire, lambda: self._holder, self._cause)
            self._thread, self._holder = thread, deadline
            return deadline.run(call)
        finally:
            if self._thread == thread:
                self._thread = None
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # This thread never got it.
                pass

    def _acquire(self, seconds: float) -> bool:
        return self._lock.acquire(timeout=seconds)

    def _cause(self) -> str:
        return self._transport.held_up("other threads' calls on this store")
