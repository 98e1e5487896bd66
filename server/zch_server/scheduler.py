"""Where a worker's lookups and steps run, and which go first. It lives on the event loop.

A trainer has one call under way at a time, and readers may have a thousand. In one queue it would
get a thousandth of the worker. So the trainers have threads of their own, and while they train,
readers take one thread between them.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

from zch.core.locks import ReadWriteLock
from zch.serving import logs

T = TypeVar("T")

THREADS = 4
# Work on up to so many floats takes less of the loop's time than a hop to a thread and back.
_SMALL_FLOATS = 2**16
# A worker counts as training for so long after a trainer's call.
_TRAINING_SECONDS = 0.25


class Scheduler:
    def __init__(
        self, lock: ReadWriteLock, trainers: Executor, readers: Executor, may_block: bool
    ) -> None:
        """If even small work `may_block`, on a GPU or a disk, none runs on the event loop."""
        self._lock, self._trainers, self._readers = lock, trainers, readers
        self._small_floats = -1 if may_block else _SMALL_FLOATS
        self._reading = asyncio.Semaphore(THREADS)
        self._turn, self._next_in_turn = asyncio.Lock(), asyncio.Lock()  # Beside training.
        self._trained_at = -math.inf

    @property
    def is_training(self) -> bool:
        return time.monotonic() < self._trained_at + _TRAINING_SECONDS

    async def for_trainer(self, work: Callable[[], T], floats: float, writes: bool) -> T:
        self._trained_at = time.monotonic()
        return await self._run(self._trainers, work, floats, writes)

    async def for_commit(self, work: Callable[[Callable[[T], None] | None], T], floats: float) -> T:
        """Large work gets a way to give its result early, and goes on while the trainer does."""
        if floats <= _SMALL_FLOATS:
            return await self.for_trainer(lambda: work(None), floats, writes=True)
        loop = asyncio.get_running_loop()
        early: asyncio.Future[T] = loop.create_future()

        def give(result: T) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(early.set_result, result)

        self._trained_at = time.monotonic()
        whole = loop.run_in_executor(self._trainers, work, give)
        try:
            await asyncio.wait([early, whole], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            whole.cancel()
            raise
        if not early.done():
            return whole.result()
        whole.add_done_callback(_log_failure)
        return early.result()

    async def for_reader(self, work: Callable[[], T], floats: float, again: bool = False) -> T:
        """A reader asks `again` to get all workers at one step, which a long queue would spoil."""
        async with contextlib.nullcontext() if again else self._reading:
            if not self.is_training:
                return await self._run(self._readers, work, floats, writes=False)
            # So at most one of the others is ahead of those that ask again.
            async with contextlib.nullcontext() if again else self._next_in_turn, self._turn:
                return await self._run(self._readers, work, math.inf, writes=False)

    async def _run(self, pool: Executor, work: Callable[[], T], floats: float, writes: bool) -> T:
        if floats <= self._small_floats and self._lock.is_free(writes):
            return work()
        return await asyncio.get_running_loop().run_in_executor(pool, work)


def _log_failure(work: asyncio.Future[Any]) -> None:
    if not work.cancelled() and (error := work.exception()) is not None:
        logs.event(logging.ERROR, "a commit failed after its answer", error=error)
