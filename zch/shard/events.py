"""All that can happen to a shard. The same events, in the same order, rebuild it bit for bit."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol, TypeAlias

from zch.core.change import Kind, TableChange
from zch.core.records import Chunk, StoreState
from zch.shard.interface import Stream, Version
from zch.shard.ownership import Ownership
from zch.tables import Tables


class Declared(NamedTuple):
    seed: int
    tables: Tables


class Prepared(NamedTuple):
    follows: Version
    kind: Kind
    version: Version
    clock: int | None
    changes: Mapping[str, TableChange]


class Committed(NamedTuple):
    version: Version


class Aborted(NamedTuple):
    version: Version


class Expected(NamedTuple):
    """Other contents begin to arrive, or changes that bring those on to `state`."""

    state: StoreState
    amends: bool


class Received(NamedTuple):
    chunk: Chunk


class Completed(NamedTuple):
    """The contents that arrived are staged."""

    version: Version


Event: TypeAlias = (
    Ownership | Declared | Prepared | Committed | Aborted | Expected | Received | Completed
)


class Journal(Protocol):
    def record(self, event: Event) -> None:
        """If it raises, the event must not take effect.

        CheckpointError says that it cannot be kept, and Unavailable that a snapshot comes first.
        """

    def sync(self) -> None:
        """Makes all that is recorded survive a power loss, if it can. Steps go on meanwhile."""

    def purge(self, compact: Callable[[], None]) -> None:
        """Has `compact` begin a snapshot, and returns once no file holds anything older."""

    def wants_compaction(self, held_bytes: int) -> bool: ...

    def compact(self, ownership: Ownership, stream: Stream[Chunk]) -> None:
        """Called between steps, with nothing staged. It returns at once, and closes the stream."""


def rebuilding(ownership: Ownership, stream: Stream[Chunk]) -> Iterator[Event]:
    """The events that take an empty shard to the stream's version."""
    yield ownership
    yield Expected(stream.state, amends=False)
    yield from map(Received, stream.items)
    yield Completed(stream.version)
    yield Committed(stream.version)
