"""The RPCs of a step, and of the trainers who take it together."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from zch.core.change import Change, Kind, share_of
from zch.core.schema import Schema
from zch.errors import InvalidInput, OutOfMemory, Unavailable, ZchError
from zch.shard.interface import Step, Version
from zch.shard.merge import Merge, merge_parts, squares_of
from zch.shard.shard import Shard
from zch.transport.grpc import codec
from zch.transport.grpc import shard_pb2 as pb
from zch_server.admission import Call
from zch_server.context import Context, NextMessage
from zch_server.holds import Holds
from zch_server.journal.journal import Journal
from zch_server.parts import BatchPart, NamedPart, Part
from zch_server.rendezvous import Met, Rendezvous

T = TypeVar("T")
# Gives a result early. There is none where that would not pay.
_Give: TypeAlias = Callable[[T], None] | None
_Act: TypeAlias = Callable[[Step, Schema, _Give[T]], T]

_MAX_NOTE_BYTES = 2**16


class StepCalls:
    """A plain method runs on a thread of the pool; a coroutine runs on the event loop."""

    def __init__(self, shard: Shard, context: Context, journal: Journal | None) -> None:
        self._shard, self._context, self._journal = shard, context, journal
        self.rendezvous, self.holds = Rendezvous(context.metrics.waited), Holds()
        self.restored: Version | None = None  # A restore that is prepared, and not yet committed.
        self._run, self._commit = context.scheduler.for_trainer, context.scheduler.for_commit
        # By topic and number of trainers. Each lasts as long as a trainer waits for it.
        self._merges = weakref.WeakValueDictionary[tuple[str, int], Merge]()

    def begin(self) -> None:
        """Once the journal has been replayed."""
        if self._journal is not None and self._journal.last_met is not None:
            self.rendezvous.remember(self._journal.last_met)

    def Claim(self, request: pb.ClaimRequest, call: Call) -> pb.ShardInfo:
        writer = codec.checked_name("writer", request.writer)
        return codec.encode_info(self._shard.claim(self._context.header(request), writer))

    async def PrepareBatch(self, receive: NextMessage, call: Call) -> pb.PrepareReply:
        part = await self._received(BatchPart, receive, call)
        if part.head.commit and self._shard.machine.world_size > 1:
            raise InvalidInput("only a store's one worker can commit a step as it prepares it")
        return await self._prepare(part, part.head.commit)

    async def PrepareBulk(self, receive: NextMessage, call: Call) -> pb.Done:
        await self._prepare(await self._received(NamedPart, receive, call))
        return pb.Done()

    async def Prepare(self, request: pb.PrepareRequest, call: Call) -> pb.Done:
        part = NamedPart(request, self._context)
        if part.add(request):
            raise InvalidInput("Prepare takes a whole step; send a stream to PrepareBulk")
        part.size = part.size_of(request)
        await self._prepare(part)
        return pb.Done()

    async def MeasureBatch(self, receive: NextMessage, call: Call) -> pb.MeasureReply:
        return await self._measure(await self._received(BatchPart, receive, call, measuring=True))

    async def Measure(self, receive: NextMessage, call: Call) -> pb.MeasureReply:
        return await self._measure(await self._received(NamedPart, receive, call, measuring=True))

    async def Commit(self, request: pb.CommitRequest, call: Call) -> pb.CommitReply:
        header = self._context.header(request)
        commit = functools.partial(self._shard.commit, header)
        rejected = await self._commit(commit, self._shard.machine.work_of_commit())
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
        self,
        form: Callable[[Any, Context], Part],
        receive: NextMessage,
        call: Call,
        measuring: bool = False,
    ) -> Part:
        part = form(message := await _next(receive), self._context)
        if part.head.more:
            if measuring and self.rendezvous.recall(_topic("measure", part), part.trainer, None):
                return part
            # Take no stranger's stream into memory.
            await self._run(functools.partial(self._shard.schema, part.header), 0, writes=False)
        while True:
            part.size += (added := part.size_of(message))
            if part.size > part.most_bytes:
                return part  # Not raised here: the other trainers must hear of it.
            call.hold(added)
            # On threads, several trainers' pieces are copied side by side.
            floats = added // 4 if part.trainer.trainers > 1 else 0
            if not await self._run(functools.partial(part.add, message), floats, writes=False):
                return part
            message = await _next(receive)

    async def _prepare(self, part: Part, commits: bool = False) -> pb.PrepareReply:
        shard, header = self._shard, part.header

        def prepare(step: Step, _: Schema, give: _Give[pb.PrepareReply]) -> pb.PrepareReply:
            shard.prepare(header, step)
            if not commits:
                return pb.PrepareReply()
            announce = None if give is None else lambda rejected: give(_committed(rejected))
            try:
                return _committed(shard.commit(header._replace(version=step.version), announce))
            except ZchError:  # The step is prepared, so it must not look refused.
                return pb.PrepareReply()

        # After a restart no rendezvous is on record, and the other trainers may have gone on.
        has_prepared = functools.partial(shard.has_prepared, header, part.version)
        if part.trainer.trainers > 1 and await self._run(has_prepared, 0, writes=False):
            return pb.PrepareReply()
        await self.holds.wait()
        return await self._merged("prepare", part, prepare)

    async def _measure(self, part: Part) -> pb.MeasureReply:
        trainer, topic = part.trainer, _topic("measure", part)

        def squares(step: Step, schema: Schema, _: object) -> bytes:
            found = squares_of(step.change, schema, self._shard.buckets)
            reply = pb.MeasureReply(squares=found).SerializeToString()
            return self._kept(Met(topic, [None] * trainer.trainers, reply))

        outcome = self.rendezvous.recall(topic, trainer, None)
        return pb.MeasureReply.FromString(await (outcome or self._merged("measure", part, squares)))

    async def _merged(self, action: str, part: Part, act: _Act[T]) -> T:
        """Acts once on the step that all trainers' parts make."""
        work_of = functools.partial(self._shard.machine.work_of, part.head.kind)
        if (trainer := part.trainer).trainers == 1:
            return await self._commit(
                lambda give: _conclude([self._checked(part)], None, act, give), work_of(part.floats)
            )
        topic = _topic(action, part)
        merge = self._merges.setdefault((topic, trainer.trainers), Merge())
        own = await self._run(lambda: self._checked(part), part.floats, writes=False)
        if isinstance(own.step, Step) and (floats := merge.offer(own.step)) is not None:
            await self._run(merge.advance, floats, writes=False)

        async def meet(parts: list[_Checked]) -> T:
            floats = work_of(sum(part.floats for part in parts))
            return await self._commit(functools.partial(_conclude, parts, merge, act), floats)

        result: T = await self.rendezvous.attend(topic, trainer, None, own, part.wait_seconds, meet)
        return result

    def _checked(self, part: Part) -> "_Checked":
        """In a team, what is wrong with a part becomes the answer to all."""
        schema, trainer = self._shard.schema(part.header), part.trainer
        if part.size > part.most_bytes:
            error = OutOfMemory(
                f"trainer {trainer.rank}'s part of the step is over the {part.most_bytes:,} bytes "
                "that --max-memory allows it; split the step"
            )
            return _Checked(error, schema, 0)
        try:
            step = part.checked(schema)
        except InvalidInput as error:
            if trainer.trainers == 1:
                raise
            nothing = Change(share_of({}, schema))
            step = Step(Kind.REMOVE, part.version, None, nothing, trainer, refusal=str(error))
        known = self._context.last_lookup
        if trainer.trainers == 1 and known is not None and known.same_as(step.change.share):
            step = step._replace(change=step.change._replace(share=known))
        return _Checked(step, schema, part.floats)


class _Checked(NamedTuple):
    step: Step | OutOfMemory
    schema: Schema
    floats: float


def _conclude(parts: list[_Checked], merge: Merge | None, act: _Act[T], give: _Give[T]) -> T:
    steps = []
    for part in parts:
        if isinstance(part.step, OutOfMemory):
            raise part.step
        steps.append(part.step)
    # The one that came last has all tables.
    schema = max((part.schema for part in parts), key=lambda schema: len(schema.tables))
    return act(merge_parts(steps, schema, merge), schema, give)


def _committed(rejected: Mapping[str, int]) -> pb.PrepareReply:
    return pb.PrepareReply(committed=True, rejected=rejected)


async def _next(receive: NextMessage) -> Any:
    if (message := await receive()) is None:
        raise Unavailable("the step's stream broke off before its end")
    return message


def _topic(action: str, part: Part) -> str:
    return f"{action} {tuple(part.version)}"
