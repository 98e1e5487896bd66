"""The gateway's connection to the workers, made on demand and again when they hold a new store."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from zch.client.fleet import Fleet
from zch.errors import InvalidInput, OutOfStep, Unauthorized, Unavailable
from zch.transport.grpc.addresses import parse_addresses
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.remote import RemoteShard

T = TypeVar("T")

_CHECK_SECONDS = 2.0


class NoTables(Unavailable):
    """All workers answer, and are empty."""


class Upstream:
    def __init__(self, addresses: str, timeout: float, credentials: Credentials) -> None:
        self.timeout = timeout
        self._addresses, self._credentials = parse_addresses(addresses), credentials
        self._current: Fleet | None = None
        # A fleet that was replaced stays open until its last call has ended.
        self._users: collections.Counter[Fleet] = collections.Counter()
        self._closed = False
        self._lock, self._opening = threading.Lock(), threading.Lock()

    def check(self) -> None:
        """Raises on wrong addresses or credentials, or if a worker is down. It opens nothing."""
        seconds = min(self.timeout, _CHECK_SECONDS)
        with contextlib.closing(Fleet.dial(self._addresses, seconds, self._credentials)) as fleet:
            fleet.describe()

    def read(self, call: Callable[[Fleet], T]) -> T:
        """What is wrong between us and the workers is not the caller's fault: it is Unavailable."""
        try:
            with contextlib.suppress(OutOfStep), self._fleet() as fleet:
                return call(fleet)
            with self._fleet() as fleet:
                return call(fleet)
        except (OutOfStep, Unauthorized) as error:
            raise _unreadable(error) from None

    def close(self) -> None:
        """Also ends the calls that still wait for a worker."""
        with self._lock:
            self._closed = True
            for fleet in self._users:
                fleet.close()

    @contextlib.contextmanager
    def _fleet(self) -> Iterator[Fleet]:
        with self._lock:
            if self._closed:
                raise Unavailable("the gateway is stopping; try another")
            if self._current is None:
                self._current = Fleet.dial(self._addresses, self.timeout, self._credentials)
            fleet = self._current
            self._users[fleet] += 1
        usable = False
        try:
            self._open(fleet)
            usable = True
            yield fleet
        except OutOfStep:
            usable = False
            raise
        finally:
            self._release(fleet, usable)

    def _release(self, fleet: Fleet, usable: bool) -> None:
        with self._lock:
            if not usable and fleet is self._current:
                self._current = None
                # It may have followed a resize, and the old workers may be gone.
                self._addresses = [cast(RemoteShard, shard).address for shard in fleet.shards]
            self._users[fleet] -= 1
            if not self._users[fleet] and fleet is not self._current:
                del self._users[fleet]
                fleet.close()

    def _open(self, fleet: Fleet) -> None:
        if not self._opening.acquire(timeout=self.timeout):
            raise Unavailable("the gateway is still connecting to its workers; check that they run")
        try:
            if not fleet.tables:
                _check_filled(fleet)
                fleet.open({}, None)
        except InvalidInput as error:
            raise _unreadable(error) from None
        finally:
            self._opening.release()


def _check_filled(fleet: Fleet) -> None:
    """To open an empty worker would fix its seed and identity before a trainer has chosen them."""
    infos = fleet.describe()
    empty = [
        shard.name
        for shard, info in zip(fleet.shards, infos, strict=True)
        if not (info.state and info.state.tables)
    ]
    if len(empty) == len(infos):
        raise NoTables(
            "the workers have no tables yet; connect a trainer, or start them with --checkpoint"
        )
    if empty:
        raise Unavailable(
            f"{empty[0]} has no tables, but others do. If it restarted, start all workers again "
            "from one checkpoint"
        )


def _unreadable(cause: Exception) -> Unavailable:
    return Unavailable(f"the gateway cannot read from its workers: {cause}")
