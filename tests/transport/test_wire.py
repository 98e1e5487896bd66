"""The framing of messages with rows, and the batches in them."""

import numpy as np
import pytest
from wire_samples import ROWS, SAMPLES, STEP

import zch
from zch import limits
from zch.core.rows import Missing
from zch.transport.grpc import batch_codec, wire
from zch.transport.grpc import shard_pb2 as pb


@pytest.mark.parametrize("name", SAMPLES)
def test_the_library_reads_what_we_write(name):
    kind, sent = type(SAMPLES[name].message), SAMPLES[name].SerializeToString()
    assert kind.FromString(sent).rows == ROWS.tobytes()
    message, rows = wire.parsed(kind, sent)
    assert message == SAMPLES[name].message
    assert rows.obj is sent and np.frombuffer(rows, np.float32).flags.aligned


@pytest.mark.parametrize("name", SAMPLES)
def test_we_read_what_the_library_writes_and_count_its_rows_once(name):
    kind = type(SAMPLES[name].message)
    theirs = kind(rows=ROWS.tobytes())
    theirs.MergeFrom(SAMPLES[name].message)
    assert wire.parsed(kind, theirs.SerializeToString()) == (SAMPLES[name].message, ROWS.tobytes())


@pytest.mark.parametrize("chunk_bytes", [1, 7, 64])
def test_a_stream_may_cut_a_step_anywhere(chunk_bytes, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", chunk_bytes)
    sent = batch_codec.encode_step(pb.Header(), STEP, 1, pb.Array.BFLOAT16, 0)
    pieces = [wire.parsed(pb.StepRequest, piece.SerializeToString()) for piece in sent]
    assert [piece.message.more for piece in pieces] == [True] * (len(pieces) - 1) + [False]
    step = batch_codec.decode_step(pieces)
    assert len(pieces) > 1 and step._replace(change=None) == STEP._replace(change=None)
    assert step.change.share.same_as(STEP.change.share)
    assert step.change.values.flat().tobytes() == ROWS.tobytes()


@pytest.mark.parametrize(("rows", "found"), [(56, 5), (61, 5), (60, 4)])
def test_a_reply_of_the_wrong_size_is_not_blamed_on_the_caller(rows, found):
    reply = wire.WithRows(pb.BatchLookupReply(found=bytes(found)), bytes(rows))
    with pytest.raises(zch.ZchError, match="does not fit the lookup") as caught:
        batch_codec.decode_lookup_reply(reply, STEP.change.share, Missing.ZEROS, pb.Array.FLOAT32)
    assert not isinstance(caught.value, zch.InvalidInput)
