"""A shard in a worker, behind the same interface as one in this process."""

import contextlib
import functools
import operator
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import grpc

from zch.checkpoint.manifest import FileEntry
from zch.checkpoint.reader import Checkpoint
from zch.core.native import Int64s
from zch.core.records import Chunk, StoreState
from zch.core.routing import buckets_of_rank, check_world_size
from zch.errors import InvalidInput, NotShared, Unauthorized
from zch.limits import CHUNK_BYTES, MAX_REQUEST_BYTES
from zch.shard.interface import (
    Header,
    Lookup,
    Missing,
    Redirect,
    ResizeMessage,
    Selection,
    ShardInfo,
    Status,
    Step,
    Stream,
    TrainerRank,
    Version,
)
from zch.tables import Tables
from zch.transport.grpc import codec, wire
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.array_codec import WIRE_DTYPES
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.handshake import tls_fault
from zch.transport.grpc.retry import Watchdog, restarting, translated, with_retries
from zch.transport.grpc.shard_pb2_grpc import ShardStub
from zch.transport.grpc.status import CLIENT_OPTIONS

T = TypeVar("T")

_OPTIONS = (
    *CLIENT_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
_UNARY_STEP_BYTES = 4 * CHUNK_BYTES
# The worker gives up on a meeting first, so that its answer can name who is missing.
_MEETING_GRACE_SECONDS = 2.0
_HANDSHAKE_SECONDS = 2.0


class RemoteShard:
    def __init__(
        self, address: str, timeout: float, credentials: Credentials, wire_dtype: str = "float32"
    ) -> None:
        self.name = f"worker {address}"
        self.buckets = range(0)  # Known after `describe`, as is the next.
        self.has_checkpoint_root = False
        self._timeout = timeout
        self._process = os.getpid()
        self.address, self._credentials = address, credentials
        self._metadata, self._wire_dtype = credentials.metadata, wire_dtype
        if credentials.tls is None:
            self._channel = grpc.insecure_channel(f"dns:///{address}", _OPTIONS)
        else:
            self._channel = grpc.secure_channel(f"dns:///{address}", credentials.tls, _OPTIONS)
        self._stub: Any = _stub_on(self._channel)

    def describe(self) -> ShardInfo:
        reply = self._retrying(self._describe)
        info, self.has_checkpoint_root = codec.decode_info(reply), reply.has_checkpoint_root
        if not self.buckets:
            self.buckets = buckets_of_rank(info.rank, check_world_size(info.world_size))
        return info

    def open(self, identity: str, seed: int, tables: Tables) -> ShardInfo:
        text = codec.encode_tables(tables)
        request = pb.OpenRequest(identity=identity, seed=seed, tables_json=text)
        return codec.decode_info(self._call(self._stub.Open, request))

    def status(self, header: Header, with_tables: bool) -> Status:
        request = pb.StatusRequest(header=self._header(header), with_tables=with_tables)
        return codec.decode_status(self._call(self._stub.Status, request))

    def lookup(self, header: Header, ids: Mapping[str, Int64s], missing: Missing) -> Lookup:
        if (count := sum(part.size for part in ids.values())) * 8 > MAX_REQUEST_BYTES:
            raise InvalidInput(
                f"{count:,} distinct IDs for {self.name} exceed the limit of "
                f"{MAX_REQUEST_BYTES // 8:,} a call; split the batch"
            )
        dtype = WIRE_DTYPES[self._wire_dtype]
        request = codec.encode_lookup_request(self._header(header), ids, missing, dtype)
        return codec.decode_lookup(self._call(self._stub.Lookup, request))

    def dump(self, header: Header, selection: Selection) -> Stream[Chunk]:
        buckets = None if selection.buckets is None else codec.encode_buckets(selection.buckets)
        request = pb.DumpRequest(
            header=self._header(header),
            table=selection.table,
            buckets=buckets,
            since=selection.since,
        )
        return self._download(self._stub.Dump, lambda: request, lambda r: codec.get_chunk(r.chunk))

    def save(
        self, header: Header, new_path: Callable[[], Path], since: int | None, parent: str | None
    ) -> Stream[FileEntry | None]:
        """The worker writes the file, whose entry is the last item. Each attempt takes a path."""

        def request() -> pb.SaveRequest:
            path = _wire_path(new_path())
            return pb.SaveRequest(
                header=self._header(header), path=path, since=since, parent=parent
            )

        def decode(reply: pb.DumpReply) -> FileEntry | None:
            file = reply.file
            return (
                FileEntry(file.name, file.size, file.checked_bytes, file.checksum)
                if file.name
                else None
            )

        return self._download(self._stub.Save, request, decode)

    def digest(self, header: Header) -> Stream[bytes]:
        request = pb.DigestRequest(header=self._header(header))
        return self._download(self._stub.Digest, lambda: request, lambda reply: reply.digests)

    def claim(self, header: Header, writer: str) -> ShardInfo:
        request = pb.ClaimRequest(header=self._header(header), writer=writer)
        return codec.decode_info(self._call(self._stub.Claim, request))

    def prepare(self, header: Header, step: Step) -> None:
        if sum(map(codec.change_bytes, step.changes.values())) > _UNARY_STEP_BYTES:
            self._send_step(self._stub.PrepareBulk, header, step)
        else:
            (request,) = self._encoded(header, step, _UNARY_STEP_BYTES)
            self._call(self._stub.Prepare, request, step.seat)

    def measure(self, header: Header, step: Step) -> list[float]:
        return list(self._send_step(self._stub.Measure, header, step).squares)

    def prepare_restore(
        self,
        header: Header,
        version: Version,
        state: StoreState,
        chunks: Callable[[], Iterable[Chunk]],
        allow_drop: bool,
    ) -> None:
        head = self._restore_head(header, version, state, allow_drop)

        def requests() -> Iterator[pb.RestoreRequest]:
            yield pb.RestoreRequest(head=head)
            for chunk in chunks():
                request = pb.RestoreRequest()
                codec.put_chunk(request.chunk, chunk)
                yield request
            yield pb.RestoreRequest(end=pb.Done())

        self._upload(self._stub.PrepareRestore, requests)

    def prepare_load(
        self,
        header: Header,
        version: Version,
        state: StoreState,
        source: Checkpoint,
        allow_drop: bool,
    ) -> None:
        """`prepare_restore`, with the worker reading the files."""
        request = pb.LoadRequest(
            head=self._restore_head(header, version, state, allow_drop),
            path=_wire_path(source.directory),
            checksum=source.manifest.checksum,
        )

        def load() -> None:
            _, rest, _ = self._replies(self._stub.PrepareLoad, lambda: request)
            for _ in rest:
                pass

        restarting(load, self._timeout)

    def _restore_head(
        self, header: Header, version: Version, state: StoreState, allow_drop: bool
    ) -> pb.RestoreRequest.Head:
        return pb.RestoreRequest.Head(
            header=self._header(header),
            version=codec.encode_version(version),
            state=codec.encode_state(state),
            allow_drop=allow_drop,
        )

    def commit(self, header: Header) -> Mapping[str, int]:
        request = pb.CommitRequest(header=self._header(header))
        return dict(self._call(self._stub.Commit, request).rejected)

    def abort(self, header: Header, version: Version) -> None:
        request = pb.AbortRequest(
            header=self._header(header), version=codec.encode_version(version)
        )
        self._call(self._stub.Abort, request)

    def exchange(self, header: Header, seat: TrainerRank, topic: str, note: bytes) -> list[bytes]:
        request = pb.ExchangeRequest(
            header=self._header(header),
            seat=codec.encode_seat(seat, self._timeout),
            topic=topic,
            nonce=secrets.token_hex(16),
            note=note,
        )
        return list(self._call(self._stub.Exchange, request, seat).notes)

    def begin_move(self, header: Header) -> int:
        request = pb.BeginMoveRequest(header=self._header(header))
        return int(self._call(self._stub.BeginMove, request).ticket)

    @contextlib.contextmanager
    def holding(self, header: Header, pause: float, seconds: float) -> Iterator[None]:
        """Each step waits up to `pause` meanwhile. If we die, the hold ends with our connection."""
        request = pb.HoldRequest(header=self._header(header), pause_seconds=pause, seconds=seconds)
        _, _, close = self._replies(self._stub.Hold, lambda: request, watched=False)
        try:
            yield
        finally:
            close()

    def receive(self, parcel: ResizeMessage) -> None:
        self._call(self._stub.Receive, codec.encode_parcel(parcel))

    def move(self, header: Header, notice: Redirect, ticket: int = 0, tables: int = 0) -> bool:
        request = self._move_request(header, notice, ticket, tables)
        return bool(self._call(self._stub.Move, request).switched)

    def pass_on(self, header: Header, notice: Redirect) -> None:
        """One short try at `move`, as the worker may be gone for good."""
        request, seconds = self._move_request(header, notice, 0, 0), _HANDSHAKE_SECONDS
        with contextlib.suppress(grpc.RpcError):
            self._stub.Move(request, timeout=min(seconds, self._timeout), metadata=self._metadata)

    def _move_request(
        self, header: Header, notice: Redirect, ticket: int, tables: int
    ) -> pb.MoveRequest:
        where = codec.encode_notice(notice)
        return pb.MoveRequest(
            header=self._header(header), notice=where, ticket=ticket, tables=tables
        )

    def successors(self, notice: Redirect) -> list["RemoteShard"]:
        """The workers that the store has moved to, reached as this one is."""
        shards = [
            RemoteShard(a, self._timeout, self._credentials, self._wire_dtype)
            for a in notice.addresses
        ]
        for rank, shard in enumerate(shards):
            shard.buckets = buckets_of_rank(rank, check_world_size(len(shards)))
        return shards

    def close(self) -> None:
        if os.getpid() == self._process:  # A forked child must leave its parent's sockets alone.
            self._channel.close()

    def _describe(self, left: float) -> Any:
        try:
            return self._stub.Describe(pb.DescribeRequest(), timeout=left, metadata=self._metadata)
        except grpc.RpcError as error:
            # Only before the first answer: after it, the credentials are known to work.
            if not self.buckets and error.code() == grpc.StatusCode.UNAVAILABLE:
                seconds = min(left, _HANDSHAKE_SECONDS)
                if fault := tls_fault(self.address, self._credentials, seconds):
                    raise Unauthorized(f"{self.name}: {fault}") from None
            raise

    def _header(self, header: Header) -> pb.Header:
        return codec.encode_header(header, self.buckets)

    def _patience(self, seat: TrainerRank | None) -> float:
        return self._timeout + (_MEETING_GRACE_SECONDS if seat and seat.trainers > 1 else 0)

    def _retrying(self, send: Callable[[float], T], seat: TrainerRank | None = None) -> T:
        if os.getpid() != self._process:
            raise InvalidInput(
                "a connection cannot be used in a forked process, such as a DataLoader worker; "
                "look up rows in the main process, or spawn processes that call zch.connect"
            )
        return with_retries(send, self.name, self._patience(seat))

    def _call(self, method: Any, request: Any, seat: TrainerRank | None = None) -> Any:
        return self._retrying(
            lambda left: method(request, timeout=left, metadata=self._metadata), seat
        )

    def _send_step(self, method: Any, header: Header, step: Step) -> Any:
        return self._upload(method, lambda: self._encoded(header, step, CHUNK_BYTES), step.seat)

    def _encoded(self, header: Header, step: Step, message_bytes: int) -> Iterator[Any]:
        dtype = WIRE_DTYPES[self._wire_dtype]
        return codec.encode_step(self._header(header), step, self._timeout, message_bytes, dtype)

    def _upload(
        self, method: Any, requests: Callable[[], Iterator[Any]], seat: TrainerRank | None = None
    ) -> Any:
        def send(left: float) -> Any:
            watchdog = Watchdog(left)
            failures: list[Exception] = []

            # gRPC runs this on its own thread, and would log an error rather than raise it.
            def fed() -> Iterator[Any]:
                try:
                    for request in requests():
                        watchdog.feed()
                        yield request
                except Exception as error:
                    failures.append(error)

            future = method.future(fed(), metadata=self._metadata)
            watchdog.watch(future.cancel)
            try:
                return future.result()
            except (grpc.RpcError, grpc.FutureCancelledError):
                raise (failures[0] if failures else future) from None
            finally:
                watchdog.stop()
                future.cancel()

        return self._retrying(send, seat)

    def _download(
        self, method: Any, request: Callable[[], Any], decode: Callable[[Any], T]
    ) -> Stream[T]:
        first, rest, close = self._replies(method, request)
        try:
            return Stream(*codec.decode_stream_head(first.head), (decode(r) for r in rest), close)
        except BaseException:
            close()
            raise

    def _replies(
        self, method: Any, request: Callable[[], Any], watched: bool = True
    ) -> tuple[Any, Iterator[Any], Callable[[], None]]:
        """The first reply, the others, and a way to hang up. It retries until it has the first."""

        def start(left: float) -> tuple[Any, Iterator[Any], Callable[[], None]]:
            replies = method(request(), metadata=self._metadata)
            watchdog = Watchdog(self._timeout)
            watchdog.watch(replies.cancel)

            def close() -> None:
                watchdog.stop()
                replies.cancel()

            def rest() -> Iterator[Any]:
                try:
                    for reply in replies:
                        watchdog.feed()
                        yield reply
                        watchdog.feed()
                except grpc.RpcError as error:
                    raise translated(error, self.name) from None
                finally:
                    close()

            try:
                first = next(replies)
            except BaseException:
                close()
                raise
            if not watched:
                watchdog.stop()
            return first, rest(), close

        return self._retrying(start)


def _stub_on(channel: grpc.Channel) -> Any:
    """The generated one, but the calls that carry rows go through `wire`."""
    stub: Any = ShardStub(channel)  # type: ignore[no-untyped-call]
    service = pb.DESCRIPTOR.services_by_name["Shard"]
    for name in ("Lookup", "Prepare", "PrepareBulk", "Measure"):
        method = service.methods_by_name[name]
        bind: Any = channel.stream_unary if method.client_streaming else channel.unary_unary
        parse = functools.partial(wire.parsed, getattr(pb, method.output_type.name))
        serialize = operator.methodcaller("SerializeToString")
        setattr(
            stub,
            name,
            bind(f"/{service.full_name}/{name}", serialize, parse, _registered_method=True),
        )
    return stub


def _wire_path(path: Path) -> str:
    text = os.path.realpath(path)
    if text.encode(errors="replace").decode() != text:
        raise NotShared(f"{text!r} is not UTF-8, so it cannot be named to a worker")
    return text
