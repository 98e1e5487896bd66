"""A client that stalls within a restore holds up neither its successor nor its own retry."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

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


# It stops itself in the middle of its streams.
FREEZING = """
import os, signal, sys
from zch.client.client import Client
from zch.transport.grpc import remote
from zch.transport.grpc.transport import GrpcTransport

def freezing(head, chunks, requests=remote._restore_requests):
    for number, request in enumerate(requests(head, chunks)):
        if number == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        yield request

remote._restore_requests = freezing
client = Client(GrpcTransport(sys.argv[1], 2))
client.session.open({}, None)
client.restore(sys.argv[2], None, False)
"""


def test_a_successor_restores_and_the_frozen_one_hears_of_it(start_workers, embedded, saved):
    (address,) = start_workers(1).addresses
    command = [sys.executable, "-c", FREEZING, address, saved]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            with zch.connect(address, timeout=TIMEOUT) as successor:
                successor.restore(saved)
                time.sleep(3.5)  # Well past the frozen one's timeout.
                process.send_signal(signal.SIGCONT)
                assert "another writer has taken over" in process.communicate(timeout=TIMEOUT)[1]
                assert successor.digest() == embedded.digest()
        finally:
            process.kill()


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
