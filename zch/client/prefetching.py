"""Lookups that run beside the caller's own work, and still see a step that is known beforehand."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_RUNNING = 8


class _Prefetch(threading.Thread, Generic[T]):
    def __init__(self, lookup: Callable[[], T], future: Future[T]) -> None:
        super().__init__(name="zch-prefetch")
        self.future = future
        self.future.set_running_or_notify_cancel()
        # Writes wait for this, not for the future, whose lock a signal handler's thread may hold.
        self.has_read = threading.Event()
        self._lookup = lookup

    def run(self) -> None:
        future, lookup = self.future, self._lookup
        del self.future, self._lookup  # Only the caller keeps the rows alive.
        try:
            try:
                rows = lookup()
            finally:
                self.has_read.set()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(rows)


class Prefetches:
    """One store's. The caller locks, and waits before each write, so no write overtakes one."""

    def __init__(self) -> None:
        self._running: list[threading.Event] = []

    def start(self, lookup: Callable[[], T], future: Future[T]) -> None:
        self._running = [has_read for has_read in self._running if not has_read.is_set()]
        if len(self._running) >= _MOST_RUNNING:
            self._running[0].wait()
        prefetch = _Prefetch(lookup, future)
        prefetch.start()
        self._running.append(prefetch.has_read)

    def wait(self) -> None:
        for has_read in self._running:
            has_read.wait()


def _finish_all() -> None:
    """A forked child would inherit their locks and futures, but not the threads that end them."""
    for thread in threading.enumerate():
        if (
            isinstance(thread, _Prefetch)
            and thread.is_alive()
            and thread is not threading.current_thread()
        ):
            thread.join()


os.register_at_fork(before=_finish_all)
