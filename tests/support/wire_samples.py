"""A small message of each kind that carries rows, as zch writes it."""

import numpy as np

import zch
from zch.core.change import Kind, TableChange, join_tables
from zch.core.rows import Found, HostRows, Missing
from zch.core.schema import Schema
from zch.shard.interface import LookupReply, Step, Version
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.lookup_codec import encode_reply
from zch.transport.grpc.step_codec import OutgoingStep

ROWS = np.arange(15, dtype=np.float32).reshape(5, 3)
SCHEMA = Schema({name: zch.Table(name, 3) for name in "ab"}, 0)
_CHANGES = {"a": TableChange(np.arange(2), ROWS[:2]), "b": TableChange(np.arange(3), ROWS[2:])}
STEP = Step(Kind.ASSIGN, Version(1, 2, 3), 7, join_tables(Kind.ASSIGN, _CHANGES, SCHEMA))
REPLY = LookupReply(Version(1, 2, 3), Found(HostRows(ROWS.ravel()), np.ones(5, bool)))

SHARE = STEP.change.share


def as_messages(header, step, dtype, piece_bytes=2**20):
    return list(OutgoingStep(header, step, dtype).pieces(0, None, piece_bytes))


# By their kind of message.
SAMPLES = {
    pb.BatchLookupReply: next(encode_reply(REPLY, SHARE, Missing.ZEROS, pb.Array.FLOAT32)),
    pb.StepRequest: as_messages(pb.Header(), STEP, pb.Array.FLOAT32)[0],
}
