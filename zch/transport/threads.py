"""Threads for calls that wait for workers.

A `ThreadPoolExecutor` will not do. In its queue, calls to healthy workers wait behind those to a
frozen one, and Python joins its threads at exit, so Ctrl-C would wait out their timeout.
"""

import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from zch.transport.deadlines import Deadline

T = TypeVar("T")
_Inbox: TypeAlias = "queue.SimpleQueue[tuple[Future[Any], Deadline, Callable[[], Any]] | None]"

_IDLE_SECONDS = 10.0


class Threads:
    """A call starts at once, on an idle thread or a new one. A thread that stays idle ends."""

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []

    @contextlib.contextmanager
    def running(
        self, calls: Iterable[Callable[[], T]], deadline: Deadline
    ) -> Iterator[list[Future[T]]]:
        """All have ended when the block has. Ctrl-C cancels them, so that this is soon."""
        futures: list[Future[T]] = []
        try:
            for call in calls:
                futures.append(self._start(call, deadline))
            yield futures
            for future in futures:
                future.exception()
        except BaseException:
            deadline.cancel()
            concurrent.futures.wait(futures)
            raise

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().put(None)

    def _start(self, call: Callable[[], T], deadline: Deadline) -> Future[T]:
        future: Future[T] = Future()
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=[inbox], name="zch-call", daemon=True).start()
        inbox.put((future, deadline, call))
        return future

    def _serve(self, inbox: _Inbox) -> None:
        while self._serve_one(inbox):
            pass

    def _serve_one(self, inbox: _Inbox) -> bool:
        """A method of its own, so that an idle thread keeps no rows alive."""
        try:
            task = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # Else a caller has just taken this thread.
                self._idle.remove(inbox)
                return False
            return True
        if task is None:
            return False
        future, deadline, call = task
        try:
            result = deadline.run(call)
        except BaseException as error:
            self._idle.append(inbox)
            future.set_exception(error)
            del future, task  # The error's traceback holds this frame.
        else:
            self._idle.append(inbox)
            future.set_result(result)
        return True
