"""The RPCs that replicas take too, but for lookups: decode, validate, call the shard, encode."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from zch.core.locks import ReadWriteLock
from zch.core.records import Chunk
from zch.errors import InvalidInput
from zch.shard.interface import Header, Selection, ShardInfo, ShardReader, Stream
from zch.shard.tables import ShardTables
from zch.tables import Tables
from zch.transport.grpc import codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.status import Forbidden
from zch_server.admission import Call
from zch_server.context import Context

T = TypeVar("T")


class Readable(ShardReader, Protocol):
    """A shard or a replica."""

    lock: ReadWriteLock

    def open(
        self, identity: str, seed: int, tables: Tables, provisional: bool = False
    ) -> ShardInfo: ...

    def reading(self, header: Header) -> AbstractContextManager[ShardTables]:
        """The tables against which a request with this header is checked. No step changes them."""

    def check_committed(self, header: Header) -> None:
        """Raises if to answer at the header's version would commit it."""


def check_may_name(shard: Readable, header: Header, call: Call) -> None:
    """To name a staged step is to commit it, which a read-only token must not do."""
    if not call.may_write:
        shard.check_committed(header)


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

        def start() -> Stream[Chunk]:
            return self._shard.dump(self._read_header(request, call), selection)

        if selection.table is None and selection.buckets is None:
            return self._stream(start, _encode_chunk, finished=self._context.metrics.checkpointed)
        return self._stream(start, _encode_chunk)

    def Records(self, request: pb.RecordsRequest, call: Call) -> AsyncIterator[pb.DumpReply]:
        query = codec.decode_query(request)
        return self._stream(
            lambda: self._shard.records(self._read_header(request, call), query), _encode_chunk
        )

    def Digest(self, request: pb.DigestRequest, call: Call) -> AsyncIterator[pb.DumpReply]:
        return self._stream(
            lambda: self._shard.digest(self._read_header(request, call)),
            lambda digests: pb.DumpReply(digests=digests),
        )

    def _read_header(self, request: Any, call: Call) -> Header:
        header = self._context.header(request)
        check_may_name(self._shard, header, call)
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


def _encode_chunk(chunk: Chunk) -> pb.DumpReply:
    reply = pb.DumpReply()
    codec.put_chunk(reply.chunk, chunk)
    return reply
