"""Threads for calls that wait for workers.

A `ThreadPoolExecutor` will not do. In its queue, calls to healthy workers wait behind those to a
frozen one, and Python joins its threads at exit, so Ctrl-C would wait out their timeout.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

from zch.transport.deadlines import Deadline

T = TypeVar("T")
_Inbox: TypeAlias = "queue.SimpleQueue[Task[Any] | None]"

_IDLE_SECONDS = 10.0


class Task(Generic[T]):
    """Not a `Future`, whose lock stays held for good if Ctrl-C strikes as it is taken."""

    result: T
    error: BaseException | None = None

    def __init__(self, call: Callable[[], T], deadline: Deadline) -> None:
        self.call, self.deadline = call, deadline
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def wait(self) -> None:
        with self.unfinished:
            pass


class Threads:
    """A call starts at once, on an idle thread or a new one. A thread that stays idle ends."""

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []

    @contextlib.contextmanager
    def running(
        self, calls: Iterable[Callable[[], T]], deadline: Deadline
    ) -> Iterator[list[Task[T]]]:
        """All have ended when the block has. Ctrl-C cancels them, so that this is soon."""
        tasks: list[Task[T]] = []
        try:
            for call in calls:
                self._idle_inbox().put(task := Task(call, deadline))
                tasks.append(task)
            yield tasks
            for task in tasks:
                task.wait()
        except BaseException:
            deadline.cancel()
            for task in tasks:
                task.wait()
            raise

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().put(None)

    def _idle_inbox(self) -> _Inbox:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        inbox: _Inbox = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=[inbox], name="zch-call", daemon=True).start()
        return inbox

    def _serve(self, inbox: _Inbox) -> None:
        while (task := self._next(inbox)) is not None:
            try:
                task.result = task.deadline.run(task.call)
            except BaseException as error:
                task.error = error
            self._idle.append(inbox)
            unfinished = task.unfinished
            del task  # An idle thread must keep no rows alive.
            unfinished.release()

    def _next(self, inbox: _Inbox) -> Task[Any] | None:
        with contextlib.suppress(queue.Empty):
            return inbox.get(timeout=_IDLE_SECONDS)
        with contextlib.suppress(ValueError):
            self._idle.remove(inbox)
            return None
        return inbox.get()  # A caller has just taken this thread.
