"""A save that goes on beside training. Its failure is raised once, and never lost."""

import concurrent.futures.thread  # Its hook at exit must be older than ours, and so run later.
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from zch.errors import CheckpointError

# Those that are running, or have failed unseen.
_unsettled: set["BackgroundSave"] = set()


class BackgroundSave(concurrent.futures.Future[None]):
    def __init__(self, path: object) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._path, self._is_pinned = path, False
        self._failure: BaseException | None = None
        self._may_go_on, self._has_ended = threading.Event(), threading.Event()

    def start(self, save: Callable[[Callable[[], None]], None]) -> None:
        """Returns once `save` has called its argument. What it raises before that is raised."""
        threading.Thread(target=self._run, args=[save], name="zch-save").start()
        self._may_go_on.wait()
        if not self._is_pinned:
            self.result()

    def _run(self, save: Callable[[Callable[[], None]], None]) -> None:
        _unsettled.add(self)
        try:
            save(self._pin)
        except BaseException as error:
            self._failure = error
        else:
            _unsettled.discard(self)
        self._has_ended.set()
        self._may_go_on.set()
        self.set_result(None) if self._failure is None else self.set_exception(self._failure)

    def _pin(self) -> None:
        if self._is_pinned:  # A second attempt would be of a later step than its `extra`.
            raise CheckpointError(
                "a worker restarted, or the store moved, in the middle of the save; save again"
            )
        self._is_pinned = True
        self._may_go_on.set()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unsettled.discard(self)
        return error

    def settle(self) -> None:
        """Waits for it, and raises its failure unless someone has seen that."""
        if self in _unsettled:
            self._has_ended.wait()
        if self in _unsettled:
            _unsettled.discard(self)
            raise CheckpointError(
                f"the earlier save_async to {self._path} failed, and that path keeps the "
                f"checkpoint that it had: {self._failure}"
            ) from self._failure


def _settle_all() -> None:
    for save in list(_unsettled):
        try:
            save.settle()
        except CheckpointError as error:
            print(f"zch: {error}", file=sys.stderr)


# `atexit` would be too late: by then no thread pool takes work, and uploads need those.
_threading: Any = threading
_threading._register_atexit(_settle_all)
os.register_at_fork(after_in_child=_unsettled.clear)  # A child has none of their threads.
