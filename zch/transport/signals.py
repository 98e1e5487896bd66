"""Keeps signal handlers, which often save, out of the middle of an embedded step."""

import contextlib
import signal
import threading
from collections.abc import Iterator

# Ctrl-C, and what schedulers send before they preempt a job.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """The handlers run when the block has ended."""
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    held: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: held.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in held:
            signal.raise_signal(caught)
