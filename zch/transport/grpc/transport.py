"""Shards in workers: calls to all at once, trainers that meet there, and a store that moves."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from zch.core.locks import ReadWriteLock
from zch.errors import Moved, Unavailable, ZchError
from zch.shard.interface import Header, Redirect, Step, TrainerRank
from zch.transport.grpc.addresses import parse_addresses
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.remote import RemoteShard
from zch.transport.transport import Transport

T = TypeVar("T")


class GrpcTransport(Transport):
    def __init__(
        self,
        addresses: str | Iterable[str],
        timeout: float,
        credentials: Credentials | None = None,
        wire_dtype: str = "float32",
    ) -> None:
        listed, credentials = parse_addresses(addresses), credentials or Credentials.load()
        workers = [RemoteShard(address, timeout, credentials, wire_dtype) for address in listed]
        super().__init__(workers, timeout)
        self._membership, self._process = ReadWriteLock(), os.getpid()
        self._pool = _pool_for(workers)

    @property
    def workers(self) -> list[RemoteShard]:
        """The shards, with the calls that only a worker takes."""
        return cast(list[RemoteShard], self.shards)

    def each(self, call: Callable[[Any], T], items: Sequence[Any] | None = None) -> list[T]:
        """It waits for all calls, even if one fails.

        Of several errors it raises a `Moved`, whose redirect tells the outcome; or else an
        `Unavailable`, since then the outcome is unknown.
        """
        items = self.shards if items is None else items
        if len(items) < 2 or os.getpid() != self._process:
            return super().each(call, items)
        self.check_open()
        futures = [self._pool.submit(call, item) for item in items]
        if errors := [error for future in futures if (error := future.exception())]:
            raise min(
                errors, key=lambda e: (not isinstance(e, Moved), not isinstance(e, Unavailable))
            )
        return [future.result() for future in futures]

    def measure(self, header: Header, parts: Sequence[Step]) -> list[list[float]]:
        pairs = list(zip(self.workers, parts, strict=True))
        return self.each(lambda pair: pair[0].measure(header, pair[1]), pairs)

    def exchange(self, trainer: TrainerRank, topic: str, note: bytes) -> list[bytes]:
        """Through the first worker, so that trainers need no other channel."""
        # Without the epoch, which the leader may be raising meanwhile.
        header = self.position.header()._replace(epoch=0)
        return self.workers[0].exchange(header, trainer, topic, note)

    def following(self, operation: Callable[[], T]) -> T:
        if self._membership.is_read_here:
            return operation()
        while True:
            with self._membership.reading():
                try:
                    return operation()
                except Moved:
                    first = self.shards[0]
                    if (info := first.describe()).moved is None:
                        raise
            with self._membership.writing():
                if self.shards[0] is first:
                    self._follow(info.identity, info.moved)

    def _follow(self, identity: str, redirect: Redirect) -> None:
        # The command that moved the store may have died before it told them all.
        left = Header(identity, 0, redirect.version)
        self.each(lambda worker: worker.pass_on(left, redirect), self.workers[1:])
        successors = self.workers[0].successors(redirect)
        for worker in self.workers:
            worker.close()
        self._pool.shutdown(wait=False)
        self.shards, self._pool = list(successors), _pool_for(successors)
        self.position.follow(redirect)
        with contextlib.suppress(ZchError):  # Any later call implies it.
            self.commit(Header(redirect.identity, 0, redirect.arrival))

    def close(self) -> None:
        super().close()
        if os.getpid() == self._process:
            self._pool.shutdown(wait=False)


def _pool_for(workers: Sequence[RemoteShard]) -> concurrent.futures.ThreadPoolExecutor:
    """A thread per worker, as calls that wait for other trainers must all be under way at once."""
    return concurrent.futures.ThreadPoolExecutor(4 * len(workers), "zch-call")
