"""Clients that have nothing of zch but gateway.proto, or not even that."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from gateway_support import PROTO, ROOT, same_bits
from processes import PATIENCE

import zch

GENERATED_CLIENT = """
import json, sys
sys.modules["zch"] = sys.modules["numpy"] = None
import grpc, gateway_pb2 as pb, gateway_pb2_grpc

stub = gateway_pb2_grpc.GatewayStub(grpc.insecure_channel(sys.argv[1]))
request = pb.GatewayLookupRequest()
request.features.add(table="user", ids=[7, -1, 9])
request.features.add(table="item", ids=[7, -1, 9], pooling=request.MEAN, lengths=[3])
results = stub.Lookup(request, timeout=60).features
names = [table.name for table in stub.Tables(pb.GatewayTablesRequest(), timeout=60).tables]
print(json.dumps([names, [list(r.values) for r in results], list(results[0].found)]))
"""


def run(*command, **options):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, env=environment, **options
    )


def output(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def mean_of(store, ids):
    with torch.no_grad():
        return zch.EmbeddingBag(store, "item", mode="mean")(torch.as_tensor(ids)[None])


@pytest.fixture
def grpcurl():
    if not shutil.which("grpcurl"):
        stop = pytest.fail if os.environ.get("ZCH_REQUIRE_GRPCURL") == "1" else pytest.skip
        stop("grpcurl is not on the PATH")
    return ["grpcurl", "-plaintext"]


def test_a_client_generated_from_the_proto_alone(served, tmp_path):
    shutil.copy(PROTO, tmp_path)
    protoc = ["-m", "grpc_tools.protoc", "-I.", "--python_out=.", "--grpc_python_out=."]
    output(sys.executable, *protoc, PROTO.name, cwd=tmp_path)
    printed = output(sys.executable, "-c", GENERATED_CLIENT, served.address, cwd=tmp_path)
    names, (plain, pooled), found = json.loads(printed)
    assert {"user", "item"} <= set(names) and found == [True, True, False]
    assert same_bits(plain, served.store.lookup({"user": [7, -1, 9]})["user"])
    assert same_bits(pooled, mean_of(served.store, [7, -1, 9]))


@pytest.mark.parametrize("schema", ["reflection", "proto"])
def test_grpcurl_looks_up(served, grpcurl, schema):
    if schema == "proto":
        grpcurl += ["-import-path", PROTO.parent, "-proto", PROTO.name]
    features = [
        {"table": "user", "ids": [7, str(2**63 - 1), str(-(2**63)), 9]},
        {"table": "item", "texts": ["café", "tea"], "pooling": "MEAN", "lengths": [2]},
    ]
    request = json.dumps({"features": features})
    reply = json.loads(output(*grpcurl, "-d", request, served.address, "zch.v1.Gateway/Lookup"))
    plain, pooled = reply["features"]
    assert int(reply["step"]) == served.store.step and plain["found"] == [True, True, True, False]
    expected = served.store.lookup({"user": [7, 2**63 - 1, 2**63, 9]})["user"]
    assert same_bits(plain["values"], expected)
    assert same_bits(pooled["values"], mean_of(served.store, zch.ids_of(["café", "tea"])))
    listed = json.loads(output(*grpcurl, served.address, "zch.v1.Gateway/Tables"))
    assert {"name": "user", "dim": 3} in listed["tables"]


def test_grpcurl_sees_services_health_and_errors(served, grpcurl):
    assert "zch.v1.Gateway" in output(*grpcurl, served.address, "list").split()
    health = output(*grpcurl, served.address, "grpc.health.v1.Health/Check")
    assert json.loads(health) == {"status": "SERVING"}
    request = '{"features": [{"table": "usr"}]}'
    refused = run(*grpcurl, "-d", request, served.address, "zch.v1.Gateway/Lookup")
    assert "InvalidArgument" in refused.stderr and "did you mean 'user'" in refused.stderr


def test_the_manuals_commands_work(served, grpcurl):
    page = (ROOT / "docs" / "serving.md").read_text()
    commands = re.findall(r"^grpcurl .*?Gateway/\w+$", page, re.DOTALL | re.MULTILINE)
    assert len(commands) == 2
    for command in commands:
        assert command.count("127.0.0.1:50050") == 1
        words = shlex.split(command.replace("127.0.0.1:50050", served.address))
        assert "step" in json.loads(output(*words))
