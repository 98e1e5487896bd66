"""The `Transport` seam: one call to all shards of a store, and agreement among its trainers.

This class asks the shards one by one, and knows how to get their answers at one version.
`LocalTransport` and `GrpcTransport` replace what they can do better.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from zch.core.batch import Batch
from zch.core.native import Bools
from zch.core.pooling import Sums
from zch.core.rows import NOTHING_FOUND, Found, Missing, Rows
from zch.errors import InvalidInput, OutOfStep, Unavailable
from zch.shard.interface import Header, ShardHandle, Step, TrainerRank, Version
from zch.transport.position import NO_VERSION, Position
from zch.transport.retry import attempts


class Versioned(Protocol):
    @property
    def version(self) -> Version: ...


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

    def exchange(self, trainer: TrainerRank, topic: str, note: bytes) -> list[bytes]:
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
        shards, position = self.shards if shards is None else shards, self.position
        replies: dict[ShardHandle, V] = {}
        wanted = NO_VERSION

        def ask(shard: ShardHandle) -> None:
            # A loop: a closure that calls itself is a cycle, which would keep the rows alive.
            while shard not in replies:
                header = position.header()
                if position.on_replicas:
                    header = Header(position.identity, 0, wanted)
                try:
                    replies[shard] = call(shard, header)
                except OutOfStep:
                    # Else the new writer is this very client, on another thread.
                    if header.epoch in (0, position.epoch):
                        raise

        try:
            for number, _ in enumerate(attempts(self.timeout)):
                self.each(ask, [shard for shard in shards if shard not in replies])
                versions = {reply.version for reply in replies.values()}
                wanted = max(versions, default=position.version)
                if position.on_replicas and len(versions) > 1:
                    # They keep some earlier saves: the slowest one's, or the last that all had.
                    # After a rollback, the earlier save has the later step.
                    by_step = sorted(versions, key=lambda version: version.step)
                    wanted = (by_step[0], position.version, by_step[-1])[number % 3]
                else:
                    position.advance(wanted)
                if len(versions) < 2:
                    return [replies[shard] for shard in shards]
                steps = {shard.name: reply.version.step for shard, reply in replies.items()}
                for shard in [s for s, reply in replies.items() if reply.version != wanted]:
                    discard(replies.pop(shard))
            slowest = min(steps, key=steps.__getitem__)
            remedy = "see its log, and that all follow one checkpoint"
            raise Unavailable(
                f"the workers were not at one step within {self.timeout:g} s: {slowest} is at step "
                f"{steps[slowest]}; {remedy if position.on_replicas else 'raise the timeout'}"
            )
        except BaseException:
            for reply in list(replies.values()):
                discard(reply)
            raise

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
