"""Whenever a journalled worker is stopped, it recovers a state that it has been in.

After a kill, that holds every call that it has answered. With fsync, so it does after a power loss.
"""

import contextlib
import errno
import functools
import os
import random
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from faulty_files import FaultyFiles
from power_loss_support import failures, kills_during, mounted, noting
from zch_server.journal.folder import Folder
from zch_server.journal.journal import Journal
from zch_server.startup import fill

import zch
from zch.checkpoint.reshard import reshard
from zch.checkpoint.storage import Mode
from zch.client.client import Client
from zch.client.saving import SaveOrder
from zch.client.writer import StepOptions
from zch.engine.placement import place
from zch.transport.local import LocalTransport

JOURNAL, CHECKPOINT = Path("/zch-test/new/journal"), Path("/zch-checkpoint")
TABLE = zch.Table("user", 8, optimizer=zch.optim.SGD())
# About four steps, as an entry counts for 2 KiB at least.
COMPACT_AT = 16 * 2**10


def assign(first):
    """Its entry spans several sectors."""
    ids = np.arange(first, first + 30)
    rows = np.random.default_rng(first).standard_normal((len(ids), TABLE.dim), np.float32)
    return lambda client: client.assign(TABLE, ids, rows, None, StepOptions())


CALLS = [
    assign(0),
    assign(10),
    lambda client: client.remove(TABLE, np.arange(5)),
    assign(20),
    lambda client: client.restore(CHECKPOINT, None, False),
    assign(30),
    assign(40),
    assign(50),
]


class Worker:
    """One shard and its trainer, in one thread. A snapshot is written one call after it begins."""

    def __init__(self, files, fsync, checkpoint=None):
        self._files, self._fsync, self._checkpoint, self._threads = files, fsync, checkpoint, []

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(mounted(self._files))
            stack.enter_context(mock.patch.object(threading, "Thread", self._thread))
            transport = LocalTransport(1, place("cpu", None))
            self.journal = Journal(Folder(JOURNAL, 0, 1, self._fsync), self._fsync, COMPACT_AT)
            stack.callback(self.journal.close)
            fill(transport.local_shards[0], self._checkpoint, self.journal, lambda: False)
            self._machine, self._client = transport.local_shards[0].machine, Client(transport)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _thread(self, target, args=(), **_):
        self._threads.append(_Deferred(functools.partial(target, *args)))
        return self._threads[-1]

    def call(self, call):
        begun = list(self._threads)
        try:
            if not self._client.tables:
                self._client.session.open({TABLE.name: TABLE}, 0)
            call(self._client)
        finally:
            for thread in begun:
                thread.join()

    def digest(self):
        """With a prepared step committed, as the next trainer would have it."""
        if self._machine.staged:
            self._machine.commit_staged()
        self.call(lambda client: None)
        return self._client.digest()


class _Deferred:
    def __init__(self, work):
        self._work = [work]

    def start(self):
        pass

    def is_alive(self):
        return bool(self._work)

    def join(self, timeout=None):
        while self._work:
            self._work[0]()
            self._work.clear()


@functools.cache
def first_disk():
    with mounted(FaultyFiles()) as files, zch.Store([TABLE]) as other:
        other.assign(TABLE.name, np.arange(100, 120), np.ones((20, TABLE.dim), np.float32))
        other.save(CHECKPOINT)
    return files


@functools.cache
def digests():
    """Of an undisturbed run, after no call, after one, and so on."""
    with Worker(files := first_disk().after_kill(), False) as worker:
        found = [worker.digest(), *(worker.call(call) or worker.digest() for call in CALLS)]
        assert worker.journal.compactions >= 2 and len(set(found)) == len(found)
        # The last steps are written over an old log.
        log = files.contents[max(path for path in files.contents if path.name.startswith("log"))]
        assert b'"salt"' in log[:200] and b'"version":[2,4,' in log
    return found


class Run:
    """Starts a worker, and makes the calls that it lacks. `answered` counts those that it holds."""

    def __init__(self, fsync, answered=0, most_calls=None):
        self._fsync, self.answered, self._most_calls = fsync, answered, most_calls

    def __call__(self, files):
        with Worker(files, self._fsync) as worker:
            held = digests().index(worker.digest())
            assert held >= self.answered
            self.answered = held
            for call in CALLS[held:][: self._most_calls]:
                worker.call(call)
                self.answered += 1

    def kills(self, files):
        return kills_during(self, files.after_kill(), lambda: self.answered)


class Recoveries:
    def __init__(self, fsync):
        self._fsync, self._found, self.random = fsync, {}, random.Random(0)

    def held_on(self, files):
        """How many calls a worker that starts there holds; or its refusal."""
        if (image := files.image()) not in self._found:
            try:
                with Worker(files.after_kill(), self._fsync) as worker:
                    self._found[image] = digests().index(worker.digest())
            except zch.CheckpointError as error:
                self._found[image] = str(error)
        return self._found[image]

    def after_power_losses(self, files):
        return {self.held_on(disk) for disk in files.after_power_losses(self.random)}

    def check_nothing_is_lost(self, files, answered):
        """The call that was under way may have happened too."""
        found = {self.held_on(files)} | (self.after_power_losses(files) if self._fsync else set())
        assert found <= {answered, answered + 1}


@pytest.mark.parametrize("fsync", [False, True])
def test_no_answered_call_is_lost_at_any_point(fsync):
    recoveries = Recoveries(fsync)
    for point, files, answered in Run(fsync).kills(first_disk()):
        with noting(f"{point}, after {answered} calls"):
            recoveries.check_nothing_is_lost(files, answered)
    assert answered == len(CALLS)


