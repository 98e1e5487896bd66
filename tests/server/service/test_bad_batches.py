"""A bad request that holds a Batch is refused with its cause, and changes nothing."""

import math

import grpc
import pytest
from raw_client import RawBatchClient, batch_of, code_of, flat, spoiled
from service_helpers import IDS, tallies

from zch import limits
from zch.transport.grpc import shard_pb2 as pb

# Rank 0 of 3 owns IDs 0 and 1, and not 2.
OWN, STRAY = [0, 1], 2
BATCH_FAULTS = [
    ("header", None, "no header"),
    ("batch.tables", b"short", "tables must be whole items of 8 bytes"),
    ("batch.tables", bytes(8), "no table number 0x0000000000000000"),
    ("batch.tables", bytes(8 * (limits.MAX_TABLES + 1)), "more than 10,000 tables"),
    ("batch.dims", None, "a dim per table"),
    ("batch.dims", flat([0], "<u4"), "a dim per table"),
    ("batch.dims", flat([2**32 - 1], "<u4"), "a dim per table"),
    ("batch.sizes", None, "a size per table"),
    ("batch.sizes", flat([1], "<u4"), "add up to the IDs"),
    ("batch.sizes", flat([2**32 - 1], "<u4"), "add up to the IDs"),
    ("batch.ids", None, "add up to the IDs"),
    ("batch.ids", b"short", "ids must be whole items"),
    ("batch", batch_of(("tally", 2, [0, STRAY])), f"'tally': ID {STRAY} is in bucket"),
    ("batch", batch_of(("tally", 2, [0]), ("tally", 2, [1])), "named twice"),
    ("batch", batch_of(("one", 2, OWN)), "'one' has dim 1, not 2"),
    ("dtype", pb.Array.INT64, "FLOAT32 or BFLOAT16"),
]
UPDATE_FAULTS = [
    ("kind", 0, "kind"),
    ("kind", 9, "kind"),
    ("kind", pb.PrepareRequest.REMOVE, "rows must be 0 items"),
    ("kind", pb.PrepareRequest.ASSIGN, "counts must be 0 items"),
    ("version.step", 2**64 - 1, "out of range"),
    ("clock", 2**64 - 1, "clock"),
    ("seat.rank", 1, "rank"),
    ("seat.wait_seconds", math.nan, "wait_seconds"),
    ("batch.ids", flat([0, 0], "<i8"), "'tally': an ID is repeated"),
    ("rows", None, "rows must be 4 items"),
    ("rows", flat([1] * 5, "<f4"), "rows must be 4 items"),
    ("rows", flat([1, 1, 1, math.nan], "<f4"), "'tally': values hold NaN"),
    ("dtype", pb.Array.BFLOAT16, "rows must be 4 items of 2 bytes"),
    ("counts", None, "counts must be 2 items"),
    ("lr", None, "lr must be 1 items"),
    *(("lr", flat([lr], "<f8"), "'tally': lr") for lr in (-1, math.inf, math.nan, 1e300)),
    ("momentum", None, "momentum must be 1 items"),
    *(("momentum", flat([m], "<f8"), "'tally': momentum") for m in (-1, 1, math.nan)),
    ("state_dims", flat([1], "<u4"), "state_dims must be 0 items"),
    ("state", bytes(8), "state must be 0 items"),
]
ASSIGN_FAULTS = [
    ("rows", flat([1, math.inf], "<f4"), "'one': values hold NaN or infinity"),
    ("lr", flat([1], "<f8"), "lr must be 0 items"),
    ("state_dims", None, "state must be 0 items"),
    ("state_dims", flat([1, 1], "<u4"), "state_dims must be 1 items"),
    ("state_dims", flat([2**32 - 1], "<u4"), "state must be 8,589,934,590 items"),
    ("state", None, "state must be 2 items"),
    ("state", flat([1, math.nan], "<f4"), "'one': values hold NaN"),
    ("state", flat([1, -1], "<f4"), "'one': state holds a negative"),
    ("batch", batch_of(("tally", 2, [0])), "state must be 1 items"),
]
MISMATCHES = [
    ("header.identity", "another"),
    ("header.buckets.stop", 768),
    ("header.version.epoch", 10**9),
]


@pytest.fixture
def raw(addresses, closing, reader):
    client = closing(RawBatchClient(addresses))
    client.claim()
    assert client.owned(0, [*OWN, STRAY]) == OWN
    before = reader.digest()
    yield client
    assert not any(info.HasField("staged") for info in client.describe())
    assert reader.digest() == before
    step = client.next_step(IDS)
    client.prepare(step)
    client.commit(step)
    assert tallies(reader) == [1]


def check_refused(raw, method, request, cause):
    with pytest.raises(grpc.RpcError) as caught:
        raw.call(0, method, request if method == "LookupBatch" else iter([request]))
    assert (caught.value.code().name, cause) == ("INVALID_ARGUMENT", cause)
    assert cause in caught.value.details()


def test_lookups(raw):
    request = raw.lookup_request(0, OWN)
    for path, value, cause in [
        *BATCH_FAULTS,
        ("missing", 7, "missing"),
        ("batch", batch_of(("wide", 2049, [0] * 140_000)), "split the batch"),
    ]:
        check_refused(raw, "LookupBatch", spoiled(request, path, value), cause)
    for fault in MISMATCHES:
        assert (
            code_of(raw.call, 0, "LookupBatch", spoiled(request, *fault)) == "FAILED_PRECONDITION"
        )


@pytest.mark.parametrize("method", ["PrepareBatch", "MeasureBatch"])
def test_updates(raw, method):
    request = raw.next_step(OWN)[0]
    for path, value, cause in BATCH_FAULTS + UPDATE_FAULTS:
        check_refused(raw, method, spoiled(request, path, value), cause)
    for fault in [*MISMATCHES, ("header.epoch", 10**9)]:
        stream = iter([spoiled(request, *fault)])
        assert code_of(raw.call, 0, method, stream) == "FAILED_PRECONDITION", fault
    for stream in ([], [spoiled(request, "more", True)]):
        assert code_of(raw.call, 0, method, iter(stream)) == "UNAVAILABLE"


def test_assignments(raw):
    request = pb.StepRequest(
        header=raw.header(0),
        version=raw.next_version(),
        kind="ASSIGN",
        batch=batch_of(("one", 1, OWN)),
        rows=flat([1, 1], "<f4"),
        state_dims=flat([1], "<u4"),
        state=flat([1, 1], "<f4"),
    )
    for path, value, cause in ASSIGN_FAULTS:
        check_refused(raw, "PrepareBatch", spoiled(request, path, value), cause)
    request.state_dims, request.state = flat([2], "<u4"), flat([1] * 4, "<f4")
    check_refused(raw, "PrepareBatch", request, "'one': its state has width 1, not 2")
