"""The RPCs of a step, and of the trainers who take it together."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from zch.core.change import Change, Kind, share_of
from zch.core.schema import Schema
from zch.errors import InvalidInput, OutOfMemory, Unavailable, ZchError
from zch.shard.interface import Step, Version
from zch.shard.merge import merge_parts, squares_by_bucket
from zch.shard.shard import Shard
from zch.transport.grpc import batch_codec, codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.array_codec import BFLOAT16
from zch.transport.grpc.wire import WithRows
from zch_server import by_name
from zch_server.admission import Call
from zch_server.context import Context, NextMessage
from zch_server.holds import Holds
from zch_server.journal.journal import Journal
from zch_server.rendezvous import Met, Rendezvous
from zch_server.validation import check_step

T = TypeVar("T")

_MAX_NOTE_BYTES = 2**16
# What a message or a table's change costs beside its arrays, so that empty ones are bounded too.
_OVERHEAD_BYTES = 512


class _Form(NamedTuple):
    """One of the two ways in which a step comes: as a batch, or by name."""

    head_of: Callable[[Any], Any]  # A message's small fields.
    size_of: Callable[[Any, Any], int]  # From the first head and a message: its bytes, decoded.
    decode: Callable[[Sequence[Any], Schema], Step]


def _batch_bytes(first: pb.StepRequest, piece: WithRows) -> int:
    widened = len(piece.rows) * (2 if first.dtype == BFLOAT16 else 1)
    return widened + int(piece.message.ByteSize()) + _OVERHEAD_BYTES


def _named_bytes(first: pb.PrepareRequest, message: pb.PrepareRequest) -> int:
    widened = sum(c.values.ByteSize() for c in message.changes if c.values.dtype == BFLOAT16)
    return message.ByteSize() + widened + _OVERHEAD_BYTES * (1 + len(message.changes))


_BATCH = _Form(
    lambda piece: piece.message, _batch_bytes, lambda pieces, _: batch_codec.decode_step(pieces)
)
_BY_NAME = _Form(lambda message: message, _named_bytes, by_name.decode_step)


class _Part(NamedTuple):
    """One trainer's part of a step, as it came. It is cut short once it is too large."""

    form: _Form
    head: Any
    messages: list[Any]
    size: int


