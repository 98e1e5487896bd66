"""Shards in workers: calls to all at once, trainers that meet there, and a store that moves."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from zch.core.locks import LockTimeout, ReadWriteLock
from zch.errors import Moved, Unavailable, ZchError
from zch.shard.interface import Header, Redirect, Step, TrainerRank
from zch.transport import deadlines
from zch.transport.grpc.addresses import parse_addresses
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.remote import RemoteShard
from zch.transport.signals import uninterrupted
from zch.transport.threads import Threads
from zch.transport.transport import Transport

T = TypeVar("T")

# Readers hold the lock for an instant as they enter, which must not fail a call that is late.
_LOCK_SECONDS = 0.1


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
        self._threads = Threads()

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
        calls = [functools.partial(call, item) for item in items]
        with self._threads.running(calls, deadlines.current(self.timeout)) as tasks:
            pass
        if errors := [task.error for task in tasks if task.error]:
            raise min(
                errors, key=lambda e: (not isinstance(e, Moved), not isinstance(e, Unavailable))
            )
        return [task.result for task in tasks]

    def measure(self, header: Header, parts: Sequence[Step]) -> list[list[float]]:
        pairs = list(zip(self.workers, parts, strict=True))
        return self.each(lambda pair: pair[0].measure(header, pair[1]), pairs)

    def exchange(
        self, header: Header, trainer: TrainerRank, topic: str, note: bytes
    ) -> list[bytes]:
        """Through the first worker, so that trainers need no other channel."""
        return self.workers[0].exchange(header, trainer, topic, note)

    def held_up(self, calls: str) -> str:
        worker = max(self.workers, key=lambda worker: worker.channel.silence())
        if (seconds := worker.channel.silence()) < self.timeout / 4:
            return calls
        return f"{calls}, as {worker.name} has not answered for {seconds:.2f} s"

    def following(self, operation: Callable[[], T]) -> T:
        deadline = deadlines.current(self.timeout)
        if self._membership.is_read_here:
            return deadline.run(operation)
        try:
            return deadline.run(lambda: self._chase(operation, deadline))
        except LockTimeout:
            cause = self.held_up("another thread, which follows the store to its new workers")
            deadline.note_wait(cause, deadline.elapsed())
            raise deadline.missed() from None
        except (KeyboardInterrupt, SystemExit):
            for worker in self.workers if os.getpid() == self._process else ():
                worker.channel.abandon()
            raise

    def staying(self) -> contextlib.AbstractContextManager[None]:
        """Within this, `following` raises `Moved` and does not follow."""
        return self._membership.reading()

    def _chase(self, operation: Callable[[], T], deadline: deadlines.Deadline) -> T:
        while True:
            with self._membership.reading(deadline.left() + _LOCK_SECONDS):
                try:
                    return operation()
                except Moved:
                    first = self.shards[0]
                    if (info := first.describe()).moved is None:
                        raise
            with self._membership.writing(deadline.left() + _LOCK_SECONDS):
                if self.shards[0] is first:
                    self._follow(info.identity, info.moved)

    def _follow(self, identity: str, redirect: Redirect) -> None:
        # The command that moved the store may have died before it told them all.
        left, former = Header(identity, 0, redirect.version), self.workers
        self.each(lambda worker: worker.pass_on(left, redirect), former[1:])
        successors = former[0].successors(redirect)
        with uninterrupted():  # Or Ctrl-C could leave the new workers with the old identity.
            self.shards = list(successors)
            self.position.follow(redirect)
        for worker in former:
            worker.close()
        with contextlib.suppress(ZchError):  # Any later call implies it.
            self.commit(Header(redirect.identity, 0, redirect.arrival))

    def close(self) -> None:
        super().close()
        if os.getpid() == self._process:
            self._threads.close()
