"""The RPCs: decode, validate, call the shard, encode. Heavy work leaves the event loop."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from zch import limits
from zch.core.records import Chunk
from zch.errors import InvalidInput, OutOfMemory, OutOfStep, Unavailable, ZchError
from zch.shard.interface import Change, Header, Kind, Selection, Step, Stream, Version
from zch.shard.merge import measure, merge_parts
from zch.shard.replica import Replica
from zch.shard.served import ServedShard
from zch.shard.validation import check_lookup, check_step
from zch.transport.grpc import codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.status import Forbidden
from zch_server.admission import Bounds, Call, Lanes
from zch_server.holds import Holds
from zch_server.journal.journal import Journal
from zch_server.metrics import Metrics
from zch_server.rendezvous import Met, Rendezvous

T = TypeVar("T")
# Gives the next message of a client's stream, or None after the last.
Receive = Callable[[], Awaitable[Any]]
# Decodes a step's changes, on whichever thread calls it.
Changes = Callable[[], list[tuple[str, Change]]]

_THREADS = 4
_MAX_NOTE_BYTES = 2**16
# What a decoded change costs beside its arrays, so that a stream of empty ones is bounded too.
_CHANGE_OVERHEAD_BYTES = 512


class ShardService:
    """A plain method runs on a thread of `pool`; a coroutine runs on the event loop."""

    def __init__(self, shard: ServedShard, bounds: Bounds, journal: Journal | None = None) -> None:
        self.ready = False
        self.is_replica = isinstance(shard, Replica)
        self.lanes = Lanes(bounds)
        self.metrics = Metrics(shard, self.lanes, journal)
        self.pool = ThreadPoolExecutor(_THREADS, "zch-work")
        # Restores wait for their client, so they must not take the threads that answer lookups.
        self._restore_pool = ThreadPoolExecutor(1, "zch-restore")
        self._shard, self._bounds = shard, bounds
        self._restored: Version | None = None  # Prepared, and not yet committed.
        self._meetings = Rendezvous(self.metrics.waited)
        self._holds = Holds()
        self._journal = journal

    def begin(self) -> None:
        """Once the shard is filled."""
        if self._journal is not None and self._journal.last_met is not None:
            self._meetings.remember(self._journal.last_met)
        self.ready = True

    def close(self) -> None:
        for pool in (self.pool, self._restore_pool):
            pool.shutdown(wait=False, cancel_futures=True)

    def Describe(self, request: pb.DescribeRequest, call: Call) -> pb.ShardInfo:
        return codec.encode_info(self._shard.describe())

    def Open(self, request: pb.OpenRequest, call: Call) -> pb.ShardInfo:
        identity, tables = (
            codec.checked_name("identity", request.identity),
            codec.decode_tables(request.tables_json),
        )
        if tables and not call.may_write:
            raise Forbidden(
                f"this token is read-only, so it cannot create table {next(iter(tables))!r}; "
                "connect with the full one first"
            )
        return codec.encode_info(
            self._shard.open(identity, request.seed, tables, provisional=not call.may_write)
        )

    def Status(self, request: pb.StatusRequest, call: Call) -> pb.StatusReply:
        header = self._read_header(request, call)
        return codec.encode_status(self._shard.status(header, request.with_tables))

    def Lookup(self, request: pb.LookupRequest, call: Call) -> Any:
        header, shard = self._read_header(request, call), self._shard
        ids, missing = codec.decode_lookup_request(request)
        size = check_lookup(ids, missing, shard.tables(header), shard.buckets)
        if size > self._bounds.reply_bytes:
            raise OutOfMemory(
                f"the lookup asks for {size:,} bytes, but --max-memory allows a reply of "
                f"{self._bounds.reply_bytes:,}; split the batch, or use export"
            )
        call.hold(size)
        lookup = shard.lookup(header, ids, missing)
        self.metrics.looked_up(lookup)
        return codec.encode_lookup(lookup, request.dtype)

    def Dump(self, request: pb.DumpRequest, call: Call) -> AsyncIterator[pb.DumpReply]:
        selection = Selection(
            request.table if request.HasField("table") else None,
            codec.decode_buckets(request.buckets) if request.HasField("buckets") else None,
            weights_only=request.HasField("table"),
            since=codec.decode_since(request),
        )

        if selection.weights_only and selection.since is not None:
            raise InvalidInput("changes are of all tables; leave out the table, or since")

        def encode(chunk: Chunk) -> pb.DumpReply:
            reply = pb.DumpReply()
            codec.put_chunk(reply.chunk, chunk)
            return reply

        def start() -> Stream[Chunk]:
            return self._shard.dump(self._read_header(request, call), selection)

        if selection == Selection(since=selection.since):
            return self._stream(start, encode, finished=self.metrics.checkpointed)
        return self._stream(start, encode)

    def Digest(self, request: pb.DigestRequest, call: Call) -> AsyncIterator[pb.DumpReply]:
        return self._stream(
            lambda: self._shard.digest(self._read_header(request, call)),
            lambda digests: pb.DumpReply(digests=digests),
        )

    def Claim(self, request: pb.ClaimRequest, call: Call) -> pb.ShardInfo:
        writer = codec.checked_name("writer", request.writer)
        return codec.encode_info(self._shard.claim(self._header(request), writer))

    async def Prepare(self, request: pb.PrepareRequest, call: Call) -> pb.Done:
        if request.more:
            raise InvalidInput("Prepare takes a whole step; send a stream to PrepareBulk")
        await self._with_step(request, lambda: codec.decode_changes(request))
        return pb.Done()

    async def PrepareBulk(self, receive: Receive, call: Call) -> pb.Done:
        await self._with_step(*await self._streamed_step(receive, call))
        return pb.Done()

    async def Measure(self, receive: Receive, call: Call) -> pb.MeasureReply:
        first, changes = await self._streamed_step(receive, call, measuring=True)
        seat, topic = codec.decode_seat(first.seat)[0], _topic("measure", first)

        def squares(step: Step) -> bytes:
            reply = pb.MeasureReply(squares=measure(step.changes.values(), self._shard.buckets))
            return self._kept(Met(topic, [None] * seat.trainers, reply.SerializeToString()))

        outcome = self._meetings.recall(topic, seat, None)
        return pb.MeasureReply.FromString(
            await (outcome or self._merged(topic, first, changes, squares))
        )

    async def PrepareRestore(self, receive: Receive, call: Call) -> pb.Done:
        first = await receive()
        if first is None or not first.HasField("head"):
            raise InvalidInput("a restore must begin with its head")
        head, loop = first.head, asyncio.get_running_loop()
        given_up = False

        async def next_request() -> Any:
            return None if given_up else await receive()

        def chunks() -> Iterator[Chunk]:
            while request := asyncio.run_coroutine_threadsafe(next_request(), loop).result():
                if request.HasField("end"):
                    return
                yield codec.get_chunk(request.chunk)
            raise InvalidInput("the restore's stream broke off before its end")

        try:
            await loop.run_in_executor(self._restore_pool, self._restore, head, chunks)
        finally:
            given_up = True
        return pb.Done()

    def _restore(self, head: pb.RestoreRequest.Head, chunks: Callable[[], Iterable[Chunk]]) -> None:
        version, state = codec.decode_version(head.version), codec.decode_state(head.state)
        if version.step != state.step:
            raise InvalidInput("a restore's version must have the step of its state")
        self._shard.prepare_restore(self._header(head), version, state, chunks, head.allow_drop)
        self._restored = version

    def Commit(self, request: pb.CommitRequest, call: Call) -> pb.CommitReply:
        header = self._header(request)
        rejected = self._shard.commit(header)
        if header.version == self._restored:
            self._restored = None
            self.metrics.checkpointed()
        return pb.CommitReply(rejected=rejected)

    def Abort(self, request: pb.AbortRequest, call: Call) -> pb.Done:
        self._shard.abort(self._header(request), codec.decode_version(request.version))
        return pb.Done()

    async def Exchange(self, request: pb.ExchangeRequest, call: Call) -> pb.ExchangeReply:
        seat, wait = codec.decode_seat(request.seat)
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
        if (outcome := self._meetings.recall(topic, seat, nonce)) is None:
            await self._in_thread(self._shard.tables, self._header(request))
            meet = functools.partial(self._in_thread, share)
            outcome = self._meetings.attend(topic, seat, nonce, (nonce, request.note), wait, meet)
        return pb.ExchangeReply.FromString(await outcome)

    def _kept(self, met: Met) -> bytes:
        if self._journal is not None:
            with contextlib.suppress(ZchError):  # Only a retry after a crash would miss it.
                self._journal.record(met)
        return met.reply

    def _header(self, request: Any) -> Header:
        if not request.HasField("header"):
            raise InvalidInput("the request has no header")
        named, own = codec.decode_buckets(request.header.buckets), self._shard.buckets
        if named != own:
            raise OutOfStep(
                f"the request is for buckets [{named.start}, {named.stop}), but this worker owns "
                f"[{own.start}, {own.stop}); connect again"
            )
        return codec.decode_header(request.header)

    def _read_header(self, request: Any, call: Call) -> Header:
        """To name a staged step is to commit it, which a read-only token must not do."""
        header = self._header(request)
        if self.is_replica or call.may_write:
            return header
        if header.version > (info := self._shard.describe()).version:
            self._shard.standing.check_not_moved()
            if header.version == info.staged:
                raise Unavailable(f"no writer has committed step {header.version.step} here yet")
            raise OutOfStep(
                f"step {header.version.step} was never prepared here; if the worker was "
                "restarted, start all from one checkpoint, and connect again"
            )
        return header

    def _in_thread(self, call: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self.pool, call, *args)

    async def _stream(
        self,
        start: Callable[[], Stream[T]],
        encode: Callable[[T], pb.DumpReply],
        finished: Callable[[], None] = lambda: None,
    ) -> AsyncIterator[pb.DumpReply]:
        def advance(stream: Stream[T]) -> pb.DumpReply | None:
            item = next(stream.items, None)
            return None if item is None else encode(item)

        async with self._opened(start) as stream:
            yield codec.encode_stream_head(stream)
            while (reply := await self._in_thread(advance, stream)) is not None:
                yield reply
            finished()

    @contextlib.asynccontextmanager
    async def _opened(self, start: Callable[[], Stream[T]]) -> AsyncIterator[Stream[T]]:
        def close(started: asyncio.Future[Stream[T]]) -> None:
            if not started.cancelled() and not started.exception():
                started.result().close()

        starting = self._in_thread(start)
        try:
            yield await asyncio.shield(starting)
        finally:
            # The client may hang up while the stream is still being opened.
            starting.add_done_callback(close)

    async def _streamed_step(
        self, receive: Receive, call: Call, measuring: bool = False
    ) -> tuple[pb.PrepareRequest, Changes]:
        first = request = await receive()
        changes: list[tuple[str, Change]] = []
        ids = size = 0
        while request is not None:
            if request is first:  # Take no stranger's stream into memory.
                seat = codec.decode_seat(first.seat)[0]
                if measuring and self._meetings.recall(_topic("measure", first), seat, None):
                    return first, changes.copy
                await self._in_thread(self._shard.tables, self._header(first))
            pieces = codec.decode_changes(request)
            changes += pieces
            ids += sum(change.ids.size + 1 for _, change in pieces)
            if ids > 2 * limits.MAX_IDS_PER_CALL:
                raise InvalidInput("the step has too many IDs; split it")
            added = _size_of(pieces)
            size += added
            if size > self._part_bytes(first):
                # Not raised here: the other trainers must hear of it, rather than wait.
                return first, changes.copy
            call.hold(added)
            if not request.more:
                return first, changes.copy
            request = await receive()
        raise Unavailable("the step's stream broke off before its end")

    def _part_bytes(self, first: pb.PrepareRequest) -> int:
        """An equal share each, so that no trainer's part can keep out another's."""
        return self._bounds.step_bytes // codec.decode_seat(first.seat)[0].trainers

    async def _with_step(self, first: pb.PrepareRequest, changes: Changes) -> None:
        header, version = self._header(first), codec.decode_version(first.version)
        # After a restart no meeting is on record, and the other trainers may have gone on.
        if first.seat.trainers > 1 and await self._in_thread(
            self._shard.has_prepared, header, version
        ):
            return
        await self._holds.wait()
        prepare = functools.partial(self._shard.prepare, header)
        await self._merged(_topic("prepare", first), first, changes, prepare)

    async def _merged(
        self, topic: str, first: pb.PrepareRequest, changes: Changes, act: Callable[[Step], T]
    ) -> T:
        """Acts once on the step that all trainers' parts make."""
        header, (seat, wait) = self._header(first), codec.decode_seat(first.seat)
        version = codec.decode_version(first.version)

        def checked_part() -> Step | OutOfMemory:
            tables = self._shard.tables(header)
            try:
                pieces = changes()
                if _size_of(pieces) > (most := self._part_bytes(first)):
                    return OutOfMemory(
                        f"trainer {seat.rank}'s part of the step is over the {most:,} bytes that "
                        "--max-memory allows it; split the step"
                    )
                part = codec.decode_step(first, pieces)
                check_step(part, tables, self._shard.buckets)
            except InvalidInput as error:
                if seat.trainers == 1:
                    raise
                return Step(Kind.UPDATE, version, None, {}, seat, refusal=str(error))
            return part

        def conclude(parts: list[Step | OutOfMemory]) -> T:
            steps = []
            for part in parts:
                if isinstance(part, OutOfMemory):
                    raise part
                steps.append(part)
            return act(merge_parts(steps))

        if seat.trainers == 1:
            return await self._in_thread(lambda: conclude([checked_part()]))
        part = await self._in_thread(checked_part)
        meet = functools.partial(self._in_thread, conclude)
        result: T = await self._meetings.attend(topic, seat, None, part, wait, meet)
        return result


def _size_of(changes: list[tuple[str, Change]]) -> int:
    return sum(codec.change_bytes(change) + _CHANGE_OVERHEAD_BYTES for _, change in changes)


def _topic(call: str, first: pb.PrepareRequest) -> str:
    return f"{call} {tuple(codec.decode_version(first.version))}"
