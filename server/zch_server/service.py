"""The RPCs: decode, validate, call the shard, encode. Heavy work leaves the event loop."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from zch import limits
from zch.errors import InvalidInput, OutOfStep, Unavailable
from zch.records import Chunk
from zch.rpc import codec
from zch.rpc import shard_pb2 as pb
from zch.shard.interface import Change, Header, Kind, Selection, Step, Stream
from zch.shard.local import LocalShard
from zch.shard.merge import measure, merge_parts
from zch.shard.validation import check_lookup, check_step
from zch_server.meetings import Meetings

T = TypeVar("T")
# Gives the next message of a client's stream, or None after the last.
Receive = Callable[[], Awaitable[Any]]

_THREADS = 4
_MAX_NAME_BYTES = 64
_MAX_NOTE_BYTES = 2**16


class ShardService:
    """A plain method runs on a thread of `pool`; a coroutine runs on the event loop."""

    def __init__(self, shard: LocalShard) -> None:
        self.pool = ThreadPoolExecutor(_THREADS, "zch-work")
        # Restores wait for their client, so they must not take the threads that answer lookups.
        self._restore_pool = ThreadPoolExecutor(1, "zch-restore")
        self._shard = shard
        self._meetings = Meetings()

    def close(self) -> None:
        for pool in (self.pool, self._restore_pool):
            pool.shutdown(wait=False, cancel_futures=True)

    def Describe(self, request: pb.DescribeRequest) -> pb.ShardInfo:
        return codec.encode_info(self._shard.describe())

    def Open(self, request: pb.OpenRequest) -> pb.ShardInfo:
        identity, tables = _name("identity", request.identity), request.tables_json
        return codec.encode_info(
            self._shard.open(identity, request.seed, codec.decode_tables(tables))
        )

    def Status(self, request: pb.StatusRequest) -> pb.StatusReply:
        return codec.encode_status(self._shard.status(self._header(request), request.with_tables))

    def Lookup(self, request: pb.LookupRequest) -> pb.LookupReply:
        header, shard = self._header(request), self._shard
        ids, missing = codec.decode_lookup_request(request)
        check_lookup(ids, missing, shard.tables(header), shard.buckets)
        return codec.encode_lookup(shard.lookup(header, ids, missing))

    def Dump(self, request: pb.DumpRequest) -> AsyncIterator[pb.DumpReply]:
        selection = Selection(
            request.table if request.HasField("table") else None,
            codec.decode_buckets(request.buckets) if request.HasField("buckets") else None,
        )

        def encode(chunk: Chunk) -> pb.DumpReply:
            reply = pb.DumpReply()
            codec.put_chunk(reply.chunk, chunk)
            return reply

        return self._stream(lambda: self._shard.dump(self._header(request), selection), encode)

    def Digest(self, request: pb.DigestRequest) -> AsyncIterator[pb.DumpReply]:
        return self._stream(
            lambda: self._shard.digest(self._header(request)),
            lambda digests: pb.DumpReply(digests=digests),
        )

    def Claim(self, request: pb.ClaimRequest) -> pb.ShardInfo:
        writer = _name("writer", request.writer)
        return codec.encode_info(self._shard.claim(self._header(request), writer))

    async def Prepare(self, request: pb.PrepareRequest) -> pb.Done:
        if request.more:
            raise InvalidInput("Prepare takes a whole step; send a stream to PrepareBulk")
        await self._with_step(request, lambda: codec.decode_changes(request), self._shard.prepare)
        return pb.Done()

    async def PrepareBulk(self, receive: Receive) -> pb.Done:
        await self._with_streamed_step(receive, self._shard.prepare)
        return pb.Done()

    async def Measure(self, receive: Receive) -> pb.MeasureReply:
        def squares(header: Header, step: Step) -> list[float]:
            return measure(step.changes.values(), self._shard.buckets)

        return pb.MeasureReply(squares=await self._with_streamed_step(receive, squares))

    async def PrepareRestore(self, receive: Receive) -> pb.Done:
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

        def restore() -> None:
            version, state = codec.decode_version(head.version), codec.decode_state(head.state)
            if version.step != state.step:
                raise InvalidInput("a restore's version must have the step of its state")
            self._shard.prepare_restore(self._header(head), version, state, chunks, head.allow_drop)

        try:
            await loop.run_in_executor(self._restore_pool, restore)
        finally:
            given_up = True
        return pb.Done()

    def Commit(self, request: pb.CommitRequest) -> pb.CommitReply:
        return pb.CommitReply(rejected=self._shard.commit(self._header(request)))

    def Abort(self, request: pb.AbortRequest) -> pb.Done:
        self._shard.abort(self._header(request), codec.decode_version(request.version))
        return pb.Done()

    async def Exchange(self, request: pb.ExchangeRequest) -> pb.ExchangeReply:
        seat, wait = codec.decode_seat(request.seat)
        topic, nonce = _name("topic", request.topic), _name("nonce", request.nonce)
        if len(request.note) > _MAX_NOTE_BYTES:
            raise InvalidInput(f"a note has at most {_MAX_NOTE_BYTES:,} bytes")
        await self._in_thread(self._shard.tables, self._header(request))

        async def share(notes: list[bytes]) -> pb.ExchangeReply:
            return pb.ExchangeReply(notes=notes)

        reply: pb.ExchangeReply = await self._meetings.attend(
            topic, seat, nonce, request.note, wait, share
        )
        return reply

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

    def _in_thread(self, call: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self.pool, call, *args)

    async def _stream(
        self, start: Callable[[], Stream[T]], encode: Callable[[T], pb.DumpReply]
    ) -> AsyncIterator[pb.DumpReply]:
        def advance(stream: Stream[T]) -> pb.DumpReply | None:
            item = next(stream.items, None)
            return None if item is None else encode(item)

        def close(started: asyncio.Future[Stream[T]]) -> None:
            if not started.cancelled() and not started.exception():
                started.result().close()

        starting = self._in_thread(start)
        try:
            stream = await asyncio.shield(starting)
            yield codec.encode_stream_head(stream)
            while (reply := await self._in_thread(advance, stream)) is not None:
                yield reply
        finally:
            # The client may hang up while the stream is still being opened.
            starting.add_done_callback(close)

    async def _with_streamed_step(self, receive: Receive, act: Callable[[Header, Step], T]) -> T:
        first = request = await receive()
        changes: list[tuple[str, Change]] = []
        ids = 0
        while request is not None:
            if request is first:  # Take no stranger's stream into memory.
                await self._in_thread(self._shard.tables, self._header(first))
            pieces = codec.decode_changes(request)
            changes += pieces
            ids += sum(change.ids.size + 1 for _, change in pieces)
            if ids > 2 * limits.MAX_IDS_PER_CALL:
                raise InvalidInput("the step has too many IDs; split it")
            if not request.more:
                return await self._with_step(first, changes.copy, act)
            request = await receive()
        raise Unavailable("the step's stream broke off before its end")

    async def _with_step(
        self,
        first: pb.PrepareRequest,
        changes: Callable[[], list[tuple[str, Change]]],
        act: Callable[[Header, Step], T],
    ) -> T:
        header, (seat, wait) = self._header(first), codec.decode_seat(first.seat)
        version = codec.decode_version(first.version)

        def checked_part() -> Step:
            tables = self._shard.tables(header)
            try:
                part = codec.decode_step(first, changes())
                check_step(part, tables, self._shard.buckets)
            except InvalidInput as error:
                if seat.trainers == 1:
                    raise
                return Step(Kind.UPDATE, version, None, {}, seat, refusal=str(error))
            return part

        def conclude(parts: list[Step]) -> T:
            return act(header, merge_parts(parts))

        if seat.trainers == 1:
            return await self._in_thread(lambda: conclude([checked_part()]))
        part = await self._in_thread(checked_part)
        topic = (act.__name__, version)
        meet = functools.partial(self._in_thread, conclude)
        result: T = await self._meetings.attend(topic, seat, None, part, wait, meet)
        return result


def _name(what: str, text: str) -> str:
    if not 0 < len(text.encode()) <= _MAX_NAME_BYTES:
        raise InvalidInput(f"{what} must have 1 to {_MAX_NAME_BYTES} bytes")
    return text
