"""The one deadline of a call, which every lock, queue, RPC and retry within the call shares.

It travels in a context variable, also to the threads that make the call's RPCs.
"""

import contextlib
import contextvars
import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from zch.errors import Unavailable

T = TypeVar("T")

_current: contextvars.ContextVar["Deadline | None"] = contextvars.ContextVar(
    "zch-deadline", default=None
)
# How often a call that waits for another looks whether that one is getting on.
_LOOK_SECONDS = 0.05


class Deadline:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._began = time.monotonic()
        self._renewed = -math.inf
        self._paused = self._cancelled = False
        self._longest_wait = 0.0, ""
        self._hang_ups: dict[object, Callable[[], object]] = {}

    def run(self, call: Callable[[], T]) -> T:
        """In a copy of the context, so that no Ctrl-C can leave this deadline to later calls."""
        if _current.get() is self:
            return call()
        context = contextvars.copy_context()
        context.run(_current.set, self)
        return context.run(call)

    def elapsed(self) -> float:
        return time.monotonic() - max(self._began, self._renewed)

    def left(self) -> float:
        return 0.0 if self._cancelled else max(0.0, self.timeout - self.elapsed())

    def renew(self) -> None:
        """The whole timeout begins again, because a stream has moved or the trainers have met."""
        self._renewed, self._longest_wait = time.monotonic(), (0.0, "")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Surrounds long work in this process, which is no wait and so does not count."""
        used, self._paused = self.elapsed(), True
        try:
            yield
        finally:
            self._began, self._paused = time.monotonic() - used, False

    def wait(
        self,
        until: Callable[[float], bool],
        ahead: Callable[[], "Deadline | None"],
        cause: Callable[[], str],
    ) -> None:
        """Waits for another call of this process, by calling `until(seconds)` until it is true.

        The call `ahead` may be a save that takes hours. What does not count against its deadline
        does not count against this one.
        """
        if until(0):
            return
        began = time.monotonic()
        while not until(seconds := min(self.left() + 0.001, _LOOK_SECONDS)):
            if (other := ahead()) is not None:
                self._renewed = max(self._renewed, other._renewed)
                if other._paused:
                    self._began = time.monotonic() - self.elapsed() + seconds
                    continue
            if not self.left():
                self.note_wait(cause(), time.monotonic() - began)
                raise self.missed()
        self.note_wait(cause(), time.monotonic() - began)

    def note_wait(self, cause: str, seconds: float) -> None:
        self._longest_wait = max(self._longest_wait, (min(seconds, self.elapsed()), cause))

    def missed(self, last_wait: float = 0.0, message: str = "") -> Unavailable:
        """Blames the longest wait. The party that came last may have had no time to answer."""
        seconds, cause = self._longest_wait
        if message and last_wait >= seconds:
            return Unavailable(message)
        return Unavailable(
            f"the call ran out of its {self.timeout:g} s after it had waited {seconds:.2f} s for "
            f"{cause}; try again, or raise the timeout"
        )

    @contextlib.contextmanager
    def cancellable(self, hang_up: Callable[[], object]) -> Iterator[None]:
        """Surrounds an RPC, which `hang_up` ends from any thread."""
        self._hang_ups[key := object()] = hang_up
        try:
            if self._cancelled:
                raise Unavailable("the call was interrupted")
            yield
        finally:
            del self._hang_ups[key]

    def cancel(self) -> None:
        """Ends the call's RPCs, and lets it begin no others."""
        self._cancelled = True
        for hang_up in self._hang_ups.copy().values():
            hang_up()


def current(timeout: float) -> Deadline:
    """That of the call under way, or else a new one.

    A signal handler may call another store, whose shorter timeout must hold.
    """
    deadline = _current.get()
    return deadline if deadline and deadline.timeout <= timeout else Deadline(timeout)
