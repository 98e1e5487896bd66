"""All that a call waits for counts against its one timeout, and the error blames the cause."""

import concurrent.futures
import threading
import time

import pytest
import torch
from service_helpers import IDS, TABLES, count_up, frozen, tallies, train

import zch
from zch.checkpoint.reader import Checkpoint
from zch.core.locks import LockTimeout, ReadWriteLock
from zch.core.routing import buckets_of
from zch.serving.launch import local_workers
from zch.shard import streams
from zch.transport import transport
from zch.transport.grpc import calls
from zch.transport.grpc.transport import GrpcTransport

TIMEOUT = 2
# Below twice the timeout, which is the least that a second deadline would take.
BOUND = 1.8 * TIMEOUT


@pytest.fixture(scope="module")
def workers():
    with local_workers(2) as workers:
        zch.connect(workers.addresses, TABLES).close()
        yield workers


@pytest.fixture
def store(workers):
    with zch.connect(workers.addresses, timeout=TIMEOUT) as store:
        count_up(store)
        yield store


def failure_of(call):
    began = time.monotonic()
    with pytest.raises(zch.Unavailable) as failure:
        call()
    return time.monotonic() - began, str(failure.value)


CALLS = {
    "lookups": [tallies],
    "steps": [count_up],
    "prefetches": [lambda store: store.prefetch({"tally": IDS}).result(), count_up],
    "mixed": [zch.Store.digest, zch.Store.stats, lambda s: s.export("tally"), count_up, tallies],
}


@pytest.mark.parametrize("kind", CALLS)
def test_the_timeout_holds_on_64_threads(kind, workers, store):
    jobs = [lambda call=call: call(store) for call in (CALLS[kind] * 64)[:64]]
    with frozen(workers.processes[1]), concurrent.futures.ThreadPoolExecutor(64) as pool:
        failures = list(pool.map(failure_of, jobs))
    assert max(seconds for seconds, _ in failures) < BOUND
    for _, message in failures:
        assert workers.addresses[1] in message
        assert workers.addresses[0] not in message
    step, (before,) = store.step, tallies(store)
    count_up(store)
    assert (store.step, tallies(store)) == (step + 1, [before + 1])


def test_lookups_on_a_healthy_worker_do_not_queue_behind_a_frozen_one(start_workers):
    workers = start_workers(3)
    healthy = {"tally": IDS[torch.from_numpy(buckets_of(IDS.numpy()) < 512)]}
    with (
        zch.connect(workers.addresses, TABLES) as store,
        concurrent.futures.ThreadPoolExecutor(32) as pool,
        frozen(workers.processes[2]),
    ):
        stuck = [pool.submit(tallies, store) for _ in range(32)]
        time.sleep(0.5)
        store.lookup(healthy)
        assert not any(future.done() for future in stuck)


def test_a_step_has_one_timeout_for_its_prepare_and_commit(workers, store, monkeypatch):
    prepare, commit = GrpcTransport.prepare, GrpcTransport.commit

    def slow_prepare(*arguments):
        time.sleep(0.9 * TIMEOUT)
        return prepare(*arguments)

    def frozen_commit(*arguments):
        with frozen(workers.processes[1]):
            return commit(*arguments)

    monkeypatch.setattr(GrpcTransport, "prepare", slow_prepare)
    monkeypatch.setattr(GrpcTransport, "commit", frozen_commit)
    assert failure_of(lambda: count_up(store))[0] < BOUND


def test_a_worker_that_freezes_within_a_stream_gets_one_timeout(start_workers, monkeypatch):
    workers, rest = start_workers(1), calls.Calls.replies
    with zch.connect(workers.addresses, TABLES) as filler:
        filler.assign("wide", torch.arange(6000), torch.ones(6000, 2049))
    with zch.connect(workers.addresses, timeout=TIMEOUT) as store:
        freezer = frozen(workers.processes[0])

        def freezing(*arguments):
            monkeypatch.undo()
            opened = rest(*arguments)
            freezer.__enter__()
            return opened

        monkeypatch.setattr(calls.Calls, "replies", freezing)
        seconds, message = failure_of(lambda: store.export("wide"))
        freezer.__exit__(None, None, None)
    assert seconds < BOUND
    assert f"{workers.addresses[0]} stopped answering" in message


def test_a_long_save_fails_neither_itself_nor_the_calls_behind_it(store, tmp_path, monkeypatch):
    drafting, began = transport.drafting, threading.Event()

    def slow_disk(*arguments):
        began.set()
        time.sleep(1.2 * TIMEOUT)
        return drafting(*arguments)

    monkeypatch.setattr(transport, "drafting", slow_disk)
    step = store.step
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        saved = pool.submit(store.save, tmp_path)
        began.wait()
        count_up(store)
        saved.result()
    assert (zch.Store.load(tmp_path).step, store.step) == (step, step + 1)


@pytest.mark.parametrize("wanted", ["reading", "writing"])
def test_a_wait_for_the_lock_of_the_membership_ends(wanted):
    lock, held, done = ReadWriteLock(), threading.Event(), threading.Event()

    def hold():
        with lock.writing() if wanted == "reading" else lock.reading():
            held.set()
            done.wait()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        held.wait()
        try:
            with pytest.raises(LockTimeout), getattr(lock, wanted)(0.05):
                pass
        finally:
            done.set()
    with lock.writing(1):
        pass


@pytest.mark.parametrize("call", ["save", "restore"])
def test_a_slow_disk_here_is_not_blamed_on_the_worker(call, start_workers, tmp_path, monkeypatch):
    def slowly(chunks):
        for chunk in chunks:
            yield chunk
            time.sleep(TIMEOUT + 0.5)

    write, read = streams.write_shard, Checkpoint.chunks
    with zch.connect(start_workers(1).addresses, TABLES, timeout=TIMEOUT) as store:
        train(store, range(2))
        store.save(tmp_path)
        monkeypatch.setattr(Checkpoint, "chunks", lambda *arguments: slowly(read(*arguments)))
        monkeypatch.setattr(
            streams, "write_shard", lambda *a, **k: write(*a[:4], slowly(a[4]), *a[5:], **k)
        )
        with pytest.raises(zch.Unavailable, match="this process took over 2 s"):
            getattr(store, call)(tmp_path)
