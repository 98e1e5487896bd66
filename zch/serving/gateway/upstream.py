"""The gateway's connection to the workers, made on demand and again when they hold a new store."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from zch.client.client import Client
from zch.errors import InvalidInput, OutOfStep, Unauthorized, Unavailable
from zch.shard.ownership import START_AFRESH
from zch.transport import deadlines
from zch.transport.grpc.addresses import parse_addresses
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.transport import GrpcTransport

T = TypeVar("T")

_CHECK_SECONDS = 2.0


class NoTables(Unavailable):
    """All workers answer, and are empty."""


class Upstream:
    def __init__(self, addresses: str, timeout: float, credentials: Credentials) -> None:
        self.timeout = timeout
        self._addresses, self._credentials = parse_addresses(addresses), credentials
        self._current: Client | None = None
        # A client that was replaced stays open until its last call has ended.
        self._users: collections.Counter[Client] = collections.Counter()
        self._closed = False
        self._lock, self._opening = threading.Lock(), threading.Lock()

    def check(self) -> None:
        """Raises on wrong addresses or credentials, or if a worker is down. It opens nothing."""
        with contextlib.closing(self._dial(min(self.timeout, _CHECK_SECONDS))) as client:
            client.session.describe()

    def _dial(self, timeout: float) -> Client:
        return Client(GrpcTransport(self._addresses, timeout, self._credentials))

    def read(self, call: Callable[[Client], T]) -> T:
        """What is wrong between us and the workers is not the caller's fault: it is Unavailable."""
        try:
            with contextlib.suppress(OutOfStep), self._client() as client:
                return call(client)
            with self._client() as client:
                return call(client)
        except (OutOfStep, Unauthorized) as error:
            raise _unreadable(error) from None

    def close(self) -> None:
        """Also ends the calls that still wait for a worker."""
        with self._lock:
            self._closed = True
            for client in self._users:
                client.close()

    @contextlib.contextmanager
    def _client(self) -> Iterator[Client]:
        with self._lock:
            if self._closed:
                raise Unavailable("the gateway is stopping; try another")
            if self._current is None:
                self._current = self._dial(self.timeout)
            client = self._current
            self._users[client] += 1
        usable = bool(client.tables)
        try:
            self._open(client)
            usable = True
            yield client
        except OutOfStep:
            usable = False
            raise
        finally:
            self._release(client, usable)

    def _release(self, client: Client, usable: bool) -> None:
        with self._lock:
            if not usable and client is self._current:
                self._current = None
                # It may have followed a resize, and the old workers may be gone.
                self._addresses = [w.address for w in cast(GrpcTransport, client.transport).workers]
            self._users[client] -= 1
            if not self._users[client] and client is not self._current:
                del self._users[client]
                client.close()

    def _open(self, client: Client) -> None:
        deadline = deadlines.current(self.timeout)
        cause = functools.partial(client.transport.held_up, "the gateway's other calls")
        if (waited := deadline.elapsed()) > self.timeout / 4:  # For one of the gateway's threads.
            deadline.note_wait(cause(), waited)
            if not deadline.left():
                raise deadline.missed()
        if client.tables:
            return
        deadline.wait(lambda seconds: self._opening.acquire(timeout=seconds), lambda: None, cause)
        try:
            if not client.tables:
                _check_filled(client)
                client.session.open({}, None)
        except InvalidInput as error:
            raise _unreadable(error) from None
        finally:
            self._opening.release()


def _check_filled(client: Client) -> None:
    """To open an empty worker would fix its seed and identity before a trainer has chosen them."""
    infos = client.session.describe()
    empty = [
        shard.name
        for shard, info in zip(client.transport.shards, infos, strict=True)
        if not (info.state and info.state.tables)
    ]
    if len(empty) == len(infos):
        raise NoTables(
            "the workers have no tables yet; connect a trainer, or start them with --checkpoint"
        )
    if empty:
        raise Unavailable(
            f"{empty[0]} has no tables, but others do. If it restarted, {START_AFRESH}"
        )


def _unreadable(cause: Exception) -> Unavailable:
    return Unavailable(f"the gateway cannot read from its workers: {cause}")
