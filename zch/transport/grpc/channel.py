"""The connection to one worker, which follows the worker's name to a new address.

gRPC does not do that in time. After a name has failed to resolve, it waits up to two minutes
before it asks again. It takes 20 s to give up on connecting to an address that has gone silent,
and up to 50 s on a connection that it had. So while a worker does not answer, we resolve its name
ourselves, and dial again when it has moved. We miss a move that gRPC follows between two calls, so
if the worker later goes silent there and returns to the address before, gRPC's own limits apply.
"""

import contextlib
import functools
import ipaddress
import operator
import socket
import threading
import time
import weakref
from typing import Any, NamedTuple

import grpc
import grpc.experimental

from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc import wire
from zch.transport.grpc.shard_pb2_grpc import ShardStub
from zch.transport.grpc.status import CLIENT_OPTIONS

_OPTIONS = (
    *CLIENT_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # We retry ourselves, and gRPC would keep each request for that.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 500),
)
# A call with a stream of replies then begins at once, and needs no thread. But gRPC frees such a
# call only once it is read to its end, so those that get cancelled have a connection of their own.
_THREADLESS = (grpc.experimental.ChannelOptions.SingleThreadedUnaryStream, 1)
# For the calls that Ctrl-C has left to be read in the background, which a closed channel refuses.
_DRAIN_SECONDS = 0.25
_WATCH_SECONDS = 0.5
# A worker that has not answered for so long may have moved.
_SILENT_SECONDS = 0.25


class _Connections(NamedTuple):
    main: grpc.Channel
    for_streams: grpc.Channel

    def close(self) -> None:
        for channel in self:
            channel.close()


class Channel:
    def __init__(self, address: str, tls: grpc.ChannelCredentials | None) -> None:
        self._address, self._tls = address, tls
        self._host = address.rpartition(":")[0].strip("[]")
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._waiting: set[object] = set()
        self._silent_since = 0.0
        self._gave_up_at: float | None = None  # Until the next answer.
        self._dial()
        if not _is_ip_address(self._host):
            # The thread must not keep a connection alive that its owner has dropped.
            arguments = weakref.ref(self), self._host, self._closed
            threading.Thread(target=_watch, args=arguments, name="zch-names", daemon=True).start()

    def begin_wait(self, call: object) -> None:
        """Until `end_wait`: a call with all its retries, or the reading of a stream."""
        if not self._waiting and self._gave_up_at is None:
            self._silent_since = time.monotonic()
        self._waiting.add(call)

    def end_wait(self, call: object) -> None:
        self._waiting.discard(call)

    def answered(self) -> None:
        self._silent_since, self._gave_up_at = time.monotonic(), None

    def gave_up(self) -> None:
        """A call has run out of time. The worker's silence lasts into the next."""
        self._gave_up_at = time.monotonic()

    def silence(self) -> float:
        """The seconds for which calls have had no answer, if any waits or has just given up."""
        now, gave_up_at = time.monotonic(), self._gave_up_at
        is_wanted = self._waiting or (gave_up_at and now < gave_up_at + 2 * _WATCH_SECONDS)
        return now - self._silent_since if is_wanted else 0.0

    def redial(self) -> None:
        """Takes a new connection. Calls on the old one end as CANCELLED, and so are sent again."""
        self._replace().close()

    def abandon(self) -> None:
        """`redial` after Ctrl-C. If that struck within gRPC, the old one may never close."""
        old = self._replace()

        def close() -> None:
            time.sleep(_DRAIN_SECONDS)
            old.close()

        threading.Thread(target=close, name="zch-close", daemon=True).start()

    def _replace(self) -> _Connections:
        with self._lock:
            old = self._grpc
            if not self.is_closed:
                self._dial()
            return old

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        self._grpc.close()

    def _dial(self) -> None:
        """Each connects at its first call."""
        self._grpc: _Connections = _Connections(
            self._open(*_OPTIONS, _THREADLESS), self._open(*_OPTIONS)
        )
        self.stub: Any = _stub_on(*self._grpc)

    def _open(self, *options: tuple[str, Any]) -> grpc.Channel:
        target = f"dns:///{self._address}"
        if self._tls is None:
            return grpc.insecure_channel(target, options)
        return grpc.secure_channel(target, self._tls, options)


def _watch(owner: "weakref.ref[Channel]", host: str, closed: threading.Event) -> None:
    known = _resolved(host)
    while not closed.wait(_WATCH_SECONDS) and (channel := owner()) is not None:
        if channel.silence() > _SILENT_SECONDS and (found := _resolved(host)):
            if found.isdisjoint(known):
                channel.redial()
            known = found
        del channel


def _resolved(host: str) -> set[object]:
    with contextlib.suppress(OSError, UnicodeError):
        return {found[4][0] for found in socket.getaddrinfo(host, None, 0, socket.SOCK_STREAM)}
    return set()


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _stub_on(channel: grpc.Channel, for_streams: grpc.Channel) -> Any:
    """The generated one, but the calls of lookups and steps go through `wire`.

    On the wire one message is a stream like any other, so a method can take several shapes.
    `stub.blocking[name]` is the cheapest, and `stub.begun[name]` returns before its reply.
    """
    stub: Any = ShardStub(channel)  # type: ignore[no-untyped-call]
    service = pb.DESCRIPTOR.services_by_name["Shard"]

    def bound(bind: Any, name: str) -> Any:
        reply = getattr(pb, service.methods_by_name[name].output_type.name)
        serialize, parse = (
            operator.methodcaller("SerializeToString"),
            functools.partial(wire.parsed, reply),
        )
        return bind(f"/{service.full_name}/{name}", serialize, parse, _registered_method=True)

    for method in service.methods:
        if method.server_streaming:
            setattr(stub, method.name, bound(for_streams.unary_stream, method.name))
    names = "LookupBatch", "PrepareBatch", "MeasureBatch", "Commit"
    stub.blocking = {name: bound(channel.unary_unary, name) for name in names}
    stub.begun = {name: bound(channel.unary_stream, name) for name in names}
    stub.PrepareBatch = bound(channel.stream_unary, "PrepareBatch")
    stub.MeasureBatch = bound(channel.stream_unary, "MeasureBatch")
    stub.LookupPieces = bound(channel.unary_stream, "LookupPieces")
    return stub
