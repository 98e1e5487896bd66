"""Health checks and reflection on a port of their own."""

import os
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from gateway_support import gateway
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from operation_helpers import TABLE, channel_to, health_of, issue, worker
from processes import PATIENCE, free_ports, served_address
from raw_client import code_of
from service_helpers import failure_of, running

import zch

PROBE = Path(__file__).parents[3] / "docker" / "probe.py"
CHECK = "/grpc.health.v1.Health/Check"


def test_probes_work_under_mutual_tls(tmp_path):
    issue(tmp_path, "worker", issue(tmp_path, "ca"))
    pair = {"tls_cert": tmp_path / "worker.pem", "tls_key": tmp_path / "worker.key"}
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in pair.items()]
    port, ca = free_ports(1), tmp_path / "ca.pem"
    variables = os.environ | {"ZCH_PORT": "1", "ZCH_TLS_CERT": "x", "ZCH_HEALTH_PORT": str(port)}
    with worker(*flags, f"--tls-client-ca={ca}", f"--health-port={port}") as process:
        zch.connect(served_address(process), [TABLE], tls_ca=ca, **pair).close()
        assert {health_of(f"127.0.0.1:{port}", name) for name in ("", "liveness")} == {"SERVING"}
        with channel_to(f"127.0.0.1:{port}") as channel:
            assert "zch.v1.Shard" in ProtoReflectionDescriptorDatabase(channel).get_services()
        assert subprocess.run([sys.executable, PROBE], env=variables).returncode == 0
        process.terminate()
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
    assert subprocess.run([sys.executable, PROBE], env=variables, capture_output=True).returncode


def test_neither_port_takes_a_large_message_from_a_stranger(start_workers):
    port = free_ports(2)
    workers = start_workers(2, health_port=port, variables={"ZCH_TOKEN": "a secret"})
    assert health_of(f"127.0.0.1:{port + 1}") == "SERVING"
    for address, method, code in [
        (f"127.0.0.1:{port}", CHECK, "RESOURCE_EXHAUSTED"),
        (f"127.0.0.1:{port}", "/zch.v1.Shard/Describe", "UNIMPLEMENTED"),
        (workers.addresses[0], CHECK, "UNIMPLEMENTED"),
        (workers.addresses[0], "/zch.v1.Shard/Describe", "UNAUTHENTICATED"),
    ]:
        with channel_to(address) as channel:
            assert code_of(channel.unary_unary(method), bytes(2**13), PATIENCE) == code


def test_a_gateway_takes_one_too(start_workers):
    port = free_ports(1)
    with gateway(start_workers(1).addresses, f"--health-port={port}") as process:
        address = served_address(process)
        assert health_of(f"127.0.0.1:{port}") == "SERVING"
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            health_of(address)


def test_it_cannot_be_the_services_port():
    port = free_ports(1)
    with running("zch-server", f"--port={port}", f"--health-port={port}") as process:
        assert f"cannot listen on 127.0.0.1:{port}" in failure_of(process)
