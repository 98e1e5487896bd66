"""What all of a worker's RPCs share: its threads, its bounds, and the reading of a header."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from zch.core.batch import Share
from zch.core.locks import ReadWriteLock
from zch.core.native import core
from zch.core.rows import NewCollector
from zch.errors import InvalidInput, OutOfStep
from zch.shard.interface import Header, Stream
from zch.transport.grpc import codec
from zch_server.admission import Bounds
from zch_server.metrics import Metrics
from zch_server.regions import Regions
from zch_server.scheduler import THREADS, Scheduler

T = TypeVar("T")
# Gives the next message of a client's stream, or None after the last.
NextMessage = Callable[[], Awaitable[Any]]


class Context:
    def __init__(
        self,
        buckets: range,
        lock: ReadWriteLock,
        bounds: Bounds,
        metrics: Metrics,
        regions: Regions,
        may_block: bool,
    ) -> None:
        self.buckets, self.bounds, self.metrics = buckets, bounds, metrics
        self.regions = regions
        self.new_collector: NewCollector = core.RowCollector  # For the rows of a lone trainer.
        self._pools: list[ThreadPoolExecutor] = []
        self.pool = self.new_pool(THREADS, "zch-work")  # For all but lookups and steps.
        pools = self.new_pool(THREADS, "zch-train"), self.new_pool(THREADS, "zch-read")
        self.scheduler = Scheduler(lock, *pools, may_block)
        # It knows its IDs' slots, and a lone trainer's next step is most often of the same IDs.
        self.last_lookup: Share | None = None

    def new_pool(self, threads: int, name: str) -> ThreadPoolExecutor:
        self._pools.append(ThreadPoolExecutor(threads, name))
        return self._pools[-1]

    def close(self) -> None:
        self.regions.close()
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)

    def header(self, request: Any) -> Header:
        if not request.HasField("header"):
            raise InvalidInput("the request has no header")
        named, own = codec.decode_buckets(request.header.buckets), self.buckets
        if named != own:
            raise OutOfStep(
                f"the request is for buckets [{named.start}, {named.stop}), but this worker owns "
                f"[{own.start}, {own.stop}); connect again"
            )
        return codec.decode_header(request.header)

    def in_thread(self, call: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self.pool, call, *args)

    @contextlib.asynccontextmanager
    async def opened(self, start: Callable[[], Stream[T]]) -> AsyncIterator[Stream[T]]:
        def close(started: asyncio.Future[Stream[T]]) -> None:
            if not started.cancelled() and not started.exception():
                started.result().close()

        starting = self.in_thread(start)
        try:
            yield await asyncio.shield(starting)
        finally:
            # The client may hang up while the stream is still being opened.
            starting.add_done_callback(close)
