"""Gives a process's collective calls one order, that of its program, whatever their threads."""

import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager

from zch.transport.signals import uninterrupted


class Order:
    def __init__(self) -> None:
        self._joining = threading.RLock()
        self._last_done: threading.Event | None = None
        self._holder: int | None = None

    def place(self) -> AbstractContextManager[None]:
        """Joins the queue now. Some thread must enter the result, which waits for its turn."""
        with self._joining:
            earlier, self._last_done = self._last_done, (done := threading.Event())
        return self._held(earlier, done)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """A signal's handler waits until it is over, or it could leave a collective half done."""
        if self._holder == threading.get_ident():
            yield
            return
        with uninterrupted(), self.place():
            yield

    @contextlib.contextmanager
    def _held(self, earlier: threading.Event | None, done: threading.Event) -> Iterator[None]:
        try:
            if earlier is not None:
                earlier.wait()  # Each collective has a timeout.
            self._holder = threading.get_ident()
            yield
        finally:
            self._holder = None
            done.set()
