"""The `zch-server` command."""

import queue
import signal
import socket

import pytest
from processes import PATIENCE, free_ports, served_address, wait_until
from raw_client import RawClient
from service_helpers import TABLES, failure_of, port_of, running, train

import zch
from zch.transport.grpc import shard_pb2 as pb


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_binds_loopback_and_stops_cleanly(number):
    with running("zch-server", "--port=0") as worker:
        address = served_address(worker)
        assert address.startswith("127.0.0.1:")
        with zch.connect(address, TABLES) as store:
            train(store, [0])
            worker.send_signal(number)
            assert worker.communicate(timeout=PATIENCE) == ("", "")
        assert worker.returncode == 0


def test_it_stops_while_a_restore_waits_for_its_client(closing):
    with running("zch-server", "--port=0") as worker:
        address = served_address(worker)
        zch.connect(address, TABLES).close()
        raw, requests = closing(RawClient([address])), queue.SimpleQueue()
        raw.claim()
        raw.prepare(raw.next_step([1]))
        version = pb.Version(epoch=raw.epoch, attempt=2)
        head = pb.RestoreRequest.Head(header=raw.header(0), version=version)
        requests.put(pb.RestoreRequest(head=head))
        restore = raw.stubs[0].PrepareRestore.future(iter(requests.get, None))
        try:
            # The restore has begun once it has displaced the staged step.
            wait_until(lambda: not raw.describe()[0].HasField("staged"))
            worker.terminate()
            assert "Traceback" not in worker.communicate(timeout=PATIENCE)[1]
            assert worker.returncode == 0
        finally:
            restore.cancel()
            requests.put(None)


@pytest.mark.parametrize(
    ("flags", "variables", "rank", "offset"),
    [
        ([], {"ZCH_RANK": 2, "ZCH_WORLD_SIZE": 4, "RANK": 0, "WORLD_SIZE": 8}, 2, 0),
        ([], {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1}, 3, 1),
        (["--rank=1", "--world-size=4"], {"ZCH_RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 1}, 1, 0),
    ],
)
def test_settings_from_variables(flags, variables, rank, offset, embedded, closing, tmp_path):
    train(embedded, range(2))
    embedded.save(tmp_path)
    port = free_ports(2)
    with running("zch-server", *flags, ZCH_PORT=port, ZCH_CHECKPOINT=tmp_path, **variables) as it:
        address = served_address(it)
        (info,) = closing(RawClient([address])).describe()
    assert port_of(address) == port + offset
    assert (info.rank, info.world_size, info.version.step) == (rank, 4, 2)


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (["--world-size=5", "--rank=0"], {}, "use 4 or 6"),
        (["--world-size=2"], {}, "--rank"),
        (["--world-size=2", "--rank=2"], {}, "--rank"),
        (["--checkpoint=no-such-directory"], {}, "no-such-directory"),
        ([], {"ZCH_DEVICE": "abacus"}, "abacus"),
        ([], {"ZCH_HOST": "no host"}, "--host"),
        ([], {"LOCAL_RANK": "first"}, "LOCAL_RANK"),
    ],
)
def test_bad_settings(flags, variables, words):
    with running("zch-server", f"--port={free_ports(1)}", *flags, **variables) as worker:
        assert words in failure_of(worker)


def test_a_port_in_use(shared_workers):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port in (taken.getsockname()[1], port_of(shared_workers.addresses[0])):
            with running("zch-server", f"--port={port}") as worker:
                assert f"cannot listen on 127.0.0.1:{port}" in failure_of(worker)


def test_a_worker_never_imports_torch(embedded, tmp_path):
    (tmp_path / "torch.py").write_text("import os\nos._exit(9)\n")
    embedded.save(tmp_path / "ckpt")
    flags = ["--port=0", f"--checkpoint={tmp_path / 'ckpt'}"]
    with running("zch-server", *flags, PYTHONPATH=tmp_path) as worker:
        with zch.connect(served_address(worker)) as store:
            for each in (store, embedded):
                train(each, range(2))
            store.save(tmp_path / "ckpt")
            store.restore(tmp_path / "ckpt")
            assert store.digest() == embedded.digest()
        assert worker.poll() is None
