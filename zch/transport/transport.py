"""The `Transport` seam: one call to all shards of a store, and agreement among its trainers.

This class knows how to get the shards' answers at one version. `LocalTransport`,
`GrpcTransport` and `CollectiveTransport` add how lookups and steps reach them.
"""

import abc
import contextlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from zch.checkpoint.commit import drafting
from zch.checkpoint.draft import Drafter
from zch.core.batch import Batch
from zch.core.native import Bools, Floats
from zch.core.rows import Found, Missing, Rows
from zch.errors import InvalidInput, OutOfStep, Unavailable
from zch.shard.interface import Header, ShardHandle, Step, TrainerRank, Version
from zch.transport import deadlines
from zch.transport.position import Position, Versioned
from zch.transport.replicas import Ask, ReplicaRead
from zch.transport.retry import attempts

T = TypeVar("T")
B = TypeVar("B", bound=Batch)
V = TypeVar("V", bound=Versioned)

_ASKS_IN_A_ROW = 3


class Lookup(NamedTuple, Generic[B]):
    batch: B  # As it was routed.
    version: Version
    found: list[Found]  # By rank.
    # By feature, if the rows were placed as they arrived. Then `found` has only the flags.
    placed: list[Floats] | None = None
    is_narrowed: bool = False  # The rows came in 16 bits, as all tables were taken to be bfloat16.

    def rows(self) -> list[Rows]:
        return [found.rows for found in self.found]

    def flags(self) -> list[Bools]:
        return [found.flags for found in self.found]


class Transport(abc.ABC):
    kind = "connected"
    may_lose_steps = True  # Its shards may have come back from an old journal.
    checks_values = True  # Its shards refuse values that are not finite.
    # Otherwise `shards` has only this trainer's own. Then every trainer does for that what one
    # would do for all, and `collect` joins their results.
    reaches_all = True
    runs_ahead = True  # A prefetch may go on once its call has returned.

    def __init__(self, shards: Sequence[ShardHandle], timeout: float) -> None:
        self.shards = list(shards)  # By rank, once they have been described.
        self.timeout, self.position = timeout, Position()
        self.writer_name = secrets.token_hex(16)
        self._closed = False

    @property
    def world_size(self) -> int:
        return len(self.shards)

    @abc.abstractmethod
    def lookup(self, batch: B, missing: Missing, placing: bool = False) -> Lookup[B]:
        """One call per shard that owns any of the IDs. Call it within `reading`.

        A caller that will only pool the rows, on the host and with no weights, passes `placing`.
        """

    def find_ahead(self, batch: Batch) -> None:  # noqa: B027 - a lookup has usually done it
        """Gets ahead with a step on this batch, while its gradients are not yet known."""

    @abc.abstractmethod
    def prepare(self, header: Header, parts: Sequence[Step]) -> list[Mapping[str, int]] | None:
        """If it has committed the step as well, it returns what `commit` would."""

    @abc.abstractmethod
    def commit(self, header: Header) -> list[Mapping[str, int]]:
        """By rank, how many new IDs the step rejected, for the tables where it did."""

    def measure(self, header: Header, parts: Sequence[Step]) -> list[list[float]]:
        """By rank, each bucket's squares of all trainers' averaged gradients."""
        raise NotImplementedError("an embedded store has one trainer")

    def exchange(
        self, header: Header, trainer: TrainerRank, topic: str, note: bytes
    ) -> list[bytes]:
        """Every trainer's note, in rank order."""
        raise NotImplementedError("an embedded store has one trainer")

    def collect(self, topic: str, work: Callable[[], list[T]]) -> list[T]:
        """From `work`, which gives results for `shards`, to those of all the store's shards."""
        return work()

    def patiently(self, topic: str, work: Callable[[], T]) -> T:
        """This trainer's own work, for which the others wait however long it takes."""
        own: list[T] = []

        def run() -> list[None]:
            own.append(work())
            return []

        self.collect(topic, run)
        return own[0]

    def sharing_errors(self, topic: str) -> AbstractContextManager[None]:
        """Surrounds the work before a call that other trainers would wait for in vain."""
        return contextlib.nullcontext()

    def drafting(self, directory: Path) -> AbstractContextManager[Drafter]:
        """A checkpoint to which `shards` can add their files."""
        return drafting(directory)

    def on_first(self, topic: str, work: Callable[[], T]) -> T:
        """Within a save: work that one trainer does for all."""
        return work()

    def for_background(self) -> "Transport":
        """The same shards, for a save that goes on beside this one's calls."""
        return self

    def in_order(self, read: Callable[[], T]) -> Callable[[], T]:
        """The lookup keeps its place among this trainer's calls. Another thread must run it."""
        return read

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
        """The shards' replies to `call`, at one version."""

        def ask(asked: Sequence[ShardHandle], header: Header, replies: dict[Any, V]) -> None:
            self.each(lambda shard: replies.update({shard: call(shard, header)}), asked)

        return self.at_one_version(ask, self.shards if shards is None else shards, discard)

    def at_one_version(
        self,
        ask: Ask[V],
        shards: Sequence[ShardHandle],
        discard: Callable[[V], object] = lambda reply: None,
    ) -> list[V]:
        """The shards that are behind the others are asked again."""
        replies: dict[ShardHandle, V] = {}
        try:
            if self.position.on_replicas and shards:
                ReplicaRead(self, ask, shards, replies, discard).run()
            else:
                self._read_one_step(ask, shards, replies, discard)
            return [replies[shard] for shard in shards]
        except BaseException:
            for reply in list(replies.values()):
                discard(reply)
            raise

    def _read_one_step(
        self,
        ask: Ask[V],
        shards: Sequence[ShardHandle],
        replies: dict[ShardHandle, V],
        discard: Callable[[V], object],
    ) -> None:
        self.check_open()
        for _ in attempts(deadlines.current(self.timeout).left()):
            # Those that were behind are asked at once, in the hope that training has not gone on.
            # After a pause it has, so then all are asked again.
            for _ in range(_ASKS_IN_A_ROW):
                self._ask_the_rest(ask, shards, replies)
                versions = {reply.version for reply in replies.values()}
                self.position.advance(wanted := max(versions, default=self.position.version))
                if len(versions) < 2:
                    return
                steps = {shard.name: reply.version.step for shard, reply in replies.items()}
                for shard in [s for s, reply in replies.items() if reply.version != wanted]:
                    discard(replies.pop(shard))
            while replies:
                discard(replies.popitem()[1])
        slowest = min(steps, key=steps.__getitem__)
        raise Unavailable(
            f"the workers were not at one step within {self.timeout:g} s: {slowest} is at step "
            f"{steps[slowest]}; raise the timeout"
        )

    def _ask_the_rest(
        self, ask: Ask[V], shards: Sequence[ShardHandle], replies: dict[ShardHandle, V]
    ) -> None:
        while lacking := [shard for shard in shards if shard not in replies]:
            header = self.position.header()
            try:
                ask(lacking, header, replies)
            except OutOfStep:
                # Else the new writer is this very client, on another thread.
                if header.epoch in (0, self.position.epoch):
                    raise

    def copied(self) -> "Transport":
        """New shards with the same records, which no client has opened."""
        raise InvalidInput(
            f"a {self.kind} store cannot be copied, as the copy's rows would go on changing; "
            "save it and use Store.load, or share the model rather than copy it"
        )

    def check_open(self) -> None:
        if self._closed:
            raise InvalidInput("the store is closed; make a new one, or connect again")

    def close(self) -> None:
        self._closed = True
        for shard in self.shards:
            shard.close()
