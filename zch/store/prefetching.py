"""Lookups that run beside the caller's own work, and still see a step that is known beforehand."""

import concurrent.futures
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_THREADS = 4


@functools.cache
def _pool(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """One per process, as a forked child has none of its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(_THREADS, "zch-prefetch")


class Prefetches:
    """The caller locks. It waits for these before each write, so no write can overtake one."""

    def __init__(self) -> None:
        self._running: list[Future[Any]] = []
        self._process = os.getpid()

    def start(self, lookup: Callable[[], T]) -> Future[T]:
        future = _pool(os.getpid()).submit(lookup)
        self._running = [*self._unfinished(), future]
        return future

    def wait(self) -> None:
        if self._running:
            concurrent.futures.wait(self._unfinished())
            self._running = []

    def _unfinished(self) -> list[Future[Any]]:
        if self._process != os.getpid():
            self._running, self._process = [], os.getpid()
        return [future for future in self._running if not future.done()]
