"""A malformed or misrouted request is refused with the documented code, and changes nothing."""

import math

import pytest
from processes import PATIENCE
from raw_client import code_of, pack, spoiled
from service_helpers import IDS, tallies

from zch.transport.grpc import shard_pb2 as pb

INVALID, MISMATCH = "INVALID_ARGUMENT", "FAILED_PRECONDITION"
# mix(0) is 0, so rank 0 owns ID 0 and rank 1 does not.
STEP_FAULTS = [
    ("header", None, INVALID),
    ("header.identity", "another", MISMATCH),
    ("header.epoch", 0, MISMATCH),
    ("header.epoch", 10**9, MISMATCH),
    ("header.buckets.stop", 768, MISMATCH),
    ("header.version.epoch", 10**9, MISMATCH),
    ("version.epoch", 10**9, INVALID),
    ("version.step", 2, MISMATCH),
    ("version.step", 2**64 - 1, INVALID),
    ("kind", 0, INVALID),
    ("kind", 9, INVALID),
    ("kind", pb.PrepareRequest.REMOVE, INVALID),
    ("clock", 2**64 - 1, INVALID),
    ("more", True, INVALID),
    ("seat.rank", 1, INVALID),
    ("seat.wait_seconds", math.nan, INVALID),
    ("changes.table", "unknown", INVALID),
    ("changes.table", "é" * 100_000, INVALID),
    ("changes.ids", None, INVALID),
    ("changes.ids", pack([0, 0], "INT64"), INVALID),
    ("changes.ids.dtype", pb.Array.FLOAT32, INVALID),
    ("changes.ids.data", b"short", INVALID),
    ("changes.values", None, INVALID),
    ("changes.values", pack([[1, 1, 1]] * 2, "FLOAT32"), INVALID),
    ("changes.values", pack([[1, 1], [1, math.nan]], "FLOAT32"), INVALID),
    ("changes.values", pb.Array(dtype="FLOAT32", shape=[2**63, 0]), INVALID),
    ("changes.counts", pack([1], "UINT32"), INVALID),
    ("changes.state", pack([[1], [1]], "FLOAT32"), INVALID),
    ("changes.lr", -1.0, INVALID),
    ("changes.lr", math.inf, INVALID),
    ("changes.lr", 1e300, INVALID),
    ("changes.momentum", 1.0, INVALID),
]


@pytest.fixture(autouse=True)
def nothing_changes(raw, reader):
    raw.claim()
    before = reader.digest()
    yield
    assert not any(info.HasField("staged") for info in raw.describe())
    assert reader.digest() == before
    step = raw.next_step(IDS)
    raw.prepare(step)
    raw.commit(step)
    assert tallies(reader) == [1]


def test_steps(raw):
    request = raw.next_step(raw.owned(0, IDS)[:2])[0]
    for path, value, code in STEP_FAULTS:
        assert code_of(raw.call, 0, "Prepare", spoiled(request, path, value)) == code, (path, value)
    misrouted = spoiled(request, "header.buckets.start", 256)
    misrouted.header.buckets.stop = 512
    assert code_of(raw.call, 1, "Prepare", misrouted) == INVALID
    assert code_of(raw.call, 0, "PrepareBulk", iter([spoiled(request, "more", True)])) != "OK"


def test_rates_are_checked_also_where_they_play_no_part(raw):
    removal = spoiled(raw.next_step([0])[0], "kind", pb.PrepareRequest.REMOVE)
    removal = spoiled(spoiled(removal, "changes.values", None), "changes.counts", None)
    for fault in [("changes.lr", math.inf), ("changes.momentum", 1.0)]:
        assert code_of(raw.call, 0, "Prepare", spoiled(removal, *fault)) == INVALID, fault


def test_lookups(raw):
    request = raw.lookup_request(1, IDS)
    for path, value, code in [
        ("header.identity", "", MISMATCH),
        ("header.buckets", None, MISMATCH),
        ("missing", 7, INVALID),
        ("tables.name", "unknown", INVALID),
        ("tables.ids", None, INVALID),
        ("tables.ids", pack([0], "INT64"), INVALID),
    ]:
        assert code_of(raw.call, 1, "Lookup", spoiled(request, path, value)) == code, path
    huge = spoiled(raw.lookup_request(0, [0]), "tables.ids", pack([0] * 140_000, "INT64"))
    assert code_of(raw.call, 0, "Lookup", spoiled(huge, "tables.name", "wide")) == INVALID


def test_tables(raw):
    seed = raw.describe()[0].state.seed
    forms = ['"dim": 0', '"dim": "4"', '"dim": 4, "optimizer": 3', '"dim": 4, "colour": 1']
    for text in [
        "{",
        "{}",
        "[1]",
        "[{}]",
        "[" * 10**5,
        *(f'[{{"name": "a", {f}}}]' for f in forms),
    ]:
        request = pb.OpenRequest(identity=raw.identity, seed=seed, tables_json=text)
        assert code_of(raw.call, 0, "Open", request) == INVALID, text[:50]
    assert code_of(raw.call, 0, "Open", pb.OpenRequest(identity="another", seed=seed)) == MISMATCH


def test_restores(raw):
    head = pb.RestoreRequest.Head(header=raw.header(0), state=raw.describe()[0].state)
    head.version.epoch = raw.epoch
    begin, end = pb.RestoreRequest(head=head), pb.RestoreRequest(end=pb.Done())
    ragged = pb.RestoreRequest(chunk=pb.Chunk(table="one", ids=pack([0], "INT64")))
    for stream in (
        [end],
        [begin],
        [begin, begin, end],
        [begin, ragged, end],
        [spoiled(begin, "head.state.step", 5), end],
        [spoiled(begin, "head.state.clock", 2**64 - 1), end],
    ):
        assert code_of(raw.call, 0, "PrepareRestore", iter(stream)) == INVALID, stream


def test_an_abort_cannot_bar_later_writers(raw):
    request = pb.AbortRequest(header=raw.header(0), version=pb.Version(epoch=raw.epoch + 5))
    assert code_of(raw.call, 0, "Abort", request) == INVALID


def test_bytes_that_are_no_message(raw):
    for method in pb.DESCRIPTOR.services_by_name["Shard"].methods:
        call = raw.channels[0].stream_stream(f"/zch.v1.Shard/{method.name}")
        assert code_of(list, call(iter([b"\xff" * 9]), timeout=PATIENCE)) == INVALID, method.name
