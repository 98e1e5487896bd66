"""A client that stalls within a restore holds up neither its successor nor its own retry."""

import concurrent.futures
import contextlib
import threading

import pytest
from service_helpers import count_up, tallies, train

import zch
from zch.store import client_of
from zch.transport.grpc import remote

TIMEOUT = 10


@contextlib.contextmanager
def stalled_restore(store, path, monkeypatch):
    """Its streams stay open and silent after their first chunk, until the block ends."""
    requests, stalled, wake = remote._restore_requests, threading.Semaphore(0), threading.Event()

    def stalling(head, chunks):
        for number, request in enumerate(requests(head, chunks)):
            if number == 2:
                stalled.release()
                wake.wait()
            yield request

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            with monkeypatch.context() as patch:
                patch.setattr(remote, "_restore_requests", stalling)
                restoring = pool.submit(store.restore, path)
                assert all(stalled.acquire(timeout=TIMEOUT) for _ in range(store.world_size))
            yield restoring
        finally:
            wake.set()


@pytest.fixture
def saved(embedded, tmp_path):
    train(embedded, range(3))
    embedded.save(tmp_path / "ckpt")
    return tmp_path / "ckpt"


def test_a_successor_restores(store, addresses, embedded, saved, monkeypatch):
    with stalled_restore(store, saved, monkeypatch) as restoring:
        with zch.connect(addresses, timeout=TIMEOUT) as successor:
            successor.restore(saved)
            assert successor.digest() == embedded.digest()
        with pytest.raises(zch.OutOfStep, match="another writer has taken over"):
            restoring.result(TIMEOUT)


def test_a_successors_step_ends_it(store, reader, saved, monkeypatch):
    with stalled_restore(store, saved, monkeypatch) as restoring:
        count_up(reader)
        with pytest.raises(zch.OutOfStep, match="another writer has taken over"):
            restoring.result(TIMEOUT)
    assert (reader.step, tallies(reader)) == (1, [1])


def test_a_retry_does_not_wait_for_its_own_lost_stream(addresses, embedded, saved, monkeypatch):
    """As after a connection that broke without the worker's hearing of it."""
    upload, lost, done = remote.Calls.upload, [], threading.Event()

    def after_a_lost_stream(calls, method, requests):
        sent = threading.Event()

        def silent():
            yield next(requests())
            sent.set()
            done.wait()

        lost.append(calls._channel.stub.PrepareRestore.future(silent()))
        sent.wait()
        calls.unary("Describe", remote.pb.DescribeRequest())
        return upload(calls, method, requests)

    monkeypatch.setattr(remote.Calls, "upload", after_a_lost_stream)
    with zch.connect(addresses, timeout=TIMEOUT) as store:
        try:
            store.restore(saved)
        finally:
            done.set()
        assert len(lost) == len(client_of(store).transport.shards)
        assert store.digest() == embedded.digest()
