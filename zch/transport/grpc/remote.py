"""A shard in a worker, behind the same interface as one in this process."""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import grpc

from zch.checkpoint.manifest import FileEntry
from zch.checkpoint.places import is_url
from zch.checkpoint.reader import Checkpoint
from zch.core.batch import Share
from zch.core.records import Chunk, StoreState
from zch.core.routing import buckets_of_rank, check_world_size
from zch.core.rows import Missing
from zch.errors import NotShared, Unauthorized
from zch.shard.interface import (
    FileOrder,
    Header,
    LookupReply,
    Query,
    Redirect,
    ResizeMessage,
    SavedFile,
    Selection,
    ShardInfo,
    Status,
    Stream,
    TablesChange,
    TrainerRank,
    Version,
)
from zch.shard.streams import written
from zch.tables import Tables
from zch.transport.grpc import codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.batch_calls import BatchCalls
from zch.transport.grpc.calls import Calls
from zch.transport.grpc.channel import Channel
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.handshake import tls_fault
from zch.transport.grpc.lookup_codec import Question
from zch.transport.retry import restarting

T = TypeVar("T")

_HANDSHAKE_SECONDS = 2.0


class RemoteShard:
    def __init__(
        self, address: str, timeout: float, credentials: Credentials, wire_dtype: str = "float32"
    ) -> None:
        self.name = f"worker {address}"
        self.buckets = range(0)  # Known after `describe`, as is the next.
        self._has_checkpoint_root = False
        self._timeout = timeout
        self._last_named: tuple[object, pb.Header] = None, pb.Header()
        self._process = os.getpid()
        self.address, self._credentials = address, credentials
        self.channel, self._wire_dtype = Channel(address, credentials.tls), wire_dtype
        self._calls = Calls(self.name, self.channel, timeout, credentials.metadata)
        self.batches = BatchCalls(self.name, self._calls, wire_dtype)

    def describe(self) -> ShardInfo:
        reply = self._calls.retrying("Describe", self._describe)
        info, self._has_checkpoint_root = codec.decode_info(reply), reply.has_checkpoint_root
        if not self.buckets:
            self.buckets = buckets_of_rank(info.rank, check_world_size(info.world_size))
        return info

    def open(self, identity: str, seed: int, tables: Tables) -> ShardInfo:
        text = codec.encode_tables(tables)
        request = pb.OpenRequest(identity=identity, seed=seed, tables_json=text)
        return codec.decode_info(self._calls.unary("Open", request))

    def status(self, header: Header, with_tables: bool) -> Status:
        request = pb.StatusRequest(header=self.named(header), with_tables=with_tables)
        return codec.decode_status(self._calls.unary("Status", request))

    def lookup(self, header: Header, share: Share, missing: Missing) -> LookupReply:
        return self.batches.lookup(Question(self.named(header), share, missing)).result()

    def dump(self, header: Header, selection: Selection) -> Stream[Chunk]:
        buckets = None if selection.buckets is None else codec.encode_buckets(selection.buckets)
        request = pb.DumpRequest(
            header=self.named(header),
            table=selection.table,
            buckets=buckets,
            since=selection.since,
            for_save=selection.for_save,
        )
        return self._download("Dump", lambda: request, lambda r: codec.get_chunk(r.chunk))

    def save(self, header: Header, order: FileOrder) -> Stream[SavedFile]:
        """A worker that shares the directory writes the file. Else the records are streamed."""

        def request() -> pb.SaveRequest:
            path = _wire_path(order.new_path())
            return pb.SaveRequest(
                header=self.named(header), path=path, since=order.since, parent=order.parent
            )

        warning = ""
        if self._has_checkpoint_root:
            try:
                return self._download("Save", request, _saved_file)
            except NotShared as error:
                warning = f"{error}, so the records were streamed through this process"
            except Unauthorized:  # The read-only token cannot make a worker write.
                pass
        dump = self.dump(header, Selection(since=order.since, for_save=True))
        return written(dump, self.buckets, order, warning)

    def digest(self, header: Header) -> Stream[bytes]:
        request = pb.DigestRequest(header=self.named(header))
        return self._download("Digest", lambda: request, lambda reply: reply.digests)

    def records(self, header: Header, query: Query) -> Stream[Chunk]:
        request = codec.encode_query(self.named(header), query)
        return self._download("Records", lambda: request, lambda r: codec.get_chunk(r.chunk))

    def prepare_tables(self, header: Header, version: Version, change: TablesChange) -> None:
        request = pb.TablesRequest(
            header=self.named(header),
            version=codec.encode_version(version),
            tables_json=codec.encode_tables(change.tables),
            dropped=change.dropped,
            allow_drop=change.allow_drop,
        )
        self._long_write("PrepareTables", request)

    def purge(self, header: Header) -> None:
        self._long_write("Purge", pb.PurgeRequest(header=self.named(header)))

    def _long_write(self, method: str, request: Any) -> None:
        def attempt() -> None:
            _, signs_of_life, _ = self._calls.replies(method, lambda: request)
            for _ in signs_of_life:
                pass

        restarting(attempt, self._timeout)

    def claim(self, header: Header, writer: str) -> ShardInfo:
        request = pb.ClaimRequest(header=self.named(header), writer=writer)
        return codec.decode_info(self._calls.unary("Claim", request))

    def prepare_load(
        self,
        header: Header,
        version: Version,
        state: StoreState,
        source: Checkpoint,
        allow_drop: bool,
    ) -> None:
        """A worker that shares the directory reads the files. Else the records are streamed."""
        head = pb.RestoreRequest.Head(
            header=self.named(header),
            version=codec.encode_version(version),
            state=codec.encode_state(state),
            allow_drop=allow_drop,
        )
        if self._has_checkpoint_root:
            with contextlib.suppress(NotShared):
                path, checksum = _wire_path(source.directory), source.manifest.checksum
                request = pb.LoadRequest(head=head, path=path, checksum=checksum)
                return self._long_write("PrepareLoad", request)
        self._calls.upload(
            "PrepareRestore",
            lambda: _restore_requests(head, source.chunks_for(state, self.buckets)),
        )

    def commit(self, header: Header) -> Mapping[str, int]:
        return self.batches.commit(self.named(header)).result()

    def abort(self, header: Header, version: Version) -> None:
        request = pb.AbortRequest(header=self.named(header), version=codec.encode_version(version))
        self._calls.unary("Abort", request)

    def exchange(
        self, header: Header, trainer: TrainerRank, topic: str, note: bytes
    ) -> list[bytes]:
        request = pb.ExchangeRequest(
            header=self.named(header),
            seat=codec.encode_seat(trainer, self._calls.wait_for_trainers()),
            topic=topic,
            nonce=secrets.token_hex(16),
            note=note,
        )
        return list(self._calls.unary("Exchange", request, trainer).notes)

    def begin_move(self, header: Header) -> int:
        request = pb.BeginMoveRequest(header=self.named(header))
        return int(self._calls.unary("BeginMove", request).ticket)

    @contextlib.contextmanager
    def holding(self, header: Header, pause: float, seconds: float) -> Iterator[None]:
        """Each step waits up to `pause` meanwhile. If we die, the hold ends with our connection."""
        request = pb.HoldRequest(header=self.named(header), pause_seconds=pause, seconds=seconds)
        _, _, close = self._calls.replies("Hold", lambda: request, watched=False)
        try:
            yield
        finally:
            close()

    def receive(self, message: ResizeMessage) -> None:
        self._calls.unary("Receive", codec.encode_resize_message(message))

    def move(self, header: Header, redirect: Redirect, ticket: int = 0, tables: int = 0) -> bool:
        request = self._move_request(header, redirect, ticket, tables)
        return bool(self._calls.unary("Move", request).switched)

    def pass_on(self, header: Header, redirect: Redirect) -> None:
        """One short try at `move`, as the worker may be gone for good."""
        self._calls.once("Move", self._move_request(header, redirect, 0, 0), _HANDSHAKE_SECONDS)

    def _move_request(
        self, header: Header, redirect: Redirect, ticket: int, tables: int
    ) -> pb.MoveRequest:
        where = codec.encode_redirect(redirect)
        return pb.MoveRequest(header=self.named(header), notice=where, ticket=ticket, tables=tables)

    def successors(self, redirect: Redirect) -> list["RemoteShard"]:
        """The workers that the store has moved to, reached as this one is."""
        shards = [
            RemoteShard(a, self._timeout, self._credentials, self._wire_dtype)
            for a in redirect.addresses
        ]
        for rank, shard in enumerate(shards):
            shard.buckets = buckets_of_rank(rank, check_world_size(len(shards)))
        return shards

    def close(self) -> None:
        if os.getpid() == self._process:  # A forked child must leave its parent's sockets alone.
            self.batches.close()
            self.channel.close()

    def _describe(self, rpc: Any, left: float) -> Any:
        try:
            return rpc(pb.DescribeRequest(), timeout=left, metadata=self._calls.metadata)
        except grpc.RpcError as error:
            # Only before the first answer: after it, the credentials are known to work.
            if not self.buckets and error.code() == grpc.StatusCode.UNAVAILABLE:
                seconds = min(left, _HANDSHAKE_SECONDS)
                if fault := tls_fault(self.address, self._credentials, seconds):
                    raise Unauthorized(f"{self.name}: {fault}") from None
            raise

    def named(self, header: Header) -> pb.Header:
        """The header of a request to this worker."""
        key, (last_key, encoded) = (header, self.buckets), self._last_named
        if key != last_key:  # Only a step changes it.
            self._last_named = key, (encoded := codec.encode_header(*key))
        return encoded

    def _download(
        self, method: str, request: Callable[[], Any], decode: Callable[[Any], T | None]
    ) -> Stream[T]:
        """What `decode` gives None for is a sign of life."""
        first, rest, close = self._calls.replies(method, request)
        try:
            items = (item for item in map(decode, rest) if item is not None)
            return Stream(*codec.decode_stream_head(first.head), items, close)
        except BaseException:
            close()
            raise


def _saved_file(reply: pb.DumpReply) -> SavedFile | None:
    file = reply.file
    if not file.name:
        return None
    return SavedFile(FileEntry(file.name, file.size, file.checked_bytes, file.checksum))


def _restore_requests(
    head: pb.RestoreRequest.Head, chunks: Iterable[Chunk]
) -> Iterator[pb.RestoreRequest]:
    yield pb.RestoreRequest(head=head)
    for chunk in chunks:
        request = pb.RestoreRequest()
        codec.put_chunk(request.chunk, chunk)
        yield request
    yield pb.RestoreRequest(end=pb.Done())


def _wire_path(path: Path) -> str:
    text = str(path) if is_url(path) else os.path.realpath(path)
    if text.encode(errors="replace").decode() != text:
        raise NotShared(f"{text!r} is not UTF-8, so it cannot be named to a worker")
    return text