@pytest.mark.parametrize("calls", range(1, len(CALLS) + 1))
def test_without_fsync_a_power_loss_keeps_all_that_was_saved(calls):
    files = first_disk().after_kill()
    with Worker(files, fsync=False) as worker:
        for call in CALLS[:calls]:
            worker.call(call)
        worker.call(lambda client: None)  # A snapshot that has begun is written.
        worker.call(lambda client: client.save(SaveOrder("/zch-saved"), lambda: None))
        assert Recoveries(fsync=False).after_power_losses(files) == {calls}


@pytest.mark.slow
def test_without_fsync_a_power_loss_gives_an_earlier_state_or_a_refusal():
    recoveries, seen = Recoveries(fsync=False), set()
    for point, files, answered in Run(fsync=False).kills(first_disk()):
        with noting(f"{point}, after {answered} calls"):
            for outcome in recoveries.after_power_losses(files):
                if isinstance(outcome, str):
                    assert "journal" in outcome and "checkpoint" in outcome
                else:
                    assert outcome <= answered + 1
                seen.add("refused" if isinstance(outcome, str) else outcome < answered)
    assert seen == {"refused", True, False}


@pytest.mark.slow
@pytest.mark.parametrize("first_fault", ["kill", "power loss"])
def test_a_power_loss_at_any_point_of_a_recovery_and_the_next_call(first_fault):
    """After a kill, a worker answers from entries that may not have reached the disk."""
    recoveries, begun = Recoveries(fsync=True), set()
    for point, killed, answered in Run(fsync=True).kills(first_disk()):
        start = killed if first_fault == "kill" else killed.after_power_loss(recoveries.random)
        if first_fault != "kill" and start.image() in begun:
            continue
        begun.add(start.image())
        for later, files, held in Run(True, answered, most_calls=1).kills(start):
            with noting(f"a {first_fault} {point}, after {answered} calls; a power loss {later}"):
                recoveries.check_nothing_is_lost(files, held)


@pytest.mark.slow
@pytest.mark.parametrize("fsync", [False, True])
@pytest.mark.parametrize("for_good", [False, True])
def test_each_call_fails_in_turn_and_training_resumes_once_the_disk_works(fsync, for_good):
    recoveries = Recoveries(fsync)
    with Worker(started := first_disk().after_kill(), fsync):
        pass
    for files, failed in failures(started, for_good, code=errno.ENOSPC):
        with noting(failed), contextlib.ExitStack() as stack:
            worker = repeated(lambda: stack.enter_context(Worker(files, fsync)), files)  # noqa: B023
            for answered, call in enumerate(CALLS):
                check = functools.partial(recoveries.check_nothing_is_lost, files, answered)
                repeated(functools.partial(worker.call, call), files, check)
            files.heal()
            assert worker.digest() == digests()[-1]
            recoveries.check_nothing_is_lost(files, len(CALLS))


def repeated(call, files, check=lambda: None):
    """After an error the disk is mended. A step may then still wait for a snapshot."""
    for _ in range(3):
        try:
            return call()
        except (zch.CheckpointError, zch.Unavailable):
            files.heal()
            check()
    return call()


@pytest.mark.parametrize("for_good", [False, True])
def test_each_call_of_a_recovery_fails_in_turn(for_good):
    """It starts from a torn log, and from a snapshot that was never finished."""
    recoveries = Recoveries(fsync=True)
    points = Run(fsync=True).kills(first_disk())
    _, killed, answered = [p for p in points if p[0].startswith("before rename snapshot")][-1]
    log = max(path for path in killed.contents if path.name.startswith("log"))
    with contextlib.closing(killed.open(log, Mode.UPDATE)) as file:
        file.write(memoryview(b"zchJ torn"), file.size())
    for files, failed in failures(killed, for_good):
        with noting(failed):
            try:
                with Worker(files, True) as worker:
                    files.heal()
                    assert digests().index(worker.digest()) - answered in (0, 1)
            except zch.CheckpointError as error:
                assert "Input/output error" in str(error) and "damaged" not in str(error)
            files.heal()
            recoveries.check_nothing_is_lost(files, answered)


def test_a_power_loss_after_a_log_that_cannot_be_begun():
    """If it came back, a torn end of the log before it would pass for damage."""
    files, recoveries, failed = first_disk().after_kill(), Recoveries(fsync=True), []

    def fail_once(call, _):
        if call == "sync_directory" and not failed:
            failed.append(call)
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with Worker(files, True) as worker:
        files.before, answered = fail_once, 0
        while not failed:
            worker.call(CALLS[answered])
            answered += 1
        points = kills_during(lambda _: worker.call(CALLS[answered]), files)
    for point, killed, _ in points:
        with noting(point):
            recoveries.check_nothing_is_lost(killed, answered)


@pytest.mark.parametrize("journal", ["none", "behind"])
def test_a_power_loss_at_any_point_of_a_start_from_a_checkpoint(journal):
    later, saved, chance = first_disk().after_kill(), "/zch-saved", random.Random(0)
    with Worker(later, True) as worker:
        worker.call(CALLS[0])
        files = (later if journal == "behind" else first_disk()).after_kill()
        worker.call(CALLS[1])
        worker.call(lambda client: client.save(SaveOrder(saved), lambda: None))
    reshard(saved, 2, files=later, out_files=files)

    def start(disk):
        with Worker(disk, True, saved) as worker:
            assert worker.digest() == digests()[2]

    points = kills_during(start, files)
    disks = (disk for _, killed, _ in points for disk in killed.after_power_losses(chance))
    for disk in {disk.image(): disk for disk in disks}.values():
        start(disk)
