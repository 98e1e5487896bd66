"""Bearer tokens, and the refusal to listen widely without them."""

import json

import pytest
import torch
from operation_helpers import TABLE, channel_to, health_of, worker
from processes import PATIENCE, served_address
from raw_client import code_of
from zch_server import worker as worker_module

import zch
from zch.core.change import Kind, join_tables
from zch.core.rows import Missing
from zch.core.schema import Schema
from zch.serving.access import Access
from zch.shard.interface import Header, Step
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.remote import RemoteShard

FULL, READ = "full-secret", "read-secret"
STEP = {"t": ([1, 2], torch.ones(2, 4))}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "token"
    path.write_text(FULL + "\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZCH_READ_TOKEN", READ)
        with worker(f"--token-file={path}") as process:
            address = served_address(process)
            with zch.connect(address, [TABLE], token=FULL) as store:
                store.update(STEP)
            yield address


@pytest.mark.parametrize("token", [None, "", "wrong-secret", FULL[:-1], FULL + "x"])
def test_a_missing_or_wrong_token(address, token):
    with pytest.raises(zch.Unauthorized, match=f"{address}.*token") as caught:
        zch.connect(address, token=token)
    assert "secre" not in str(caught.value)


def test_every_method_wants_the_token_but_health_does_not(address):
    with channel_to(address) as channel:
        for method in pb.DESCRIPTOR.services_by_name["Shard"].methods:
            call = channel.unary_stream(f"/zch.v1.Shard/{method.name}")
            assert call(b"", timeout=PATIENCE).code().name == "UNAUTHENTICATED"
    assert health_of(address) == "SERVING"


def test_the_read_only_token_allows_just_what_the_proto_lists(address):
    allowed, token = set(), [("authorization", f"Bearer {READ}")]
    with channel_to(address) as channel:
        for method in pb.DESCRIPTOR.services_by_name["Shard"].methods:
            call = channel.unary_stream(f"/zch.v1.Shard/{method.name}")
            if code_of(list, call(b"", timeout=PATIENCE, metadata=token)) != "PERMISSION_DENIED":
                allowed.add(method.name)
    assert allowed == {
        *("Describe", "Open", "Status", "OpenRegion", "Dump", "Digest", "Records"),
        *("Lookup", "LookupBatch", "LookupPieces"),
    }


def test_the_variable_is_read_at_each_connect(address, monkeypatch):
    monkeypatch.setenv("ZCH_TOKEN", FULL)
    zch.connect(address).close()
    monkeypatch.setenv("ZCH_TOKEN", "")
    with pytest.raises(zch.Unauthorized, match="requires a token"):
        zch.connect(address)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_token_files_as_editors_save_them(address, tmp_path, encoding):
    (tmp_path / "token").write_bytes(f"{FULL}\r\n".encode(encoding))
    with zch.connect(address, token_file=tmp_path / "token") as store:
        assert store.stats()["t"].rows == 2


def test_a_bad_token_is_not_quoted(tmp_path):
    (tmp_path / "empty").write_text("\n")
    for given in (
        {"token": "secret\nsecret"},
        {"token": "secreté"},
        {"token": b"secret"},
        {"token_file": "secret"},
        {"token_file": tmp_path / "empty"},
        {"token": "secret", "token_file": tmp_path / "empty"},
    ):
        with pytest.raises(zch.InvalidInput, match="token") as caught:
            Credentials.load(**given)
        assert "secret" not in str(caught.value)
    assert "secret" not in repr(Credentials.load("secret"))


def test_the_read_only_token_reads_and_does_not_displace_the_writer(address, tmp_path):
    with (
        zch.connect(address, token=FULL) as writer,
        zch.connect(address, [TABLE], token=READ) as reader,
    ):
        writer.update(STEP)
        ids, weights = reader.export("t")
        assert torch.equal(reader.lookup({"t": ids})["t"], weights)
        reader.save(tmp_path)
        for write in (
            lambda: reader.update(STEP),
            lambda: reader.remove("t", [1]),
            lambda: reader.restore(tmp_path),
            lambda: zch.connect(address, [zch.Table("new", dim=1)], token=READ),
            lambda: zch.connect(address, token=READ, rank=0, trainers=2).save(tmp_path),
        ):
            with pytest.raises(zch.Unauthorized, match="read-only"):
                write()
        assert writer.digest() == zch.Store.load(tmp_path).digest()
        writer.update(STEP)


def test_the_read_only_token_cannot_commit_a_staged_step(address):
    writer, reader = (RemoteShard(address, 2, Credentials(token)) for token in (FULL, READ))
    info = writer.describe()
    header = Header(info.identity, info.epoch + 1, info.version)
    staged = info.version._replace(epoch=header.epoch, step=info.version.step + 1)
    writer.claim(header, "writer")
    nothing = join_tables(Kind.UPDATE, {}, Schema({}, 0))
    writer.batches.prepare(writer.named(header), Step(Kind.UPDATE, staged, None, nothing)).result()
    assert reader.describe().staged == staged
    with pytest.raises(zch.Unavailable, match="no writer has committed"):
        reader.status(Header(info.identity, 0, staged), False)
    with pytest.raises(zch.Unavailable, match="no writer has committed"):
        reader.lookup(Header(info.identity, 0, staged), nothing.share, Missing.ZEROS)
    assert reader.describe().version == info.version
    assert writer.status(Header(info.identity, 0, staged), False).version == staged
    writer.close()
    reader.close()


def test_logs_are_json_and_hold_no_token(monkeypatch):
    monkeypatch.setenv("ZCH_TOKEN", FULL)
    with worker("--log-level=info") as process:
        address = served_address(process)
        with pytest.raises(zch.Unauthorized):
            zch.connect(address, token="wrong-secret")
        process.terminate()
        log = process.communicate(timeout=PATIENCE)[1]
    lines = [json.loads(line) for line in log.splitlines()]
    assert [line["event"] for line in lines] == ["serving", "call refused", "stopping"]
    assert (lines[1]["code"], lines[1]["rank"]) == ("UNAUTHENTICATED", 0)
    assert "secret" not in log


def test_the_two_tokens_must_differ(monkeypatch):
    monkeypatch.setenv("ZCH_TOKEN", FULL)
    monkeypatch.setenv("ZCH_READ_TOKEN", FULL)
    with pytest.raises(zch.InvalidInput, match="differ"):
        Access.load(None, None, None, None, None)


@pytest.mark.parametrize(
    ("host", "access", "insecure", "allowed"),
    [
        ("0.0.0.0", Access(), False, False),
        ("::", Access(), False, False),
        ("0.0.0.0", Access(tls=object()), False, False),
        ("0.0.0.0", Access(), True, True),
        ("0.0.0.0", Access(write_hash=b"x"), False, True),
        ("0.0.0.0", Access(tls=object(), mutual=True), False, True),
        ("localhost", Access(), False, True),
    ],
)
def test_which_addresses_are_refused(monkeypatch, host, access, insecure, allowed):
    def stop_before_binding(*_):
        raise InterruptedError

    monkeypatch.setattr(worker_module, "check_can_bind", stop_before_binding)
    unset = dict.fromkeys(worker_module.Settings.__annotations__)
    given = {"host": host, "device": "cpu", "access": access, "insecure": insecure}
    settings = worker_module.Settings(**unset | given)
    with pytest.raises(InterruptedError if allowed else zch.InvalidInput):
        worker_module.run(settings)
