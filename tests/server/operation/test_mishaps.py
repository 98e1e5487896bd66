"""Slips of operators and of read-only clients, which must not cost the trainer anything."""

import base64
import contextlib
import datetime
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519

import zch
from zch.core.change import share_of
from zch.core.rows import Missing
from zch.core.schema import Schema
from zch.limits import MAX_REQUEST_BYTES
from zch.shard.interface import Header, Version
from zch.transport.grpc import credentials
from zch.transport.grpc.remote import RemoteShard

TABLES = [zch.Table("t", 2)]


def pem(key):
    kinds = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*kinds, serialization.NoEncryption())


def test_a_reader_cannot_lock_the_trainers_out(start_workers, monkeypatch):
    monkeypatch.setenv("ZCH_TOKEN", "full")
    monkeypatch.setenv("ZCH_READ_TOKEN", "guest")
    (address,) = start_workers(1).addresses
    with contextlib.closing(RemoteShard(address, 30, credentials.Credentials("guest"))) as reader:
        assert reader.open("wrong", 0, {}).provisional
        with zch.connect([address], TABLES) as store:
            with pytest.raises(zch.OutOfStep):
                reader.open("wrong", 0, {})
            store.update({"t": ([1], torch.ones(1, 2))})
            assert store.step == 1


def test_a_key_given_for_its_path_is_not_shown():
    text = base64.b64encode(pem(ec.generate_private_key(ec.SECP256R1()))).decode()
    with pytest.raises(zch.InvalidInput, match="cannot read the TLS key") as caught:
        credentials.read_key_pair("cert.pem", text)
    assert text[-40:] not in str(caught.value)


@pytest.mark.parametrize("kind", [ed25519.Ed25519PrivateKey, ed448.Ed448PrivateKey])
def test_keys_that_grpc_cannot_use_are_refused(kind, tmp_path):
    key = kind.generate()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "worker")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now).sign(key, None)
    (tmp_path / "key").write_bytes(pem(key))
    (tmp_path / "cert").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    with pytest.raises(zch.InvalidInput, match="use RSA or ECDSA"):
        credentials.read_key_pair(tmp_path / "cert", tmp_path / "key")


def test_serve_takes_a_token_from_a_pipe():
    command = [Path(sys.executable).with_name("zch"), "serve", "--port=0", "--world-size=2"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--token-file=/dev/stdin"], **pipes) as server:
        try:
            server.stdin.write("piped\n")
            server.stdin.close()
            addresses = server.stdout.readline().split()[-1]
            with pytest.raises(zch.Unauthorized):
                zch.connect(addresses, token="")
            with zch.connect(addresses, TABLES, token="piped") as store:
                assert store.world_size == 2
        finally:
            server.terminate()


def test_an_oversized_message_is_refused_unread(start_workers):
    (address,) = start_workers(1).addresses
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/grpc.health.v1.Health/Check")(bytes(MAX_REQUEST_BYTES * 9 // 8))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    shard = RemoteShard(address, 30, credentials.Credentials())
    ids = {"t": np.zeros(MAX_REQUEST_BYTES // 8 + 1, np.int64)}
    share = share_of(ids, Schema({"t": zch.Table("t", 1)}, 0))
    with contextlib.closing(shard), pytest.raises(zch.InvalidInput, match="split the batch"):
        shard.lookup(Header("", 0, Version(0, 0, 0)), share, Missing.NO_ROWS)