class StepCalls:
    """A plain method runs on a thread of the pool; a coroutine runs on the event loop."""

    def __init__(self, shard: Shard, context: Context, journal: Journal | None) -> None:
        self._shard, self._context, self._journal = shard, context, journal
        self.rendezvous, self.holds = Rendezvous(context.metrics.waited), Holds()
        self.restored: Version | None = None  # A restore that is prepared, and not yet committed.

    def begin(self) -> None:
        """Once the journal has been replayed."""
        if self._journal is not None and self._journal.last_met is not None:
            self.rendezvous.remember(self._journal.last_met)

    def Claim(self, request: pb.ClaimRequest, call: Call) -> pb.ShardInfo:
        writer = codec.checked_name("writer", request.writer)
        return codec.encode_info(self._shard.claim(self._context.header(request), writer))

    async def PrepareBatch(self, receive: NextMessage, call: Call) -> pb.Done:
        return await self._prepare(await self._received(_BATCH, receive, call))

    async def PrepareBulk(self, receive: NextMessage, call: Call) -> pb.Done:
        return await self._prepare(await self._received(_BY_NAME, receive, call))

    async def Prepare(self, request: pb.PrepareRequest, call: Call) -> pb.Done:
        if request.more:
            raise InvalidInput("Prepare takes a whole step; send a stream to PrepareBulk")
        return await self._prepare(
            _Part(_BY_NAME, request, [request], _named_bytes(request, request))
        )

    async def MeasureBatch(self, receive: NextMessage, call: Call) -> pb.MeasureReply:
        return await self._measure(await self._received(_BATCH, receive, call, measuring=True))

    async def Measure(self, receive: NextMessage, call: Call) -> pb.MeasureReply:
        return await self._measure(await self._received(_BY_NAME, receive, call, measuring=True))

    def Commit(self, request: pb.CommitRequest, call: Call) -> pb.CommitReply:
        header = self._context.header(request)
        rejected = self._shard.commit(header)
        if header.version == self.restored:
            self.restored = None
            self._context.metrics.checkpointed()
        return pb.CommitReply(rejected=rejected)

    def Abort(self, request: pb.AbortRequest, call: Call) -> pb.Done:
        self._shard.abort(self._context.header(request), codec.decode_version(request.version))
        return pb.Done()

    async def Exchange(self, request: pb.ExchangeRequest, call: Call) -> pb.ExchangeReply:
        trainer, wait = codec.decode_seat(request.seat)
        topic, nonce = (
            codec.checked_name("topic", request.topic),
            codec.checked_name("nonce", request.nonce),
        )
        if len(request.note) > _MAX_NOTE_BYTES:
            raise InvalidInput(f"a note has at most {_MAX_NOTE_BYTES:,} bytes")
        topic = f"exchange {topic}"

        def share(parts: list[tuple[str, bytes]]) -> bytes:
            reply = pb.ExchangeReply(notes=[note for _, note in parts]).SerializeToString()
            return self._kept(Met(topic, [nonce for nonce, _ in parts], reply))

        # A retry gets its answer even if the store has moved, as the others may have had theirs.
        if (outcome := self.rendezvous.recall(topic, trainer, nonce)) is None:
            await self._context.in_thread(self._shard.schema, self._context.header(request))
            meet = functools.partial(self._context.in_thread, share)
            outcome = self.rendezvous.attend(
                topic, trainer, nonce, (nonce, request.note), wait, meet
            )
        return pb.ExchangeReply.FromString(await outcome)

    def _kept(self, met: Met) -> bytes:
        if self._journal is not None:
            with contextlib.suppress(ZchError):  # Only a retry after a crash would miss it.
                self._journal.record(met)
        return met.reply

    async def _received(
        self, form: _Form, receive: NextMessage, call: Call, measuring: bool = False
    ) -> _Part:
        messages: list[Any] = []
        size = 0
        while (message := await receive()) is not None:
            messages.append(message)
            head, more = form.head_of(messages[0]), form.head_of(message).more
            if more and len(messages) == 1:  # Take no stranger's stream into memory.
                trainer = codec.decode_seat(head.seat)[0]
                if measuring and self.rendezvous.recall(_topic("measure", head), trainer, None):
                    return _Part(form, head, messages, size)
                await self._context.in_thread(self._shard.schema, self._context.header(head))
            size += (added := form.size_of(head, message))
            if size > self._most_bytes(head):
                # Not raised here: the other trainers must hear of it, rather than wait.
                return _Part(form, head, [], size)
            call.hold(added)
            if not more:
                return _Part(form, head, messages, size)
        raise Unavailable("the step's stream broke off before its end")

    def _most_bytes(self, head: Any) -> int:
        """An equal share each, so that no trainer's part can keep out another's."""
        return self._context.bounds.step_bytes // codec.decode_seat(head.seat)[0].trainers

    async def _prepare(self, part: _Part) -> pb.Done:
        head, shard = part.head, self._shard
        header, version = self._context.header(head), codec.decode_version(head.version)
        # After a restart no rendezvous is on record, and the other trainers may have gone on.
        in_team = head.seat.trainers > 1
        if not (in_team and await self._context.in_thread(shard.has_prepared, header, version)):
            await self.holds.wait()
            await self._merged(
                _topic("prepare", head), part, lambda step, _: shard.prepare(header, step)
            )
        return pb.Done()

    async def _measure(self, part: _Part) -> pb.MeasureReply:
        trainer, topic = codec.decode_seat(part.head.seat)[0], _topic("measure", part.head)

        def squares(step: Step, schema: Schema) -> bytes:
            share, values = step.change.share, step.change.values
            names, buckets = schema.select_numbers(share.tables).by_feature, self._shard.buckets
            found = [0.0] * len(buckets)
            if values is not None:
                found = squares_by_bucket(share, values, [t.name for t in names], buckets)
            reply = pb.MeasureReply(squares=found).SerializeToString()
            return self._kept(Met(topic, [None] * trainer.trainers, reply))

        outcome = self.rendezvous.recall(topic, trainer, None)
        return pb.MeasureReply.FromString(await (outcome or self._merged(topic, part, squares)))

    async def _merged(self, topic: str, part: _Part, act: Callable[[Step, Schema], T]) -> T:
        """Acts once on the step that all trainers' parts make."""
        header, (trainer, wait) = self._context.header(part.head), codec.decode_seat(part.head.seat)

        def checked() -> tuple[Step | OutOfMemory, Schema]:
            schema = self._shard.schema(header)
            return self._checked(part, schema), schema

        def conclude(parts: list[tuple[Step | OutOfMemory, Schema]]) -> T:
            steps = []
            for step, _ in parts:
                if isinstance(step, OutOfMemory):
                    raise step
                steps.append(step)
            # The one that came last has all tables.
            schema = max((schema for _, schema in parts), key=lambda schema: len(schema.tables))
            return act(merge_parts(steps, schema), schema)

        if trainer.trainers == 1:
            return await self._context.in_thread(lambda: conclude([checked()]))
        own = await self._context.in_thread(checked)
        meet = functools.partial(self._context.in_thread, conclude)
        result: T = await self.rendezvous.attend(topic, trainer, None, own, wait, meet)
        return result

    def _checked(self, part: _Part, schema: Schema) -> Step | OutOfMemory:
        """In a team, what is wrong with a part becomes the answer to all."""
        trainer = codec.decode_seat(part.head.seat)[0]
        if part.size > (most := self._most_bytes(part.head)):
            return OutOfMemory(
                f"trainer {trainer.rank}'s part of the step is over the {most:,} bytes that "
                "--max-memory allows it; split the step"
            )
        try:
            step = part.form.decode(part.messages, schema)
            part.messages.clear()
            check_step(step, schema, self._shard.buckets)
        except InvalidInput as error:
            if trainer.trainers == 1:
                raise
            version, nothing = codec.decode_version(part.head.version), Change(share_of({}, schema))
            return Step(Kind.REMOVE, version, None, nothing, trainer, refusal=str(error))
        if (known := self._context.last_lookup) is not None and known.same_as(step.change.share):
            return step._replace(change=step.change._replace(share=known))
        return step


def _topic(call: str, head: Any) -> str:
    return f"{call} {tuple(codec.decode_version(head.version))}"
