"""The RPCs that move whole shards: to and from a shared directory, and to other workers."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from zch import checks
from zch.checkpoint.manifest import FileEntry
from zch.checkpoint.root import CheckpointRoot
from zch.checkpoint.writer import write_shard
from zch.errors import InvalidInput, Moved, NotShared
from zch.serving import logs
from zch.shard.interface import Selection
from zch.shard.served import ServedShard
from zch.transport.grpc import codec
from zch.transport.grpc import shard_pb2 as pb
from zch_server.admission import Bounds, Call
from zch_server.journal.journal import Journal
from zch_server.service import ShardService

_SIGN_OF_LIFE_SECONDS = 0.2
_MOST_PAUSE_SECONDS = 600
_SAVE_THREADS = 4


class WorkerService(ShardService):
    def __init__(
        self,
        shard: ServedShard,
        bounds: Bounds,
        journal: Journal | None = None,
        root: CheckpointRoot | None = None,
    ) -> None:
        super().__init__(shard, bounds, journal)
        self._root = root
        self._save_pool = ThreadPoolExecutor(_SAVE_THREADS, "zch-save")

    def close(self) -> None:
        super().close()
        self._save_pool.shutdown(wait=False, cancel_futures=True)

    def Describe(self, request: pb.DescribeRequest, call: Call) -> pb.ShardInfo:
        info = super().Describe(request, call)
        info.has_checkpoint_root = self._root is not None
        return info

    async def Save(self, request: pb.SaveRequest, call: Call) -> AsyncIterator[pb.DumpReply]:
        header, since = self._header(request), codec.decode_since(request)
        parent = None if since is None else codec.checked_name("parent", request.parent)
        path = await self._in_thread(self._shared().new_file, request.path)
        async with self._opened(lambda: self._shard.dump(header, Selection(since=since))) as stream:
            abandoned = False

            def write() -> FileEntry:
                tables, buckets = stream.state.tables, self._shard.buckets
                try:
                    return write_shard(path, tables, buckets, stream.sizes, stream.items, parent)
                finally:
                    if abandoned:  # The caller may have swept its directory already.
                        with contextlib.suppress(OSError):
                            path.unlink()

            writing = asyncio.get_running_loop().run_in_executor(self._save_pool, write)
            try:
                yield codec.encode_stream_head(stream)
                async for _ in _signs_of_life(writing):
                    yield pb.DumpReply()
            finally:
                abandoned = not writing.done()
                writing.add_done_callback(_no_one_hears)
        self.metrics.checkpointed()
        yield pb.DumpReply(file=pb.FileEntry(**dataclasses.asdict(writing.result())))

    async def PrepareLoad(self, request: pb.LoadRequest, call: Call) -> AsyncIterator[pb.Done]:
        def load() -> None:
            checkpoint = self._shared().checkpoint(request.path, request.checksum)
            self._restore(request.head, lambda: checkpoint.chunks(self._shard.buckets))

        # It goes on if the caller hangs up, and a retry then finds it done.
        loading = asyncio.get_running_loop().run_in_executor(self._restore_pool, load)
        loading.add_done_callback(_no_one_hears)
        async for _ in _signs_of_life(loading):
            yield pb.Done()
        yield pb.Done()

    def _shared(self) -> CheckpointRoot:
        if self._root is None:
            raise NotShared("it was started without --checkpoint-root")
        return self._root

    def BeginMove(self, request: pb.BeginMoveRequest, call: Call) -> pb.BeginMoveReply:
        return pb.BeginMoveReply(ticket=self._shard.begin_move(self._header(request)))

    async def Hold(self, request: pb.HoldRequest, call: Call) -> AsyncIterator[pb.Done]:
        pause = checks.real("pause_seconds", request.pause_seconds, low=0)
        seconds = checks.real("seconds", request.seconds, low=0)
        if pause > _MOST_PAUSE_SECONDS:
            raise InvalidInput(f"a step can be held for at most {_MOST_PAUSE_SECONDS} s")
        await self._in_thread(self._shard.tables, self._header(request))
        with self._holds.holding(pause):
            yield pb.Done()
            await asyncio.sleep(seconds)

    def Receive(self, request: pb.ReceiveRequest, call: Call) -> pb.Done:
        self._shard.receive(codec.decode_parcel(request))
        return pb.Done()

    async def Move(self, request: pb.MoveRequest, call: Call) -> pb.MoveReply:
        header, notice = self._header(request), codec.decode_notice(request.notice)

        def moved(outcome: asyncio.Future[bool]) -> None:
            if not outcome.cancelled() and not outcome.exception() and outcome.result():
                self._meetings.end_all(Moved(notice.message))
                self._holds.release_all()
                logs.event(logging.INFO, "store moved", to=notice.addresses)

        moving = self._in_thread(self._shard.move, header, notice, request.ticket, request.tables)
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
