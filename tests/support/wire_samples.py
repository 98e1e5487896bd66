"""A small message of each kind that carries rows, as zch writes it."""

import numpy as np

import zch
from zch.core.change import Kind, TableChange, join_tables
from zch.core.rows import Found, HostRows
from zch.core.schema import Schema
from zch.shard.interface import LookupReply, Step, Version
from zch.transport.grpc import batch_codec
from zch.transport.grpc import shard_pb2 as pb

ROWS = np.arange(15, dtype=np.float32).reshape(5, 3)
SCHEMA = Schema({name: zch.Table(name, 3) for name in "ab"}, 0)
_CHANGES = {"a": TableChange(np.arange(2), ROWS[:2]), "b": TableChange(np.arange(3), ROWS[2:])}
STEP = Step(Kind.ASSIGN, Version(1, 2, 3), 7, join_tables(Kind.ASSIGN, _CHANGES, SCHEMA))
_REPLY = LookupReply(Version(1, 2, 3), Found(HostRows(ROWS.ravel()), np.ones(5, bool)))

SAMPLES = {
    "reply": batch_codec.encode_lookup_reply(_REPLY, pb.Array.FLOAT32),
    "step": next(batch_codec.encode_step(pb.Header(), STEP, 1, pb.Array.FLOAT32, 9999)),
}
