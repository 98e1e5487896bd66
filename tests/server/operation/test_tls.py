"""TLS and mutual TLS, with real certificates."""

import subprocess
import sys
from pathlib import Path

import click
import pytest
import torch
from click.testing import CliRunner
from operation_helpers import TABLE, issue, worker
from processes import PATIENCE, served_address

import zch
from zch.cli.common import client_options
from zch.serving.access import Access
from zch.transport.grpc.transport import GrpcTransport


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    ca = issue(directory, "ca")
    issue(directory, "worker", ca)
    issue(directory, "client", ca)
    issue(directory, "misnamed", ca, ip="127.0.0.2")
    issue(directory, "stranger", issue(directory, "other-ca"))
    return directory


@pytest.fixture(scope="module")
def addresses(files):
    def pair(name):
        return f"--tls-cert={files / name}.pem", f"--tls-key={files / name}.key"

    with (
        worker() as plain,
        worker(*pair("worker")) as tls,
        worker(*pair("misnamed")) as misnamed,
        worker(*pair("worker"), f"--tls-client-ca={files / 'ca.pem'}") as mutual,
    ):
        workers = {"plain": plain, "tls": tls, "misnamed": misnamed, "mutual": mutual}
        yield {name: served_address(process) for name, process in workers.items()}


def options(files, ca, client):
    chosen = {"tls_ca": files / f"{ca}.pem" if isinstance(ca, str) else ca}
    if client:
        chosen |= {"tls_cert": files / f"{client}.pem", "tls_key": files / f"{client}.key"}
    return chosen


@pytest.mark.parametrize(("kind", "client"), [("tls", None), ("mutual", "client")])
def test_the_same_bits_over_tls(addresses, files, tmp_path, kind, client):
    embedded = zch.Store([TABLE])
    with zch.connect(addresses[kind], [TABLE], **options(files, "ca", client)) as store:
        for each in (store, embedded):
            each.update({"t": ([1, 2], torch.ones(2, 4))})
        store.save(tmp_path)
        store.restore(tmp_path)
        assert store.digest() == embedded.digest()


@pytest.mark.parametrize(
    ("kind", "ca", "client", "words"),
    [
        ("tls", None, None, "it speaks TLS"),
        ("mutual", None, None, "it speaks TLS"),
        ("plain", "ca", None, "does not speak TLS"),
        ("tls", "other-ca", None, "not trusted"),
        ("misnamed", "ca", None, "not trusted.*mismatch"),
        ("mutual", "ca", None, "requires a TLS client certificate"),
        ("mutual", "ca", "stranger", "refused this TLS client certificate"),
    ],
)
def test_a_failed_handshake_names_its_cause(addresses, files, kind, ca, client, words):
    with pytest.raises(zch.Unauthorized, match=words):
        zch.connect(addresses[kind], **options(files, ca, client))


def test_the_system_roots(addresses, files, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(files / "other-ca.pem"))
    with pytest.raises(zch.Unauthorized, match="not trusted"):
        zch.connect(addresses["tls"], tls_ca=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(files / "ca.pem"))
    zch.connect(addresses["tls"], tls_ca=True).close()


def test_a_failed_handshake_prints_one_message(files, monkeypatch):
    monkeypatch.delenv("GRPC_VERBOSITY", raising=False)
    with worker(f"--tls-cert={files}/worker.pem", f"--tls-key={files}/worker.key") as process:
        command = [Path(sys.executable).with_name("zch"), "inspect", served_address(process)]
        command.append(f"--tls-ca={files}/other-ca.pem")
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        process.terminate()
        assert process.communicate(timeout=PATIENCE) == ("", "")
    (line,) = result.stderr.splitlines()
    assert "not trusted" in line


def test_a_commands_flags(addresses, files):
    @click.command()
    @client_options
    def command(credentials):
        transport = GrpcTransport(addresses["mutual"], 60, credentials)
        click.echo(transport.shards[0].describe().world_size)
        transport.close()

    flags = [f"--{k.replace('_', '-')}={v}" for k, v in options(files, "ca", "client").items()]
    assert CliRunner().invoke(command, flags).stdout == "1\n"


@pytest.mark.parametrize(
    ("cert", "key", "ca", "words"),
    [
        ("worker.pem", None, None, "both"),
        ("worker.pem", "client.key", None, "its own unencrypted key"),
        ("worker.key", "worker.pem", None, "PEM certificate"),
        ("absent.pem", "worker.key", None, "cannot read.*absent.pem"),
        ("worker.pem", "worker.key", "ca.key", "must hold PEM certificates"),
        (None, None, "ca.pem", "needs TLS"),
    ],
)
def test_bad_files(files, cert, key, ca, words):
    with pytest.raises(zch.InvalidInput, match=words):
        Access.load(*(name and str(files / name) for name in (cert, key, ca)), None, None)
