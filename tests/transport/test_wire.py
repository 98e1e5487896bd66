"""The framing of messages with rows, and the batches in them."""

import numpy as np
import pytest
from wire_samples import REPLY, ROWS, SAMPLES, SHARE, STEP, as_messages

import zch
from zch.core.native import core
from zch.core.rows import Missing
from zch.transport.grpc import lookup_codec, wire
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.step_codec import IncomingStep

DTYPES = pb.Array.FLOAT32, pb.Array.BFLOAT16


def received(kind, messages):
    return [wire.parsed(kind, message.SerializeToString()) for message in messages]


@pytest.mark.parametrize("kind", SAMPLES)
def test_the_library_reads_what_we_write(kind):
    theirs = kind.FromString(sent := SAMPLES[kind].SerializeToString())
    message, rows = wire.parsed(kind, sent)
    assert theirs.rows == rows == ROWS.tobytes()
    assert rows.obj is sent and np.frombuffer(rows, np.float32).flags.aligned
    theirs.ClearField("rows")
    theirs.ClearField("padding")
    assert message == theirs


@pytest.mark.parametrize("kind", SAMPLES)
def test_we_read_what_the_library_writes_and_count_its_rows_once(kind):
    ((message, _),) = received(kind, [SAMPLES[kind]])
    theirs = kind(rows=ROWS.tobytes())
    theirs.MergeFrom(message)
    assert wire.parsed(kind, theirs.SerializeToString()) == (message, ROWS.tobytes())


@pytest.mark.parametrize("piece_bytes", [1, 7, 30])
def test_a_step_in_pieces_of_any_size(piece_bytes):
    pieces = received(pb.StepRequest, as_messages(pb.Header(), STEP, DTYPES[1], piece_bytes))
    assert [piece.message.more for piece in pieces] == [True] * (len(pieces) - 1) + [False]
    incoming = IncomingStep(pieces[0].message, ROWS.size, None, core.RowCollector)
    for piece in pieces:
        incoming.add(piece)
    step = incoming.decoded()
    assert len(pieces) > 1 and step._replace(change=None) == STEP._replace(change=None)
    assert step.change.share.same_as(SHARE)
    assert step.change.values.flat().tobytes() == ROWS.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("piece_bytes", [1, 25, 60])
def test_a_reply_in_pieces_of_whole_rows(dtype, piece_bytes):
    sent = lookup_codec.encode_reply(REPLY, SHARE, Missing.ZEROS, dtype, None, piece_bytes)
    pieces, placed = received(pb.BatchLookupReply, sent), {}
    reply = lookup_codec.decode_reply(iter(pieces), SHARE, Missing.ZEROS, dtype)
    assert reply.version == REPLY.version and reply.found.rows.flat().tobytes() == ROWS.tobytes()
    lookup_codec.decode_reply(iter(pieces), SHARE, Missing.ZEROS, dtype, None, placed.__setitem__)
    assert all(rows[0] == first and first % 3 == 0 for first, rows in placed.items())
    assert np.concatenate(list(placed.values())).tobytes() == ROWS.tobytes()


@pytest.mark.parametrize("place", [None, lambda first, rows: None])
@pytest.mark.parametrize(
    ("rows", "found"), [([56], 5), ([61], 5), ([60], 4), ([60, 12], 5), ([24, 24], 5), ([], 5)]
)
def test_a_reply_of_the_wrong_size_is_not_blamed_on_the_caller(rows, found, place):
    pieces = (wire.WithRows(pb.BatchLookupReply(found=bytes(found)), bytes(n)) for n in rows)
    with pytest.raises(zch.ZchError, match="does not fit the lookup") as caught:
        lookup_codec.decode_reply(pieces, SHARE, Missing.ZEROS, DTYPES[0], None, place)
    assert not isinstance(caught.value, zch.InvalidInput)
