"""The RPCs that replicas take too: decode, validate, call the shard, encode."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol, TypeVar

from zch.core.batch import Share
from zch.core.records import Chunk
from zch.core.schema import Schema
from zch.errors import InvalidInput, OutOfMemory
from zch.shard.interface import Header, LookupReply, Selection, ShardInfo, ShardReader, Stream
from zch.tables import Tables
from zch.transport.grpc import batch_codec, codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.status import Forbidden
from zch.transport.grpc.wire import WithRows
from zch_server import by_name
from zch_server.admission import Call
from zch_server.context import Context
from zch_server.validation import check_lookup

T = TypeVar("T")

_MOST_IDS_KEPT = 2**21


class Readable(ShardReader, Protocol):
    """A shard or a replica."""

    def open(
        self, identity: str, seed: int, tables: Tables, provisional: bool = False
    ) -> ShardInfo: ...

    def schema(self, header: Header) -> Schema:
        """The tables against which a request with this header is checked."""

    def check_committed(self, header: Header) -> None:
        """Raises if to answer at the header's version would commit it."""


class ReadCalls:
    """A plain method runs on a thread of the pool; a coroutine runs on the event loop."""

    def __init__(self, shard: Readable, context: Context, has_checkpoint_root: bool) -> None:
        self._shard, self._context = shard, context
        self._has_checkpoint_root = has_checkpoint_root

    def Describe(self, request: pb.DescribeRequest, call: Call) -> pb.ShardInfo:
        info = codec.encode_info(self._shard.describe())
        info.has_checkpoint_root = self._has_checkpoint_root
        return info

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

    def LookupBatch(self, request: pb.BatchLookupRequest, call: Call) -> WithRows:
        header = self._read_header(request, call)
        share = batch_codec.decode_lookup_request(request)
        reply = self._lookup(request, call, header, share, self._shard.schema(header))
        return batch_codec.encode_lookup_reply(reply, request.dtype)

    def Lookup(self, request: pb.LookupRequest, call: Call) -> pb.LookupReply:
        header = self._read_header(request, call)
        schema = self._shard.schema(header)
        share = by_name.decode_lookup(request, schema)
        return by_name.encode_lookup(
            request, share, self._lookup(request, call, header, share, schema)
        )

    def _lookup(
        self, request: Any, call: Call, header: Header, share: Share, schema: Schema
    ) -> LookupReply:
        context, missing = self._context, codec.decode_missing(request.missing)
        batch_codec.checked_dtype(request.dtype)
        size = check_lookup(share, missing, schema, context.buckets)
        if size > context.bounds.reply_bytes:
            raise OutOfMemory(
                f"the lookup asks for {size:,} bytes, but --max-memory allows a reply of "
                f"{context.bounds.reply_bytes:,}; split the batch, or use export"
            )
        call.hold(size)
        reply = self._shard.lookup(header, share, missing)
        context.metrics.looked_up(share, reply.found.flags, schema)
        if call.may_write and share.size <= _MOST_IDS_KEPT:
            context.last_lookup = share
        return reply

    def Dump(self, request: pb.DumpRequest, call: Call) -> AsyncIterator[pb.DumpReply]:
        selection = Selection(
            request.table if request.HasField("table") else None,
            codec.decode_buckets(request.buckets) if request.HasField("buckets") else None,
            weights_only=request.HasField("table"),
            since=codec.decode_since(request),
            for_save=request.for_save,
        )

        if selection.weights_only and selection.since is not None:
            raise InvalidInput("changes are of all tables; leave out the table, or since")

        def encode(chunk: Chunk) -> pb.DumpReply:
            reply = pb.DumpReply()
            codec.put_chunk(reply.chunk, chunk)
            return reply

        def start() -> Stream[Chunk]:
            return self._shard.dump(self._read_header(request, call), selection)

        if selection.table is None and selection.buckets is None:
            return self._stream(start, encode, finished=self._context.metrics.checkpointed)
        return self._stream(start, encode)

    def Digest(self, request: pb.DigestRequest, call: Call) -> AsyncIterator[pb.DumpReply]:
        return self._stream(
            lambda: self._shard.digest(self._read_header(request, call)),
            lambda digests: pb.DumpReply(digests=digests),
        )

    def _read_header(self, request: Any, call: Call) -> Header:
        """To name a staged step is to commit it, which a read-only token must not do."""
        header = self._context.header(request)
        if not call.may_write:
            self._shard.check_committed(header)
        return header

    async def _stream(
        self,
        start: Callable[[], Stream[T]],
        encode: Callable[[T], pb.DumpReply],
        finished: Callable[[], None] = lambda: None,
    ) -> AsyncIterator[pb.DumpReply]:
        def advance(stream: Stream[T]) -> pb.DumpReply | None:
            item = next(stream.items, None)
            return None if item is None else encode(item)

        async with self._context.opened(start) as stream:
            yield codec.encode_stream_head(stream)
            while (reply := await self._context.in_thread(advance, stream)) is not None:
                yield reply
            finished()
