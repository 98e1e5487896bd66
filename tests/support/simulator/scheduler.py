"""Virtual time, and the processes and threads that take turns in it.

A thread is a greenlet, and runs until it waits. The scheduler then jumps to the next event. Every
choice comes from `scheduler.random`, so a seed gives one order of events.
"""

import asyncio
import heapq
import itertools
import random
import sys
import traceback

from greenlet import getcurrent, greenlet

# A thread that is woken runs up to so much later, which shuffles those that are woken together.
_WAKE_SECONDS = 50e-6


class Killed(SystemExit):
    """Unwinds a dead process's threads, which can touch no disk or network on their way out.

    asyncio lets a SystemExit through, where it would keep another error in a task.
    """


class Process:
    def __init__(self, name, role):
        self.name, self.role = name, role
        self.alive, self.frozen = True, False
        self.killed = False  # From outside, as opposed to an end of its own.
        self.error = None  # What its main thread raised.
        self.back_at = 0.0  # After a kill, when it may be started again.
        self.threads = {}  # A dict, as the order of a set would differ from run to run.
        self.at_exit = {}  # What the operating system does then: closes files and connections.
        self.held = []  # The wake-ups that came while it was frozen.
        self.changed = Signal()

    def wait(self, timeout=None):
        return self.changed.wait_for(lambda: not self.alive, timeout)


class Thread(greenlet):
    def __init__(self, process, main):
        super().__init__(main, scheduler.hub)
        self.process = process
        self.turn = 0  # A wake-up for an earlier turn is void.


class Signal:
    """A condition variable. It needs no lock, as nothing runs between a check and a wait."""

    def __init__(self):
        self._waiting = []

    def wait_for(self, is_ready, timeout=None):
        deadline = None if timeout is None else scheduler.now + timeout
        while not is_ready():
            if deadline is not None and scheduler.now >= deadline:
                return False
            self._waiting.append((scheduler.thread, scheduler.thread.turn))
            scheduler.wait_until(deadline)
        return True

    def notify(self):
        waiting, self._waiting = self._waiting, []
        for thread, turn in waiting:
            scheduler.wake(thread, turn)


class Scheduler:
    def __init__(self):
        self.begin(0)

    def begin(self, seed):
        self.random, self.now, self.hub = random.Random(seed), 0.0, getcurrent()
        self.thread = None  # None between threads, where messages are delivered.
        self.processes, self.trace, self.failure = [], [], None
        self._events, self._order, self._dying = [], itertools.count(), []

    @property
    def process(self):
        """The one that runs. It is how the disk and the network stop the dead."""
        if not (process := self.thread.process).alive:
            raise Killed
        return process

    def log(self, text, who=None):
        self.trace.append((self.now, (who or self.process).name, text))

    def fail(self, error):
        self.failure = self.failure or error

    def run(self, main, most_seconds):
        """Until `main` has returned, or something has failed."""
        first = self.spawn("test", "test", main)
        while first.alive and self.failure is None:
            if not self._events or self.now > most_seconds:
                self.fail(AssertionError(f"the run is stuck\n{self._stacks()}"))
                break
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            self._unwind()
        self.fail(first.error)
        for process in self.processes:
            self._end(process)
        self._unwind()
        self._events.clear()

    def at(self, when, action, *arguments):
        """The action runs between threads, so it must not wait."""
        heapq.heappush(self._events, (max(when, self.now), next(self._order), action, arguments))

    def spawn(self, name, role, main):
        def run():
            try:
                main()
            except Exception as error:
                process.error = error
            if process.alive:
                self.log(f"exits with {process.error!r}" if process.error else "exits")
                self._end(process)

        process = Process(name, role)
        self.processes.append(process)
        self.log("starts", process)
        self.start_thread(process, run)
        return process

    def start_thread(self, process, main):
        def run():
            try:
                main()
            except Killed:
                pass
            except BaseException as error:
                if process.alive:
                    self.fail(error)
            finally:
                del process.threads[thread]

        thread = Thread(process, run)
        process.threads[thread] = None
        self.wake(thread, 0)
        return thread

    def kill(self, process):
        if process.alive:
            process.killed = True
            self._end(process)
        if self.thread and self.thread.process is process:
            raise Killed

    def freeze(self, process):
        process.frozen = True
        if self.thread and self.thread.process is process:
            self.sleep(0)

    def thaw(self, process):
        held, process.held, process.frozen = process.held, [], False
        for thread, turn in held:
            self.wake(thread, turn)

    def sleep(self, seconds):
        self.wait_until(self.now + seconds)

    def wait_until(self, deadline):
        """Returns at the deadline, if there is one, or when the thread is woken."""
        thread = self.thread
        if not thread.process.alive:
            raise Killed
        if deadline is not None:
            self.at(deadline, self._resume, thread, thread.turn)
        # Python keeps these two per real thread, and each worker has an event loop of its own.
        loop, hooks = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        asyncio._set_running_loop(None)
        try:
            self.hub.switch()
        finally:
            if loop is not None:
                asyncio._set_running_loop(loop)
                sys.set_asyncgen_hooks(*hooks)

    def wake(self, thread, turn):
        if thread.turn == turn and thread.process.alive:
            self.at(self.now + self.random.random() * _WAKE_SECONDS, self._resume, thread, turn)

    def _resume(self, thread, turn):
        if thread.turn != turn or not thread.process.alive:
            return
        if thread.process.frozen:
            thread.process.held.append((thread, turn))
            return
        thread.turn += 1
        self.thread = thread
        thread.switch()
        self.thread = None

    def _end(self, process):
        if process.alive:
            process.alive = False
            for close in list(process.at_exit):
                close()
            process.changed.notify()
            self._dying += process.threads

    def _unwind(self):
        while self._dying:
            self.thread = self._dying.pop()
            if self.thread:  # It has begun, and has not ended.
                self.thread.throw(Killed)
            self.thread = None

    def _stacks(self):
        return "\n".join(
            f"A thread of {process.name}:\n{''.join(traceback.format_stack(thread.gr_frame))}"
            for process in self.processes
            for thread in process.threads
            if thread.gr_frame and thread.gr_frame.f_back
        )


scheduler = Scheduler()
