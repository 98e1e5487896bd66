"""Shards in workers: calls to all at once, trainers that meet there, and a store that moves."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from zch import limits
from zch.core.locks import LockTimeout, ReadWriteLock
from zch.core.rows import NOTHING_FOUND, Missing
from zch.errors import CheckpointError, InvalidInput, Moved, OutOfMemory, Unavailable, ZchError
from zch.shard.interface import Header, LookupReply, Redirect, Step, TrainerRank
from zch.transport import deadlines
from zch.transport.grpc.addresses import parse_addresses
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.lookup_codec import Question
from zch.transport.grpc.pending import Pending
from zch.transport.grpc.remote import RemoteShard
from zch.transport.signals import uninterrupted
from zch.transport.threads import Threads
from zch.transport.transport import B, Lookup, Transport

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
        self.checks_values = wire_dtype == "float32"  # Rounding makes an infinity finite.

    @property
    def workers(self) -> list[RemoteShard]:
        """The shards, with the calls that only a worker takes."""
        return cast(list[RemoteShard], self.shards)

    def each(self, call: Callable[[Any], T], items: Sequence[Any] | None = None) -> list[T]:
        """On a thread each. It waits for all calls, even if one fails."""
        items = self.shards if items is None else items
        if len(items) < 2 or os.getpid() != self._process:
            return super().each(call, items)
        self.check_open()
        calls = [functools.partial(call, item) for item in items]
        with self._threads.running(calls, deadlines.current(self.timeout)) as tasks:
            pass
        if errors := [task.error for task in tasks if task.error]:
            raise _most_telling(errors)
        return [task.result for task in tasks]

    def lookup(self, batch: B, missing: Missing, placing: bool = False) -> Lookup[B]:
        batch = batch.routed(len(workers := self.workers))
        ranks = {workers[rank]: rank for rank, share in enumerate(batch.shares) if share.size}
        outputs = batch.outputs_to_place(limits.PIECE_BYTES) if placing else None

        narrows = batch.tables.are_bfloat16
        asked_before: set[RemoteShard] = set()

        def ask(asked: Sequence[Any], header: Header, replies: dict[Any, LookupReply]) -> None:
            def begin(worker: RemoteShard) -> Pending[LookupReply]:
                rank, again = ranks[worker], worker in asked_before
                asked_before.add(worker)
                question = Question(
                    worker.named(header), batch.shares[rank], missing, again, narrows
                )
                place = None if outputs is None else functools.partial(outputs.place, rank)
                return worker.batches.lookup(question, place, alone=len(asked) == 1)

            self._at_once(begin, asked, replies)

        replies = self.at_one_version(ask, list(ranks))
        found = [NOTHING_FOUND] * len(workers)
        for rank, reply in zip(ranks.values(), replies, strict=True):
            found[rank] = reply.found
        version = replies[0].version if replies else self.position.version
        return Lookup(batch, version, found, None if outputs is None else outputs.take(), narrows)

    def prepare(self, header: Header, parts: Sequence[Step]) -> list[Mapping[str, int]] | None:
        if len(workers := self.workers) == 1:
            return self._prepare_and_commit(workers[0], header, parts[0])
        steps = dict(zip(workers, parts, strict=True))
        self._at_once(lambda w: w.batches.prepare(w.named(header), steps[w]), workers, {})
        return None

    def _prepare_and_commit(
        self, worker: RemoteShard, header: Header, step: Step
    ) -> list[Mapping[str, int]] | None:
        """With no other shard to refuse the step, the worker need not wait for a commit."""
        self.check_open()
        pending = worker.batches.prepare(worker.named(header), step, alone=True)
        try:
            reply = pending.result()
        except (InvalidInput, OutOfMemory, CheckpointError):
            if not pending.was_repeated:
                raise
            # The try that went unanswered may have come late. After the abort, none can.
            with contextlib.suppress(CheckpointError):
                worker.abort(header, step.version)
            if worker.status(header, with_tables=False).version != step.version:
                raise
            return None
        return [reply.rejected] if reply.committed else None

    def commit(self, header: Header) -> list[Mapping[str, int]]:
        alone = len(workers := self.workers) == 1
        return self._at_once(lambda w: w.batches.commit(w.named(header), alone), workers, {})

    def measure(self, header: Header, parts: Sequence[Step]) -> list[list[float]]:
        steps = dict(zip(self.workers, parts, strict=True))
        return self._at_once(lambda w: w.batches.measure(w.named(header), steps[w]), steps, {})

    def _at_once(
        self,
        begin: Callable[[RemoteShard], Pending[T]],
        workers: Iterable[RemoteShard],
        replies: dict[RemoteShard, T],
    ) -> list[T]:
        """Begins all calls, and then waits for each, even if one fails. `replies` gets the others'.

        All trainers wait and retry in rank order, so none waits at one worker for a trainer that
        waits at another.
        """
        self.check_open()
        begun: dict[RemoteShard, Pending[T]] = {}
        errors: list[BaseException] = []
        try:
            for worker in workers:
                begun[worker] = begin(worker)
            for worker, pending in begun.items():
                try:
                    replies[worker] = pending.result()
                except ZchError as error:
                    errors.append(error)
        except BaseException:
            for pending in begun.values():
                pending.cancel()
            raise
        if errors:
            raise _most_telling(errors)
        return [replies[worker] for worker in begun]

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


def _most_telling(errors: list[BaseException]) -> BaseException:
    """A `Moved`, whose redirect tells the outcome; or else an `Unavailable`, as that is unknown."""
    chosen = min(errors, key=lambda e: (not isinstance(e, Moved), not isinstance(e, Unavailable)))
    errors.clear()  # Or the list and the error's traceback would keep each other, and rows, alive.
    return chosen
