"""The RPCs that move whole shards: to and from a shared directory, and to other workers."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from zch import checks
from zch.checkpoint.manifest import FileEntry
from zch.checkpoint.places import files_for
from zch.checkpoint.root import Root
from zch.checkpoint.writer import write_shard
from zch.core.records import Chunk
from zch.errors import CheckpointError, InvalidInput, Moved, NotShared, Unavailable
from zch.serving import logs
from zch.shard.interface import Header, Selection, TablesChange
from zch.shard.shard import Shard
from zch.transport.grpc import codec
from zch.transport.grpc import shard_pb2 as pb
from zch_server.admission import Call
from zch_server.context import Context, NextMessage
from zch_server.resizing import ResizeSource, ResizeTarget
from zch_server.steps import StepCalls

_SIGN_OF_LIFE_SECONDS = 0.2
_MOST_PAUSE_SECONDS = 600
_SAVE_THREADS = 4


class TransferCalls:
    """A plain method runs on a thread of the pool; a coroutine runs on the event loop."""

    def __init__(self, shard: Shard, context: Context, steps: StepCalls, root: Root | None) -> None:
        self._shard, self._context, self._steps, self._root = shard, context, steps, root
        self._source, self._target = ResizeSource(shard.machine), ResizeTarget(shard.machine)
        self._save_pool = context.new_pool(_SAVE_THREADS, "zch-save")
        # Restores wait for their client, so they must not take the threads that answer lookups.
        self._restore_pool = context.new_pool(1, "zch-restore")
        self._latest_restore = object()

    async def PrepareRestore(self, receive: NextMessage, call: Call) -> pb.Done:
        first = await receive()
        if first is None or not first.HasField("head"):
            raise InvalidInput("a restore must begin with its head")
        head, loop = first.head, asyncio.get_running_loop()
        header, given_up = self._context.header(head), False
        restore = await self._begin_restore(header)

        async def next_request() -> Any:
            """A client that has frozen or vanished must not keep the one thread for restores."""
            if given_up:
                return None
            receiving = asyncio.ensure_future(receive())
            receiving.add_done_callback(_no_one_hears)
            try:
                async for _ in _signs_of_life(receiving):
                    await self._context.in_thread(self._shard.check_writer, header)
                    if given_up or restore is not self._latest_restore:
                        raise Unavailable("a later restore has taken the place of this one")
            finally:
                receiving.cancel()
            return receiving.result()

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

    async def _begin_restore(self, header: Header) -> object:
        """Only the writer's restore displaces another."""
        await self._context.in_thread(self._shard.check_writer, header)
        self._latest_restore = object()
        return self._latest_restore

    def _restore(self, head: pb.RestoreRequest.Head, chunks: Callable[[], Iterable[Chunk]]) -> None:
        version, state = codec.decode_version(head.version), codec.decode_state(head.state)
        if version.step != state.step:
            raise InvalidInput("a restore's version must have the step of its state")
        self._shard.prepare_restore(
            self._context.header(head), version, state, chunks, head.allow_drop
        )
        self._steps.restored = version

    async def Save(self, request: pb.SaveRequest, call: Call) -> AsyncIterator[pb.DumpReply]:
        header, since = self._context.header(request), codec.decode_since(request)
        parent = None if since is None else codec.checked_name("parent", request.parent)
        with _unless_taken():
            path = await self._context.in_thread(self._shared().new_file, request.path)
        async with self._context.opened(
            lambda: self._shard.dump(header, Selection(since=since, for_save=True))
        ) as stream:

            def write() -> FileEntry:
                tables, buckets = stream.state.tables, self._shard.buckets
                with _unless_taken():
                    sizes, files = stream.sizes, files_for(path)
                    return write_shard(path, tables, buckets, sizes, stream.items, parent, files)

            # If the caller hangs up, the file stays for its sweep: it may be another call's.
            writing = asyncio.get_running_loop().run_in_executor(self._save_pool, write)
            writing.add_done_callback(_no_one_hears)
            yield codec.encode_stream_head(stream)
            async for _ in _signs_of_life(writing):
                yield pb.DumpReply()
        self._context.metrics.checkpointed()
        yield pb.DumpReply(file=pb.FileEntry(**dataclasses.asdict(writing.result())))

    async def PrepareLoad(self, request: pb.LoadRequest, call: Call) -> AsyncIterator[pb.Done]:
        def load() -> None:
            checkpoint = self._shared().checkpoint(request.path, request.checksum)
            state = codec.decode_state(request.head.state)
            self._restore(request.head, lambda: checkpoint.chunks_for(state, self._shard.buckets))

        async for sign in self._long_write(self._context.header(request.head), load):
            yield sign

    async def PrepareTables(self, request: pb.TablesRequest, call: Call) -> AsyncIterator[pb.Done]:
        header, version = self._context.header(request), codec.decode_version(request.version)
        change = TablesChange(
            codec.decode_tables(request.tables_json), tuple(request.dropped), request.allow_drop
        )
        work = functools.partial(self._shard.prepare_tables, header, version, change)
        async for sign in self._long_write(header, work):
            yield sign

    async def Purge(self, request: pb.PurgeRequest, call: Call) -> AsyncIterator[pb.Done]:
        header = self._context.header(request)
        async for sign in self._long_write(header, functools.partial(self._shard.purge, header)):
            yield sign

    async def _long_write(self, header: Header, work: Callable[[], None]) -> AsyncIterator[pb.Done]:
        await self._begin_restore(header)
        # It goes on if the caller hangs up, and a retry then finds it done.
        working = asyncio.get_running_loop().run_in_executor(self._restore_pool, work)
        working.add_done_callback(_no_one_hears)
        async for _ in _signs_of_life(working):
            yield pb.Done()
        yield pb.Done()

    def _shared(self) -> Root:
        if self._root is None:
            raise NotShared("it was started without --checkpoint-root")
        return self._root

    def BeginMove(self, request: pb.BeginMoveRequest, call: Call) -> pb.BeginMoveReply:
        return pb.BeginMoveReply(ticket=self._source.begin(self._context.header(request)))

    async def Hold(self, request: pb.HoldRequest, call: Call) -> AsyncIterator[pb.Done]:
        pause = checks.real("pause_seconds", request.pause_seconds, low=0)
        seconds = checks.real("seconds", request.seconds, low=0)
        if pause > _MOST_PAUSE_SECONDS:
            raise InvalidInput(f"a step can be held for at most {_MOST_PAUSE_SECONDS} s")
        await self._context.in_thread(self._shard.schema, self._context.header(request))
        with self._steps.holds.holding(pause):
            yield pb.Done()
            await asyncio.sleep(seconds)

    def Receive(self, request: pb.ReceiveRequest, call: Call) -> pb.Done:
        self._target.receive(codec.decode_resize_message(request))
        return pb.Done()

    async def Move(self, request: pb.MoveRequest, call: Call) -> pb.MoveReply:
        header, redirect = self._context.header(request), codec.decode_redirect(request.notice)

        def moved(outcome: asyncio.Future[bool]) -> None:
            if not outcome.cancelled() and not outcome.exception() and outcome.result():
                self._steps.rendezvous.end_all(Moved(redirect.message))
                self._steps.holds.release_all()
                logs.event(logging.INFO, "store moved", to=redirect.addresses)

        moving = self._context.in_thread(
            self._source.move, header, redirect, request.ticket, request.tables
        )
        moving.add_done_callback(moved)
        return pb.MoveReply(switched=await asyncio.shield(moving))


async def _signs_of_life(work: asyncio.Future[Any]) -> AsyncIterator[None]:
    """Yields until the work has ended, and raises what it raised."""
    while not (await asyncio.wait([work], timeout=_SIGN_OF_LIFE_SECONDS))[0]:
        yield None
    work.result()


def _no_one_hears(work: asyncio.Future[Any]) -> None:
    """Or asyncio would log an error that only a caller who has left could have used."""
    if not work.cancelled():
        work.exception()


@contextlib.contextmanager
def _unless_taken() -> Iterator[None]:
    """A request may arrive twice. The caller tries again under a new name."""
    try:
        yield
    except CheckpointError as error:
        if isinstance(error.__cause__, FileExistsError):
            raise Unavailable("another copy of this request has begun the file") from None
        raise
