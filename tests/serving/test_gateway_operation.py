"""A gateway's life beside workers that come and go, and who may call it."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from click.testing import CliRunner
from gateway_support import TABLES, gateway, lookup, refusal, same_bits, tables_of
from operation_helpers import issue, worker
from processes import PATIENCE, free_ports, served_address, wait_until
from service_helpers import frozen

import zch
from zch.cli import gateway as command
from zch.client.session import Session
from zch.serving.launch import local_workers
from zch.transport.grpc.transport import GrpcTransport

IDS = list(range(20))
FEATURE = {"table": "user", "ids": IDS}


def answers(address):
    try:
        return bool(lookup(address, FEATURE))
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.UNAVAILABLE
        return False


def test_it_outlives_its_workers_and_follows_a_new_store(tmp_path):
    port = free_ports(2)
    addresses = [f"127.0.0.1:{port + rank}" for rank in range(2)]
    with gateway(addresses, "--timeout=0.5") as process:
        address = served_address(process)
        assert refusal(lookup, address, FEATURE)[0] == "UNAVAILABLE"

        with local_workers(2, port=port) as workers:
            wait_until(lambda: "no tables yet" in refusal(lookup, address, FEATURE)[1])
            assert tables_of(address) == (0, {})
            session = Session(GrpcTransport(addresses, PATIENCE))
            assert [(info.identity, info.state) for info in session.describe()] == [("", None)] * 2
            session.transport.close()
            with zch.connect(addresses, TABLES, seed=9) as store:
                for _ in range(3):
                    store.update({"user": (IDS, torch.ones(len(IDS), 3))})
            wait_until(lambda: answers(address))
            workers.processes[1].kill()
            workers.processes[1].wait()
            code, message = refusal(lookup, address, FEATURE)
            assert code == "UNAVAILABLE" and addresses[1] in message
            with worker("--rank=1", "--world-size=2", f"--port={port + 1}") as restarted:
                served_address(restarted)
                wait_until(lambda: "If it restarted" in refusal(lookup, address, FEATURE)[1])

        other = zch.Store([zch.Table("user", dim=5)], seed=1)
        other.update({"user": (IDS, torch.ones(len(IDS), 5))})
        other.save(tmp_path)
        with local_workers(2, port=port, checkpoint=tmp_path), ThreadPoolExecutor(4) as pool:
            list(pool.map(wait_until, [lambda: answers(address)] * 4))
            reply = lookup(address, FEATURE)
            assert reply.step == 1
            assert same_bits(reply.features[0].values, other.lookup({"user": IDS})["user"])
            with zch.connect(addresses) as store:
                store.update({})
            assert tables_of(address) == (2, {"user": 5})


def test_sigterm_ends_it_while_a_call_waits_for_a_worker(start_workers):
    workers = start_workers(1)
    zch.connect(workers.addresses, TABLES).close()
    with gateway(workers.addresses, "--timeout=1000") as process, ThreadPoolExecutor(1) as pool:
        address = served_address(process)
        assert answers(address)
        workers.processes[0].kill()
        workers.processes[0].wait()
        waiting = pool.submit(refusal, lookup, address, FEATURE)
        assert refusal(lookup, address, FEATURE | {"pooling": 9})[0] == "INVALID_ARGUMENT"
        process.terminate()
        log = process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 0 and "Traceback" not in log
        assert waiting.result()[0] in ("UNAVAILABLE", "CANCELLED")


def test_callers_and_workers_have_separate_credentials(tmp_path, monkeypatch, start_workers):
    monkeypatch.setenv("ZCH_TOKEN", "full")
    monkeypatch.setenv("ZCH_READ_TOKEN", "read")
    addresses = start_workers(1).addresses
    zch.connect(addresses, TABLES).close()
    authority = issue(tmp_path, "ca")
    for name in ("gateway", "caller"):
        issue(tmp_path, name, authority)
    files = {"cert": "gateway.pem", "key": "gateway.key", "client-ca": "ca.pem"}
    flags = [f"--serve-tls-{flag}={tmp_path / name}" for flag, name in files.items()]
    pems = [(tmp_path / name).read_bytes() for name in ("ca.pem", "caller.key", "caller.pem")]
    tls, anonymous = grpc.ssl_channel_credentials(*pems), grpc.ssl_channel_credentials(pems[0])
    with (
        # ZCH_PORT is a worker's, and means nothing here.
        gateway(addresses, *flags, ZCH_TOKEN="read", ZCH_GATEWAY_TOKEN="own", ZCH_PORT="x") as good,
        gateway(addresses, ZCH_TOKEN="wrong") as bad,
    ):
        address = served_address(good)
        assert lookup(address, FEATURE, token="own", tls=tls).features[0].dim == 3
        for token in (None, "read", "full"):
            assert refusal(tables_of, address, token=token, tls=tls)[0] == "UNAUTHENTICATED"
        assert refusal(tables_of, address, token="own", tls=anonymous)[0] == "UNAVAILABLE"
        assert "does not accept this token" in bad.communicate(timeout=PATIENCE)[1]
        assert bad.returncode == 1


@pytest.mark.parametrize(
    ("flags", "variables", "complaint"),
    [
        (["--host=0.0.0.0"], {}, "could read every row"),
        (["--host=0.0.0.0"], {"ZCH_TOKEN": "x", "ZCH_INSECURE": "1"}, "could read every row"),
        (["--host=0.0.0.0"], {"ZCH_GATEWAY_TOKEN": "x"}, None),
        (["--host=0.0.0.0", "--insecure"], {}, None),
        (["--serve-tls-client-ca=ca.pem"], {}, "give both --serve-tls-cert"),
        (["--timeout=nan"], {}, "--timeout must be"),
    ],
)
def test_which_flags_are_refused(monkeypatch, flags, variables, complaint):
    monkeypatch.setattr(command, "run", lambda *_: None)  # Nothing listens, and nothing is dialled.
    monkeypatch.setattr(command.logs, "configure", lambda *_: None)
    result = CliRunner().invoke(command.gateway, ["127.0.0.1:1", *flags], env=variables)
    assert result.exit_code == bool(complaint) and (complaint or "") in result.output


def test_calls_that_wait_for_its_threads_end_in_time_and_name_the_worker(start_workers):
    workers = start_workers(2)
    zch.connect(workers.addresses, TABLES).close()
    with gateway(workers.addresses, "--timeout=2") as process:
        address = served_address(process)
        wait_until(lambda: answers(address))
        with frozen(workers.processes[1]), ThreadPoolExecutor(80) as pool:
            refusals = list(pool.map(lambda _: refusal(lookup, address, FEATURE), range(80)))
        # At twice the timeout, the gateway would give up with no name.
        for code, message in refusals:
            assert code == "UNAVAILABLE" and workers.addresses[1] in message
        wait_until(lambda: answers(address))
