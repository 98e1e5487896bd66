"""Regions: when they are used, what a client can do to one, and what is left of it."""

import contextlib
import mmap
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from journal_support import Worker
from processes import wait_until
from raw_client import RawBatchClient, batch_of, code_of, flat

import zch
from zch.transport.grpc import handover
from zch.transport.grpc import shard_pb2 as pb

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")

TABLE = zch.Table("tally", 64, optimizer=zch.optim.SGD(lr=1.0), init=zch.init.Zeros())
IDS = torch.arange(4096)
IDS_BYTES, COUNTS_BYTES, ROWS_BYTES = 8 * len(IDS), 4 * len(IDS), 256 * len(IDS)
SIZE = IDS_BYTES + COUNTS_BYTES + ROWS_BYTES


def regions_of(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("/memfd:zch ")


def count_up(store):
    """Returns the rows before the step."""
    rows = store.lookup({"tally": IDS})["tally"].unique().tolist()
    store.update({"tally": (IDS, -torch.ones(len(IDS), 64))})
    return rows


@pytest.fixture
def worker(tmp_path):
    with Worker(f"--journal={tmp_path / 'journal'}") as started:
        zch.connect(started.address, [TABLE]).close()
        yield started


@pytest.fixture
def raw(worker, closing):
    client = closing(RawBatchClient([worker.address]))
    client.claim()
    return client


@contextlib.contextmanager
def listening():
    path = handover.DIRECTORY / f"zch-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        try:
            listener.listen()
            yield path.name, listener
        finally:
            path.unlink()


@pytest.fixture
def region(raw):
    """As shard.proto tells: the key, the descriptor, the memory and the connection."""
    with listening() as (name, listener):
        key = raw.call(0, "OpenRegion", pb.OpenRegionRequest(socket=name, size=SIZE)).key
        connection = listener.accept()[0]
    greeting, (file,), _, _ = socket.recv_fds(connection, 64, 1)
    assert greeting == key
    with connection, open(file, "rb", closefd=True):
        yield key, file, np.frombuffer(mmap.mmap(file, SIZE), np.uint8), connection


def fill(memory, ids=IDS, count=1, gradient=-1.0):
    memory[:IDS_BYTES].view("<i8")[:] = ids
    memory[IDS_BYTES:][:COUNTS_BYTES].view("<u4")[:] = count
    memory[-ROWS_BYTES:].view("<f4")[:] = gradient


def step_in(raw, key, number, **changes):
    sizes = dict(ids_bytes=IDS_BYTES, counts_bytes=COUNTS_BYTES, rows_bytes=ROWS_BYTES) | changes
    batch = batch_of(("tally", 64, IDS))
    batch.ids = b""
    return pb.StepRequest(
        header=raw.header(0),
        version=raw.next_version(),
        kind="UPDATE",
        batch=batch,
        lr=flat([1], "<f8"),
        momentum=flat([0], "<f8"),
        region=pb.RegionUse(key=key, number=number, **sizes),
        shared_bytes=ROWS_BYTES,
        commit=True,
    )


def outcome_of(raw, request):
    if (code := code_of(raw.call, 0, "PrepareBatch", iter([request]))) == "OK":
        raw.version = request.version
    return code


def test_it_is_automatic_and_ends_with_the_connection(worker):
    with zch.connect(worker.address) as store:
        assert [count_up(store) for _ in range(3)] == [[0], [1], [2]]
        assert regions_of(worker.process.pid) == 1
    wait_until(lambda: not regions_of(worker.process.pid))


@pytest.mark.parametrize("where", ["client", "worker"])
def test_either_side_can_turn_it_off(where, start_workers, monkeypatch):
    workers = start_workers(1, variables={"ZCH_SHARED_MEMORY": str(int(where != "worker"))})
    monkeypatch.setenv("ZCH_SHARED_MEMORY", str(int(where != "client")))
    with zch.connect(workers.addresses, [TABLE]) as store:
        assert [count_up(store) for _ in range(2)] == [[0], [1]]
        assert not regions_of(workers.processes[0].pid)


def test_another_setting_is_refused(monkeypatch, addresses):
    monkeypatch.setenv("ZCH_SHARED_MEMORY", "never")
    with pytest.raises(zch.InvalidInput, match="ZCH_SHARED_MEMORY must be one of '0', '1'"):
        zch.connect(addresses)


_CLIENT = """
import sys, numpy as np
from zch.client.client import Client
from zch.core.batch import Bags
from zch.transport.grpc.transport import GrpcTransport
client = Client(GrpcTransport(sys.argv[1], 60))
client.session.open({}, None)
with client.lookup(client.batch(["tally"], Bags.unpooled([np.arange(2**16)]))) as found:
    is_shared = "/memfd:zch " in open("/proc/self/maps").read()
    print(is_shared, found.rows()[0].flat().sum(), flush=True)
    sys.stdin.read()
"""


def test_a_killed_client_leaves_nothing(worker):
    command = [sys.executable, "-c", _CLIENT, worker.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline().split() == [b"True", b"0.0"]
        assert regions_of(worker.process.pid) == 1
        client.send_signal(signal.SIGKILL)
    wait_until(lambda: not regions_of(worker.process.pid))


@pytest.mark.parametrize(
    ("options", "has_worker", "is_shared"),
    [("size=64k", True, True), ("size=64m", False, False), ("ro", False, False)],
    ids=["a tiny one", "none in common", "a read-only one"],
)
def test_containers_with_their_own_dev_shm(worker, options, has_worker, is_shared, tmp_path):
    isolated = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs user namespaces")
    zch.Store([TABLE]).save(tmp_path / "ckpt")
    inner = f"""
import subprocess, sys
from zch.serving.launch import local_workers
subprocess.run(["mount", "-t", "tmpfs", "-o", {options!r}, "shm", "/dev/shm"], check=True)
if {has_worker}:
    sys.argv[1] = (kept := local_workers(1, checkpoint=sys.argv[2])).__enter__().addresses[0]
{_CLIENT}"""
    command = [*isolated, sys.executable, "-c", inner, worker.address, tmp_path / "ckpt"]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert done.stdout.split() == [str(is_shared), "0.0"], done.stderr


def test_a_region_has_no_name_and_a_killed_probe_is_swept(worker, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(handover, "DIRECTORY", directory := tmp_path_factory.mktemp("shm"))
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(left := directory / f"zch-{'0' * 32}"))
    (others := directory / f"zch-{'1' * 32}").touch()
    for path in (left, others):
        os.utime(path, (0, 0))
    with zch.connect(worker.address) as store:
        count_up(store)
    assert list(directory.iterdir()) == [others]


def test_only_the_key_tells_the_worker_from_a_stranger():
    with handover.listening() as listener, contextlib.ExitStack() as stack:
        given = [handover.give(listener.name, 64, key) for key in (b"a" * 16, b"b" * 16)]
        for number, shared in enumerate(given):
            shared.memory[0] = number + 1
            stack.enter_context(shared.connection)
        taken = listener.take(64, b"b" * 16)
        stack.enter_context(taken.connection)
        assert taken.memory[0] == 2
        with pytest.raises(OSError):
            listener.take(64, b"c" * 16)


def test_a_worker_connects_only_to_such_a_socket(raw):
    def ask(name, size=SIZE):
        return raw.call(0, "OpenRegion", pb.OpenRegionRequest(socket=name, size=size))

    with listening() as (name, _):
        (link := handover.DIRECTORY / f"zch-{secrets.token_hex(16)}").symlink_to(name)
        try:
            assert ask(link.name).key == b""
        finally:
            link.unlink()
        assert code_of(ask, f"../shm/{name}") == code_of(ask, f"{name}\n") == "INVALID_ARGUMENT"
        assert code_of(ask, name, 0) == code_of(ask, name, 2**28 + 1) == "INVALID_ARGUMENT"
    assert ask(name).key == b""


def test_the_probe_comes_after_authentication(start_workers):
    workers = start_workers(1, variables={"ZCH_TOKEN": "a secret"})
    with listening() as (name, listener), grpc.insecure_channel(workers.addresses[0]) as channel:
        request = pb.OpenRegionRequest(socket=name, size=SIZE).SerializeToString()
        assert (
            code_of(channel.unary_unary("/zch.v1.Shard/OpenRegion"), request) == "UNAUTHENTICATED"
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_it_cannot_be_shrunk_and_is_its_owners_alone(raw, region):
    key, file, memory, _ = region
    assert (os.fstat(file).st_mode & 0o077, os.fstat(file).st_nlink) == (0, 0)
    with pytest.raises(PermissionError):
        os.ftruncate(file, 0)
    fill(memory)
    assert outcome_of(raw, step_in(raw, key, 1)) == "OK"


def test_each_use_is_taken_once(raw, region, worker):
    key, _, memory, connection = region
    fill(memory)
    assert outcome_of(raw, step_in(raw, key, 5)) == "OK"
    late = pb.BatchLookupRequest(header=raw.header(0), batch=batch_of(("tally", 64, [0])))
    late.region.MergeFrom(pb.RegionUse(key=key, number=5, ids_bytes=8, rows_bytes=256))
    before = memory.tobytes()
    assert code_of(raw.call, 0, "LookupBatch", late) == "UNAVAILABLE"
    assert memory.tobytes() == before
    assert outcome_of(raw, step_in(raw, bytes(16), 6)) == "UNAVAILABLE"
    assert outcome_of(raw, step_in(raw, key, 6, rows_bytes=SIZE)) == "INVALID_ARGUMENT"
    assert outcome_of(raw, step_in(raw, key, 7, ids_bytes=8)) == "INVALID_ARGUMENT"
    connection.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: not regions_of(worker.process.pid))
    assert outcome_of(raw, step_in(raw, key, 8)) == "UNAVAILABLE"


def test_rewriting_it_passes_no_check_and_the_journal_has_what_was_applied(raw, region, worker):
    key, _, memory, _ = region
    fill(memory)
    ids, rows = memory[:IDS_BYTES].view("<i8"), memory[-ROWS_BYTES:].view("<f4")
    counts, done = memory[IDS_BYTES:][:COUNTS_BYTES].view("<u4"), threading.Event()

    def meddle():
        while not done.is_set():
            for array, bad, good in ((rows, np.nan, -2), (ids, 0, 4095), (counts, 0, 3)):
                array[-1] = bad
                array[-1] = good
            rows[:64] -= 0.5

    (meddler := threading.Thread(target=meddle)).start()
    try:
        codes = [outcome_of(raw, step_in(raw, key, number)) for number in range(1, 80)]
    finally:
        done.set()
        meddler.join()
    assert set(codes) == {"OK", "INVALID_ARGUMENT"}
    with zch.connect(worker.address) as store:
        (held, weights), digest = store.export("tally"), store.digest()
        assert torch.equal(held, IDS) and weights.isfinite().all()
        assert weights[100, 0] == codes.count("OK")
        worker.crash()
        assert store.digest() == digest


def test_a_restarted_worker_gives_new_regions(worker):
    with zch.connect(worker.address) as store:
        count_up(store)
        worker.crash()
        assert [count_up(store) for _ in range(2)] == [[1], [2]]
        assert regions_of(worker.process.pid) == 1


def test_rows_that_are_still_in_use_keep_their_region(worker):
    with zch.connect(worker.address) as store:
        client, kept = zch.store.client_of(store), []
        for _ in range(7):  # More than there are regions.
            batch = client.batch(["tally"], zch.core.batch.Bags.unpooled([IDS.numpy()]))
            with client.lookup(batch) as found:
                kept.append(torch.from_numpy(np.require(found.rows()[0].flat()[7:], None, "W")))
            count_up(store)
    assert [rows.unique().tolist() for rows in kept] == [[step] for step in range(7)]
