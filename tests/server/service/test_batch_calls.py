"""The calls that take a Batch, from a client that is written from shard.proto alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from raw_client import RawBatchClient, RawClient, batch_of, cut, flat, unpack
from service_helpers import IDS, TABLES, tallies

from zch.transport.grpc import shard_pb2 as pb

# In no order that zch's own client would choose.
DIMS = {"three": 3, "wide": 2049, "tally": 2, "one": 1}
RATES = {table.name: table.optimizer.lr for table in TABLES}
SOME = {"three": IDS[:40], "wide": IDS[:9], "tally": IDS[:0], "one": IDS.flip(0)}


@pytest.fixture
def raw(addresses, closing):
    client = closing(RawBatchClient(addresses))
    client.claim()
    return client


def random_rows(dims=DIMS):
    random = torch.Generator().manual_seed(0)
    return {name: torch.randn(len(SOME[name]), dim, generator=random) for name, dim in dims.items()}


def share(raw, rank, ids):
    return batch_of(*((name, DIMS[name], raw.owned(rank, own)) for name, own in ids.items()))


def own_rows(raw, rank, rows, ids=SOME):
    """The lines of this worker's IDs, end to end."""
    parts = (
        rows[n][torch.isin(ids[n], torch.tensor(raw.owned(rank, ids[n])).long())] for n in rows
    )
    return b"".join(part.flatten().view(torch.uint8).numpy().tobytes() for part in parts)


