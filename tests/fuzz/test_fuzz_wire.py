"""Our way around protobuf's copies must agree with the library, on any bytes."""

import numpy as np
import pytest
from fuzz_support import run_rounds
from google.protobuf.message import DecodeError
from mutations import mutate_bytes

from zch.shard.interface import Change, Found, Kind, Lookup, Step, Version
from zch.transport.grpc import array_codec, codec, wire
from zch.transport.grpc import shard_pb2 as pb

SIZES = {"a": 9, "small": 1, "another": 12}
ROWS = {name: np.arange(3 * n, dtype=np.float32).reshape(n, 3) for name, n in SIZES.items()}


@pytest.fixture(autouse=True)
def small_rows_count_as_large(monkeypatch):
    """So that most damage falls on the framing."""
    for module in (wire, array_codec):
        monkeypatch.setattr(module, "LEAST_SPARED_BYTES", 64)


def reply():
    tables = {name: Found(rows, np.ones(len(rows), bool)) for name, rows in ROWS.items()}
    return codec.encode_lookup(Lookup(Version(1, 2, 3), tables), pb.Array.FLOAT32)


def request():
    changes = {name: Change(np.arange(len(rows)), rows, lr=0.5) for name, rows in ROWS.items()}
    (message,) = codec.encode_step(
        pb.Header(), Step(Kind.ASSIGN, Version(1, 2, 3), 7, changes), 1, 9999
    )
    return message


KINDS = pytest.mark.parametrize(
    ("make", "kind", "items", "rows"),
    [(reply, pb.LookupReply, "tables", "rows"), (request, pb.PrepareRequest, "changes", "values")],
)


@KINDS
def test_the_library_reads_what_we_write(make, kind, items, rows):
    sent = make().SerializeToString()
    data = [getattr(item, rows).data for item in getattr(kind.FromString(sent), items)]
    assert data == [array.tobytes() for array in ROWS.values()]
    spared = wire.spared_of(wire.parsed(kind, sent))
    assert sorted(spared) == [0, 2]
    for view in spared.values():
        assert view.obj is sent and np.frombuffer(view, np.float32).flags.aligned


@KINDS
def test_we_read_what_the_library_reads(make, kind, items, rows):
    def outcome(parse, data):
        try:
            message = parse(data)
        except DecodeError:
            return None
        for number, view in wire.spared_of(message).items():
            getattr(getattr(message, items)[number], rows).data = bytes(view)
        for item in getattr(message, items):
            if item.HasField(rows):
                getattr(item, rows).ClearField("padding")
        return getattr(message, "message", message).SerializeToString()

    def play(random):
        for _ in range(40):
            data = mutate_bytes(random, make().SerializeToString())
            assert outcome(lambda d: wire.parsed(kind, d), data) == outcome(kind.FromString, data)

    run_rounds(f"wire {items}", play)
