"""The RPCs of a lookup. Rows go from the tables straight into a message or a region."""

import functools
import math
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from zch.core.batch import Share
from zch.core.rows import Missing
from zch.core.schema import Schema
from zch.errors import OutOfMemory
from zch.shard.interface import LookupReply
from zch.transport.grpc import batch_codec, codec, lookup_codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.batch_codec import Arrays
from zch_server import by_name
from zch_server.admission import Call
from zch_server.context import Context
from zch_server.paced import PacedReply
from zch_server.reads import Readable, check_may_name
from zch_server.validation import check_lookup

T = TypeVar("T")

_MOST_IDS_KEPT = 2**21
_MOST_FLOATS_ON_AN_IDLE_LOOP = 2**20


class LookupCalls:
    def __init__(self, shard: Readable, context: Context) -> None:
        self._shard, self._context = shard, context

    async def LookupBatch(self, request: pb.BatchLookupRequest, call: Call) -> Any:
        shared = self._shared(request, call)

        def encode(reply: LookupReply, share: Share, missing: Missing) -> Any:
            (whole,) = lookup_codec.encode_reply(reply, share, missing, request.dtype, shared)
            return whole

        floats = batch_codec.floats_in(request.batch)
        return await self._look_up(
            request, call, floats, _decoder(request, shared), encode, request.again
        )

    async def LookupPieces(self, request: pb.BatchLookupRequest, call: Call) -> AsyncIterator[Any]:
        shared, dtype = self._shared(request, call), request.dtype
        size = batch_codec.piece_bytes_for(shared)
        # Pacing takes the event loop's time, or a step's. Among other calls, threads do better.
        is_paced = call.lane.calls == 1 and (
            _is_trainer(request, call) or not self._context.scheduler.is_training
        )

        def encode(reply: LookupReply, share: Share, missing: Missing) -> PacedReply:
            pieces = lookup_codec.encode_reply(reply, share, missing, dtype, shared, size)
            paced = PacedReply(pieces, self._shard.lock)
            if not is_paced:
                paced.finish()
            return paced

        floats = batch_codec.floats_in(request.batch)
        if is_paced and floats <= _MOST_FLOATS_ON_AN_IDLE_LOOP:
            floats = 0
        reply = await self._look_up(
            request, call, floats, _decoder(request, shared), encode, request.again
        )
        while (piece := reply.take()) is not None:
            yield piece

    async def Lookup(self, request: pb.LookupRequest, call: Call) -> pb.LookupReply:
        def encode(reply: LookupReply, share: Share, _: Missing) -> pb.LookupReply:
            return by_name.encode_lookup(request, share, reply)

        decode = functools.partial(by_name.decode_lookup, request)
        return await self._look_up(request, call, math.inf, decode, encode, again=None)

    async def _look_up(
        self,
        request: Any,
        call: Call,
        floats: float,
        decode: Callable[[Schema], Share],
        encode: Callable[[LookupReply, Share, Missing], T],
        again: bool | None,
    ) -> T:
        """The form by name cannot say whether it asks `again`, so it does not queue as a reader."""
        shard, context = self._shard, self._context
        header, missing = context.header(request), codec.decode_missing(request.missing)
        batch_codec.value_bytes(request.dtype)
        is_trainer = _is_trainer(request, call)

        def work() -> T:
            check_may_name(shard, header, call)
            with shard.reading(header) as tables:
                share = decode(schema := tables.engine.schema)
                self._hold(call, check_lookup(share, missing, schema, context.buckets))
                reply = shard.lookup(header, share, missing)
                encoded = encode(reply, share, missing)
            context.metrics.looked_up(share, reply.found.flags, schema)
            if is_trainer and share.size <= _MOST_IDS_KEPT:
                context.last_lookup = share
            return encoded

        if is_trainer:
            return await context.scheduler.for_trainer(work, floats, writes=False)
        if again is None:
            return await context.in_thread(work)
        return await context.scheduler.for_reader(work, floats, again)

    def _shared(self, request: pb.BatchLookupRequest, call: Call) -> Arrays | None:
        if not request.HasField("region"):
            return None
        shared = self._context.regions.arrays(request.region)
        call.hold(len(shared.ids))
        return shared

    def _hold(self, call: Call, size: int) -> None:
        if size > (most := self._context.bounds.reply_bytes):
            raise OutOfMemory(
                f"the lookup asks for {size:,} bytes, but --max-memory allows a reply of "
                f"{most:,}; split the batch, or use export"
            )
        call.hold(size)


def _is_trainer(request: Any, call: Call) -> bool:
    return call.may_write and bool(request.header.epoch)


def _decoder(request: pb.BatchLookupRequest, shared: Arrays | None) -> Callable[[Schema], Share]:
    batch = request.batch
    return lambda _: batch_codec.share_in(batch, batch.ids if shared is None else shared.ids)