def step(raw, kind, rows=None, **fields):
    version, requests = raw.next_version(), []
    for rank in raw.ranks:
        request = pb.StepRequest(
            header=raw.header(rank), version=version, kind=kind, batch=share(raw, rank, SOME)
        )
        request.MergeFrom(pb.StepRequest(rows=rows and own_rows(raw, rank, rows), **fields))
        if kind == "UPDATE":
            request.counts = flat([1] * (len(request.batch.ids) // 8), "<u4")
            request.lr = flat([RATES[name] for name in DIMS], "<f8")
            request.momentum = flat([0.9, 0, 0, 0], "<f8")
        requests.append(request)
    return requests


def stream_of(request, count):
    """It cuts the rows within a row, and the other arrays also within an item."""
    arrays = request.batch.ids, request.rows, request.counts, request.state
    for n in range(count):
        piece = pb.StepRequest() if n else pb.StepRequest.FromString(request.SerializeToString())
        parts = (cut(a, n, count, unit) for a, unit in zip(arrays, (1, 4, 1, 1), strict=True))
        piece.batch.ids, piece.rows, piece.counts, piece.state = parts
        piece.more = n + 1 < count
        yield piece


def take(raw, requests, messages=1):
    for rank in raw.ranks:
        raw.call(rank, "PrepareBatch", stream_of(requests[rank], messages))
    raw.commit(requests)


@pytest.mark.parametrize("messages", [1, 7])
@pytest.mark.parametrize("dtype", ["FLOAT32", "BFLOAT16"])
def test_updates_give_the_embedded_bits(raw, reader, embedded, dtype, messages):
    rows = {name: own.to(getattr(torch, dtype.lower())) for name, own in random_rows().items()}
    for _ in range(2):
        take(raw, step(raw, "UPDATE", rows, dtype=dtype), messages)
        embedded.update({name: (SOME[name], rows[name].float()) for name in DIMS})
    assert reader.digest() == embedded.digest()


@pytest.mark.parametrize("messages", [1, 7])
def test_one_step_assigns_or_removes_in_several_tables(raw, reader, messages):
    rows, state = random_rows(), {"three": random_rows({"three": 6})["three"].abs()}
    requests = step(raw, "ASSIGN", rows, state_dims=flat([6, 0, 0, 0], "<u4"))
    for rank, request in enumerate(requests):
        request.state = own_rows(raw, rank, state)
    take(raw, requests, messages)
    found = reader.lookup(SOME)
    assert all(torch.equal(found[name], rows[name]) for name in DIMS)
    held = {}
    for rank in raw.ranks:
        for reply in raw.call(rank, "Dump", pb.DumpRequest(header=raw.header(rank))):
            if reply.chunk.table == "three" and reply.chunk.HasField("ids"):
                ids, lines = unpack(reply.chunk.ids).tolist(), unpack(reply.chunk.state).tolist()
                held |= zip(ids, lines, strict=True)
    assert [held[id_] for id_ in SOME["three"].tolist()] == state["three"].tolist()

    take(raw, step(raw, "REMOVE"), messages)
    assert not any(stats.rows for stats in reader.stats().values())


@pytest.mark.parametrize("dtype", ["FLOAT32", "BFLOAT16"])
@pytest.mark.parametrize("missing", ["INITIAL", "ZEROS", "NO_ROWS"])
def test_lookups_give_the_embedded_bits(raw, embedded, missing, dtype):
    rows = random_rows()
    take(raw, step(raw, "UPDATE", rows))
    embedded.update({name: (SOME[name], rows[name]) for name in DIMS})
    ids = {name: torch.cat([IDS[30:50], IDS[:35]]) for name in DIMS}
    expected = embedded.lookup(ids, missing="zeros" if missing == "ZEROS" else "initial")
    expected = {name: expected[name].to(getattr(torch, dtype.lower())) for name in DIMS}
    found = {name: embedded.contains(name, ids[name]) for name in DIMS}
    for rank in raw.ranks:
        request = pb.BatchLookupRequest(
            header=raw.header(rank), batch=share(raw, rank, ids), missing=missing, dtype=dtype
        )
        reply = raw.call(rank, "LookupBatch", request)
        assert reply.version == raw.version
        assert reply.found == own_rows(raw, rank, found, ids)
        assert reply.rows == (b"" if missing == "NO_ROWS" else own_rows(raw, rank, expected, ids))


def test_a_batch_may_name_no_table(raw, reader):
    version = raw.next_version()
    headers = [raw.header(rank) for rank in raw.ranks]
    take(raw, [pb.StepRequest(header=h, version=version, kind="UPDATE") for h in headers])
    reply = raw.call(0, "LookupBatch", pb.BatchLookupRequest(header=raw.header(0)))
    assert (reply.version, reply.rows, reply.found, reader.step) == (version, b"", b"", 1)


def test_a_step_does_not_trust_slots_from_before_a_removal(raw, reader):
    """A worker keeps the slots of its last lookup for a step of the same IDs."""
    take(raw, raw.next_step(IDS))
    for rank in raw.ranks:
        raw.call(rank, "LookupBatch", raw.lookup_request(rank, IDS))
    removal = raw.next_step(IDS[::2])
    for request in removal:
        request.kind = "REMOVE"
        request.rows = request.counts = request.lr = request.momentum = b""
    take(raw, removal)
    take(raw, raw.next_step(IDS))
    assert reader.export("tally")[0].numel() == len(IDS)
    assert reader.lookup({"tally": IDS})["tally"][:, 0].tolist() == [1, 2] * 101 + [1]


def test_trainers_of_both_kinds_share_a_measure_and_a_step(raw, reader, addresses, closing):
    by_name = closing(RawClient(addresses))
    by_name.epoch = raw.epoch

    def together(*methods):
        parts = raw.next_step(IDS), by_name.next_step(IDS)

        def send(trainer, rank):
            request = parts[trainer][rank]
            request.seat.MergeFrom(pb.Seat(rank=trainer, trainers=2, wait_seconds=60))
            return raw.call(rank, methods[trainer], iter([request]))

        with ThreadPoolExecutor(2) as pool:
            return parts[0], [list(pool.map(send, (0, 1), (rank, rank))) for rank in raw.ranks]

    _, replies = together("MeasureBatch", "Measure")
    assert all(first == second for first, second in replies)
    assert np.sum([first.squares for first, _ in replies]) == 2 * len(IDS)
    assert not any(info.HasField("staged") for info in raw.describe())
    raw.commit(together("PrepareBatch", "PrepareBulk")[0])
    assert tallies(reader) == [1]
