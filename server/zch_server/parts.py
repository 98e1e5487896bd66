"""One trainer's part of a step as it arrives: as a batch, or by name."""

import abc
import math
from typing import Any

from zch.core.native import core
from zch.core.schema import Schema
from zch.shard.interface import Step
from zch.transport.grpc import codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.array_codec import BFLOAT16
from zch.transport.grpc.step_codec import IncomingStep
from zch.transport.grpc.wire import WithRows
from zch_server import by_name
from zch_server.context import Context
from zch_server.validation import check_step

# What a message or a table's change costs beside its arrays, so that empty ones are bounded too.
_OVERHEAD_BYTES = 512


class Part(abc.ABC):
    """Its methods take the messages of its own RPCs."""

    floats: float  # Of its rows, if that is known before it is decoded.

    def __init__(self, head: Any, context: Context) -> None:
        """`head` has the first message's small fields."""
        self.head, self.header, self._buckets = head, context.header(head), context.buckets
        self.version = codec.decode_version(head.version)
        self.trainer, self.wait_seconds = codec.decode_seat(head.seat)
        # An equal share each, so that no trainer's part can keep out another's.
        self.most_bytes = context.bounds.step_bytes // self.trainer.trainers
        self.size = 0

    @abc.abstractmethod
    def size_of(self, message: Any) -> int:
        """The bytes that it takes once it is decoded."""

    @abc.abstractmethod
    def add(self, message: Any) -> bool:
        """Returns whether more are to come."""

    @abc.abstractmethod
    def checked(self, schema: Schema) -> Step:
        """Once only. Raises InvalidInput."""


class BatchPart(Part):
    def __init__(self, first: WithRows, context: Context) -> None:
        super().__init__(head := first.message, context)
        shared = context.regions.arrays(head.region) if head.HasField("region") else None
        # Several trainers' rows are added up on the host, before any goes to the engine.
        new_collector = context.new_collector if self.trainer.trainers == 1 else core.RowCollector
        self._step = IncomingStep(head, self.most_bytes // 4, shared, new_collector)
        # These have no message, so they count with the first.
        self._uncounted = 0 if shared is None else len(shared.ids) + len(shared.counts)
        self.floats = self._step.floats + len(head.batch.ids) + self._uncounted

    def size_of(self, message: WithRows) -> int:
        rows = len(message.rows) + message.message.shared_bytes
        others = message.message.ByteSize() + (0 if self.size else self._uncounted)
        return int(rows * (2 if self.head.dtype == BFLOAT16 else 1) + others + _OVERHEAD_BYTES)

    def add(self, message: WithRows) -> bool:
        self._step.add(message)
        return bool(message.message.more)

    def checked(self, schema: Schema) -> Step:
        step = self._step.decoded()
        check_step(step, schema, self._buckets, self._step.are_rows_finite)
        return step


class NamedPart(Part):
    floats = math.inf

    def __init__(self, first: pb.PrepareRequest, context: Context) -> None:
        super().__init__(first, context)
        self._messages: list[pb.PrepareRequest] = []

    def size_of(self, message: pb.PrepareRequest) -> int:
        widened = sum(c.values.ByteSize() for c in message.changes if c.values.dtype == BFLOAT16)
        return message.ByteSize() + widened + _OVERHEAD_BYTES * (1 + len(message.changes))

    def add(self, message: pb.PrepareRequest) -> bool:
        self._messages.append(message)
        return message.more

    def checked(self, schema: Schema) -> Step:
        messages, self._messages = self._messages, []
        step = by_name.decode_step(messages, schema)
        values = step.change.values
        check_step(step, schema, self._buckets, values is None or core.all_finite(values.flat()))
        return step
