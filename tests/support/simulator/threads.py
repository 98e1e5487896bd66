"""Locks, threads and an event loop that wait in the scheduler.

Python's own conditions, events, futures and thread pools are built on these, and run unchanged.
"""

import _thread
import _threading_local
import asyncio
import collections
import queue
import sys

from simulator.scheduler import Signal, scheduler

# A thread may lose its turn before it takes one of the product's locks, as a real one could.
_PREEMPTION_CHANCE = 0.1
_PREEMPTION_SECONDS = 0.002


def get_ident():
    """Python asks outside the simulation too, as it exits."""
    return _thread.get_ident() if scheduler.thread is None else id(scheduler.thread)


class Lock:
    def __init__(self):
        self._held, self._freed = False, Signal()
        self._preempts = sys._getframe(1).f_globals["__name__"].startswith("zch")

    def acquire(self, blocking=True, timeout=-1):
        if self._preempts and _is_preempted():
            scheduler.sleep(scheduler.random.random() * _PREEMPTION_SECONDS)
        if self._held:
            seconds = 0 if not blocking else None if timeout < 0 else timeout
            if not self._freed.wait_for(lambda: not self._held, seconds):
                return False
        self._held = True
        return True

    def release(self, *_):
        if not self._held:
            raise RuntimeError("release unlocked lock")
        self._held = False
        self._freed.notify()

    def locked(self):
        return self._held

    def _at_fork_reinit(self):
        self._held = False

    __enter__, __exit__ = acquire, release


def _is_preempted():
    running = scheduler.thread is not None and scheduler.thread.process.alive
    return running and scheduler.random.random() < _PREEMPTION_CHANCE


class RLock(Lock):
    _owner, _depth = None, 0

    def acquire(self, blocking=True, timeout=-1):
        if not (self._is_owned() or Lock.acquire(self, blocking, timeout)):
            return False
        self._owner, self._depth = get_ident(), self._depth + 1
        return True

    def release(self, *_):
        if not self._is_owned():
            raise RuntimeError("cannot release un-acquired lock")
        self._depth -= 1
        if not self._depth:
            self._release_save()

    # `threading.Condition` calls these three.
    def _is_owned(self):
        return self._owner == get_ident()

    def _release_save(self):
        depth, self._owner, self._depth = self._depth, None, 0
        Lock.release(self)
        return depth

    def _acquire_restore(self, depth):
        self.acquire()
        self._depth = depth

    __enter__, __exit__ = acquire, release


class SimpleQueue:
    def __init__(self):
        self._items, self._filled = collections.deque(), Signal()

    def put(self, item, block=True, timeout=None):
        self._items.append(item)
        self._filled.notify()

    def get(self, block=True, timeout=None):
        if not self._filled.wait_for(self.qsize, timeout if block else 0):
            raise queue.Empty
        return self._items.popleft()

    def get_nowait(self):
        return self.get(block=False)

    def qsize(self):
        return len(self._items)


class Thread:
    def __init__(self, group=None, target=None, name=None, args=(), kwargs=None, *, daemon=None):
        self.name, self.daemon = name, daemon
        self._work = target, args, kwargs or {}
        self._running, self._ended = False, Signal()

    def start(self):
        self._running = True
        scheduler.start_thread(scheduler.process, self._run)

    def _run(self):
        scheduler.thread.face = self
        try:
            target, args, kwargs = self._work
            target(*args, **kwargs)
        finally:
            self._work, self._running = None, False
            self._ended.notify()

    def is_alive(self):
        return self._running

    def join(self, timeout=None):
        if scheduler.thread is not None:  # Else Python is exiting, and joins its pools' threads.
            self._ended.wait_for(lambda: not self._running, timeout)


def current_thread():
    """Never the main one, so nothing installs a signal handler."""
    return vars(scheduler.thread or scheduler).setdefault("face", Thread(name="simulated"))


class Local(_threading_local.local):
    """Python's own fallback, which goes by `current_thread`."""


_threading_local.current_thread = current_thread


class EventLoop(asyncio.BaseEventLoop):
    """asyncio's own loop, less the sockets. Its clock is `time.monotonic`."""

    def __init__(self):
        super().__init__()
        self._selector = self
        self._has_news, self._news = False, Signal()

    def select(self, timeout):
        self._news.wait_for(lambda: self._has_news, timeout)
        self._has_news = False

    def _write_to_self(self):
        self._has_news = True
        self._news.notify()

    def _process_events(self, events):
        pass

    def add_reader(self, connection, callback, *arguments):
        def readable():
            if not self.is_closed():
                self.call_soon_threadsafe(lambda: connection.on_readable and callback(*arguments))

        connection.on_readable = readable

    def remove_reader(self, connection):
        connection.on_readable = None

    def add_signal_handler(self, number, callback):
        pass
