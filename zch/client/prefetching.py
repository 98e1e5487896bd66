"""Lookups that run beside the caller's own work, and still see a step that is known beforehand."""

import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from zch.transport import deadlines
from zch.transport.deadlines import Deadline
from zch.transport.signals import uninterrupted
from zch.transport.transport import Transport

T = TypeVar("T")

_MOST_RUNNING = 8
_EXIT_SECONDS = 0.5


class _Prefetch(threading.Thread, Generic[T]):
    def __init__(self, lookup: Callable[[], T], future: Future[T], deadline: Deadline) -> None:
        # A daemon, or Python would wait for it before `_end_all` could cancel it.
        super().__init__(name="zch-prefetch", daemon=True)
        self.future, self.deadline = future, deadline
        self.future.set_running_or_notify_cancel()
        # Writes wait for this, not for the future, whose lock a signal handler's thread may hold.
        self.has_read = threading.Event()
        self._lookup = lookup

    def run(self) -> None:
        future, lookup = self.future, self._lookup
        del self.future, self._lookup  # Only the caller keeps the rows alive.
        try:
            try:
                rows = self.deadline.run(lookup)
            finally:
                self.has_read.set()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(rows)


class Prefetches:
    """One store's. The caller locks, and waits before each write, so no write overtakes one."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._running: list[_Prefetch[Any]] = []

    def start(self, lookup: Callable[[], T], future: Future[T]) -> None:
        """The lookup has the time that the caller's deadline has left."""
        self._running = [other for other in self._running if not other.has_read.is_set()]
        if len(self._running) >= _MOST_RUNNING:
            self._wait_for(self._running[0])
        deadline = deadlines.current(self._transport.timeout)
        with uninterrupted():  # Whatever has a place in the order must run.
            prefetch = _Prefetch(self._transport.in_order(lookup), future, deadline)
            try:
                prefetch.start()
            except RuntimeError:  # There is no thread to be had.
                prefetch.run()
            self._running.append(prefetch)
        if not self._transport.runs_ahead:
            prefetch.has_read.wait()

    def wait(self) -> None:
        for prefetch in self._running:
            if not prefetch.has_read.is_set():
                self._wait_for(prefetch)

    def finish(self, cancel: bool) -> None:
        """Each ends by its own deadline, if not at once."""
        for prefetch in self._running if cancel else ():
            prefetch.deadline.cancel()
        for prefetch in self._running:
            prefetch.has_read.wait()

    def _wait_for(self, prefetch: _Prefetch[Any]) -> None:
        deadlines.current(self._transport.timeout).wait(
            prefetch.has_read.wait,
            lambda: prefetch.deadline,
            lambda: self._transport.held_up("an earlier prefetch"),
        )


def _others() -> list[_Prefetch[Any]]:
    return [
        thread
        for thread in threading.enumerate()
        if isinstance(thread, _Prefetch)
        and thread.is_alive()
        and thread is not threading.current_thread()
    ]


def _finish_all() -> None:
    """A forked child would inherit their locks and futures, but not the threads that end them."""
    for prefetch in _others():
        prefetch.join()


def _end_all() -> None:
    """At exit, no one is left to use rows that a worker is slow with."""
    patience = Deadline(_EXIT_SECONDS)
    for prefetch in _others():
        prefetch.join(patience.left())
        prefetch.deadline.cancel()
    _finish_all()


os.register_at_fork(before=_finish_all)
atexit.register(_end_all)
