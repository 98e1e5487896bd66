"""Gateway processes, and calls to them."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
from processes import PATIENCE

import zch
from zch.serving.gateway import answers
from zch.transport.grpc import gateway_pb2 as pb

ROOT = Path(__file__).resolve().parents[2]
PROTO = ROOT / "proto" / "zch" / "v1" / "gateway.proto"
TABLES = [zch.Table("user", dim=3), zch.Table("item", dim=40), zch.Table("wide", dim=16_384)]
KNOWN = [0, 7, -1, 2**63 - 1, -(2**63), *range(100, 150)]
# Any import of torch fails in these gateways.
_MAIN = "import sys; sys.modules['torch'] = None; from zch.cli.main import main; main()"


@contextlib.contextmanager
def gateway(addresses, *flags, **variables):
    command = [sys.executable, "-c", _MAIN, "gateway", ",".join(addresses), "--port=0", *flags]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ZCH_")} | variables
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def channel_to(address, tls=None):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    if tls:
        return grpc.secure_channel(address, tls, options)
    return grpc.insecure_channel(address, options)


def call(address, method, data, token=None, tls=None):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with channel_to(address, tls) as channel:
        return channel.unary_unary(f"/zch.v1.Gateway/{method}")(data, PATIENCE, metadata)


def lookup(address, *features, missing="INITIAL", **access):
    request = pb.GatewayLookupRequest(features=features, missing=missing)
    data = call(address, "Lookup", request.SerializeToString(), **access)
    return pb.GatewayLookupReply.FromString(data)


def answer_of(upstream, request):
    """Of a gateway in this process."""
    return pb.GatewayLookupReply.FromString(answers.lookup(upstream, request, id).data)


def tables_of(address, **access):
    reply = pb.GatewayTablesReply.FromString(call(address, "Tables", b"", **access))
    return reply.step, {table.name: table.dim for table in reply.tables}


def refusal(send, *args, **kwargs):
    """(the code's name, the message)."""
    try:
        send(*args, **kwargs)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError("the call was answered")


def same_bits(values, rows):
    return np.array(values, np.float32).tobytes() == rows.detach().numpy().tobytes()
