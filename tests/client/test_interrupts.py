"""Ctrl-C ends a call that waits for a frozen worker, and leaves the store usable."""

import concurrent.futures
import contextlib
import signal
import subprocess
import sys
import threading
import time

import pytest
from checkpoint_support import litter
from service_helpers import IDS, TABLES, count_up, frozen, tallies

import zch
from zch.client import saving
from zch.serving.launch import local_workers
from zch.store import client_of

TIMEOUT = 60
SOON = TIMEOUT / 4


@pytest.fixture(scope="module")
def workers():
    with local_workers(2) as workers:
        zch.connect(workers.addresses, TABLES).close()
        yield workers


@contextlib.contextmanager
def interrupted():
    timer = threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    began = time.monotonic()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
    assert time.monotonic() - began < SOON


CALLS = {
    "lookup": lambda store, path: tallies(store),
    "step": lambda store, path: count_up(store),
    "export": lambda store, path: store.export("tally"),
    "save": lambda store, path: store.save(path),
    "restore": lambda store, path: store.restore(path),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_store_goes_on_after_ctrl_c(call, workers, tmp_path):
    with zch.connect(workers.addresses, timeout=TIMEOUT) as store:
        count_up(store)
        store.save(tmp_path)
        step = store.step
        with frozen(workers.processes[1]):
            with interrupted():
                CALLS[call](store, tmp_path)
            assert not any(w.channel.silence() for w in client_of(store).transport.workers)
        assert store.step in (step, step + (call == "step"))
        count_up(store)
        assert tallies(store) == [store.step]
        assert (zch.Store.load(tmp_path).step, litter(tmp_path)) == (step, set())


def test_another_threads_lookup_outlives_ctrl_c(workers):
    with (
        zch.connect(workers.addresses, timeout=TIMEOUT) as store,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        expected = tallies(store)
        with frozen(workers.processes[1]):
            other = pool.submit(tallies, store)
            with interrupted():
                tallies(store)
        assert other.result() == expected


def test_a_with_block_does_not_wait_for_its_prefetch(workers):
    store = zch.connect(workers.addresses, timeout=TIMEOUT)
    with frozen(workers.processes[1]), interrupted(), store:
        store.prefetch({"tally": IDS}).result()


def test_the_leader_of_a_team_does_not_wait_for_its_work(workers, tmp_path, monkeypatch):
    monkeypatch.setattr(saving.Save, "run", lambda *_: time.sleep(TIMEOUT))
    with (
        zch.connect(workers.addresses, rank=0, trainers=2, timeout=TIMEOUT) as leader,
        zch.connect(workers.addresses, rank=1, trainers=2, timeout=3) as follower,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        following = pool.submit(follower.save, tmp_path)
        with interrupted():
            leader.save(tmp_path)
        with pytest.raises(zch.Unavailable, match="trainer rank 0 of 2 did not come"):
            following.result()


# Without torch, which is slow to import.
PROGRAM = """
import concurrent.futures, sys
from zch.client import reads
from zch.client.client import Client
from zch.transport.grpc.transport import GrpcTransport

client = Client(GrpcTransport(sys.argv[1], float(sys.argv[2])))
client.session.open({}, None)
print(flush=True), input()
client.in_background(lambda: reads.stats(client.session), concurrent.futures.Future())
print(flush=True), reads.stats(client.session)
"""


def test_the_process_exits_with_calls_and_a_prefetch_under_way(workers):
    command = [sys.executable, "-c", PROGRAM, ",".join(workers.addresses), str(TIMEOUT)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert process.stdout.readline()
            with frozen(workers.processes[1]):
                print(file=process.stdin, flush=True)
                assert process.stdout.readline()
                time.sleep(0.5)
                process.send_signal(signal.SIGINT)
                assert process.wait(SOON) == -signal.SIGINT
            assert process.stderr.read().endswith("KeyboardInterrupt\n")
        finally:
            process.kill()
