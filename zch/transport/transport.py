"""The `Transport` seam: one call to all shards of a store, and agreement among its trainers.

This class asks the shards one by one, and knows how to get their answers at one version.
`LocalTransport` and `GrpcTransport` replace what they can do better.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from zch.core.batch import Batch
from zch.core.native import Bools
from zch.core.pooling import Sums
from zch.core.rows import NOTHING_FOUND, Found, Missing, Rows
from zch.errors import InvalidInput, OutOfStep, Unavailable
from zch.shard.interface import Header, ShardHandle, Step, TrainerRank, Version
from zch.transport import deadlines
from zch.transport.position import Position, Versioned
from zch.transport.replicas import ReplicaRead
from zch.transport.retry import attempts

T = TypeVar("T")
V = TypeVar("V", bound=Versioned)


class Lookup(NamedTuple):
    batch: Batch  # As it was routed.
    version: Version
    found: list[Found]  # By rank.

    def rows(self) -> list[Rows]:
        return [found.rows for found in self.found]

    def flags(self) -> Bools:
        """For each of the caller's IDs, whether it has a row of its own. Padding has none."""
        native, flags = self.batch.native, np.zeros(self.batch.bags.ids.size, np.bool_)
        flags[native.sources] = np.concatenate([found.flags for found in self.found])[
            native.inverse
        ]
        return flags


class Transport:
    kind = "connected"
    may_lose_steps = True  # Its shards may have come back from an old journal.

    def __init__(self, shards: Sequence[ShardHandle], timeout: float) -> None:
        self.shards = list(shards)  # By rank, once they have been described.
        self.timeout, self.position = timeout, Position()
        self._closed = False

    def lookup(self, batch: Batch, missing: Missing) -> Lookup:
        """One call per shard that owns any of the IDs. Call it within `reading`."""
        batch = batch.routed(len(self.shards))
        shares = dict(zip(self.shards, batch.shares, strict=True))
        owners = [shard for shard, share in shares.items() if share.size]
        replies = self.read(lambda shard, h: shard.lookup(h, shares[shard], missing), owners)
        found = {shard: reply.found for shard, reply in zip(owners, replies, strict=True)}
        version = replies[0].version if replies else self.position.version
        return Lookup(batch, version, [found.get(shard, NOTHING_FOUND) for shard in self.shards])

    def prepare(self, header: Header, parts: Sequence[Step]) -> None:
        pairs = list(zip(self.shards, parts, strict=True))
        self.each(lambda pair: pair[0].prepare(header, pair[1]), pairs)

    def commit(self, header: Header) -> list[Mapping[str, int]]:
        return self.each(lambda shard: shard.commit(header))

    def ready(self, sums: Sums) -> Sums:
        """The sums in the form in which they reach the shards."""
        return sums.added_up()

    def measure(self, header: Header, parts: Sequence[Step]) -> list[list[float]]:
        """By rank, each bucket's squares of all trainers' averaged gradients."""
        raise NotImplementedError("only workers take several trainers")

    def exchange(
        self, header: Header, trainer: TrainerRank, topic: str, note: bytes
    ) -> list[bytes]:
        """Every trainer's note, in rank order."""
        raise NotImplementedError("only workers take several trainers")

    def reading(self) -> AbstractContextManager[None]:
        """The rows that `lookup` gives are good until this ends."""
        return contextlib.nullcontext()

    def writing(self) -> AbstractContextManager[None]:
        """Surrounds each step, save and restore."""
        return contextlib.nullcontext()

    def following(self, operation: Callable[[], T]) -> T:
        """Runs it on one set of shards. If the store has left those, it runs again on the new."""
        return operation()

    def held_up(self, calls: str) -> str:
        """For a message: these calls that kept another waiting, and who keeps them, if anyone."""
        return calls

    def each(self, call: Callable[[Any], T], items: Sequence[Any] | None = None) -> list[T]:
        """`call` on every shard, or on `items`."""
        self.check_open()
        return [call(item) for item in (self.shards if items is None else items)]

    def first_then_rest(self, call: Callable[[ShardHandle], T]) -> list[T]:
        """Rank 0 settles a race between clients before any other shard hears of it."""
        return self.each(call, self.shards[:1]) + self.each(call, self.shards[1:])

    def read(
        self,
        call: Callable[[ShardHandle, Header], V],
        shards: Sequence[ShardHandle] | None = None,
        discard: Callable[[V], object] = lambda reply: None,
    ) -> list[V]:
        """The shards' replies at one version. Those that are behind are asked again."""
        shards = self.shards if shards is None else shards
        replies: dict[ShardHandle, V] = {}
        try:
            if self.position.on_replicas and shards:
                ReplicaRead(self, call, shards, replies, discard).run()
            else:
                self._read_one_step(call, shards, replies, discard)
            return [replies[shard] for shard in shards]
        except BaseException:
            for reply in list(replies.values()):
                discard(reply)
            raise

    def _read_one_step(
        self,
        call: Callable[[ShardHandle, Header], V],
        shards: Sequence[ShardHandle],
        replies: dict[ShardHandle, V],
        discard: Callable[[V], object],
    ) -> None:
        position = self.position

        def ask(shard: ShardHandle) -> None:
            # A loop: a closure that calls itself is a cycle, which would keep the rows alive.
            while shard not in replies:
                header = position.header()
                try:
                    replies[shard] = call(shard, header)
                except OutOfStep:
                    # Else the new writer is this very client, on another thread.
                    if header.epoch in (0, position.epoch):
                        raise

        for _ in attempts(deadlines.current(self.timeout).left()):
            self.each(ask, [shard for shard in shards if shard not in replies])
            versions = {reply.version for reply in replies.values()}
            position.advance(wanted := max(versions, default=position.version))
            if len(versions) < 2:
                return
            steps = {shard.name: reply.version.step for shard, reply in replies.items()}
            for shard in [s for s, reply in replies.items() if reply.version != wanted]:
                discard(replies.pop(shard))
        slowest = min(steps, key=steps.__getitem__)
        raise Unavailable(
            f"the workers were not at one step within {self.timeout:g} s: {slowest} is at step "
            f"{steps[slowest]}; raise the timeout"
        )

    def copied(self) -> "Transport":
        """New shards with the same records, which no client has opened."""
        raise InvalidInput(
            "a connected store cannot be copied, as the copy's rows would go on changing; "
            "save it and use Store.load, or share the model rather than copy it"
        )

    def check_open(self) -> None:
        if self._closed:
            raise InvalidInput("the store is closed; make a new one, or connect again")

    def close(self) -> None:
        self._closed = True
        for shard in self.shards:
            shard.close()
