"""What `Store` asks of a shard, local or remote. proto/zch/v1/shard.proto gives the rules."""

import enum
import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from zch.core.arrays import Rows
from zch.core.native import Bools, Counts, Floats, Int32s, Int64s
from zch.core.records import Chunk, Size, StoreState
from zch.core.routing import overlap
from zch.tables import Tables

T = TypeVar("T")

# The incarnation of every replica, which has nothing to lose when it restarts.
REPLICA = "replica"


def identity_of(incarnations: Iterable[str]) -> str:
    return hashlib.sha256(",".join(incarnations).encode()).hexdigest()


class Version(NamedTuple):
    """Names one attempt at a change, and the state after it. Later versions compare greater."""

    epoch: int
    attempt: int
    step: int


class Header(NamedTuple):
    identity: str
    epoch: int  # The writer's, or 0 from a reader.
    version: Version  # The latest that the caller knows to be committed somewhere.


class Redirect(NamedTuple):
    """Where a resize took a store, and at which version and epoch it left."""

    addresses: tuple[str, ...]
    identity: str
    version: Version
    epoch: int

    @property
    def arrival(self) -> Version:
        """The new workers' first version. The writer of `epoch` goes on as that of the next."""
        return Version(self.epoch + 1, 0, self.version.step)

    @property
    def message(self) -> str:
        return f"the store has moved to {','.join(self.addresses)}; connect to those workers"


class ResizeMessage(NamedTuple):
    """What a resize sends a new worker: rounds of a state and its changes, then a version."""

    incarnation: str
    identity: str
    source: str
    writer: str
    ticket: int
    number: int  # Counts from 0 under each ticket.
    item: StoreState | Chunk | Version


@dataclass(frozen=True)
class ShardInfo:
    rank: int
    world_size: int
    incarnation: str  # Drawn when the shard is made.
    origin: str  # The checksum of the manifest that it started from, or empty.
    identity: str  # Empty until the first `open`.
    state: StoreState | None  # None until it has a seed.
    epoch: int
    version: Version
    staged: Version | None
    provisional: bool = False  # The identity came from a read-only client, and may be replaced.
    moved: Redirect | None = None


@dataclass(frozen=True)
class TableStats:
    """One table's figures. Evicted, expired and rejected count from its creation."""

    rows: int = 0
    max_rows: int | None = None
    bytes: int = 0
    pending: int = 0
    evicted: int = 0
    expired: int = 0
    rejected: int = 0
    backend: str = ""


@dataclass(frozen=True)
class Status:
    version: Version
    clock: int
    own_clock: bool
    tables: Mapping[str, TableStats]
    device: str = "cpu"
    memory: int = 0  # Bytes of tables on that device.
    max_memory: int | None = None
    staged: Version | None = None


class Missing(enum.IntEnum):
    """What a lookup returns for an ID that has no row."""

    INITIAL = 0
    ZEROS = 1
    NO_ROWS = 2  # No rows for any ID: only which were found.


class Found(NamedTuple):
    rows: Rows
    found: Bools


@dataclass(frozen=True)
class Lookup:
    version: Version
    tables: Mapping[str, Found]


class Kind(enum.IntEnum):
    UPDATE = 1
    ASSIGN = 2
    REMOVE = 3


@dataclass(frozen=True)
class Change:
    """A step's part for one table. IDs are distinct."""

    ids: Int64s
    values: Rows | None = None  # Summed gradients, or weights to assign.
    counts: Counts | None = None
    state: Floats | None = None
    lr: float = 0.0
    momentum: float = 0.0

    def __getitem__(self, part: slice | Int32s) -> "Change":
        return Change(
            self.ids[part],
            None if self.values is None else self.values[part],
            None if self.counts is None else self.counts[part],
            None if self.state is None else self.state[part],
            self.lr,
            self.momentum,
        )


class TrainerRank(NamedTuple):
    """A trainer's place among those that take each step together."""

    rank: int = 0
    trainers: int = 1


@dataclass(frozen=True)
class Step:
    kind: Kind
    version: Version
    clock: int | None
    changes: Mapping[str, Change]
    seat: TrainerRank = TrainerRank()  # noqa: RUF009 - immutable
    # Why this trainer's input was refused. The others then hear it rather than wait.
    refusal: str = ""


@dataclass(frozen=True)
class Selection:
    """What to dump. By default, everything."""

    table: str | None = None
    buckets: range | None = None
    weights_only: bool = False
    since: int | None = None  # Only the changes after this step.

    def within(self, owned: range) -> range:
        if self.buckets is None:
            return owned
        return overlap(owned, self.buckets) or range(owned.start, owned.start)


@dataclass(frozen=True)
class Stream(Generic[T]):
    """Items that are all of one version. Until it is closed, the shard keeps old rows for it."""

    version: Version
    state: StoreState
    sizes: Mapping[str, Size]
    items: Generator[T, None, None]
    close: Callable[[], object]


class Shard(Protocol):
    name: str  # For messages.
    buckets: range

    def describe(self) -> ShardInfo: ...

    def open(self, identity: str, seed: int, tables: Tables) -> ShardInfo: ...

    def status(self, header: Header, with_tables: bool) -> Status: ...

    def lookup(self, header: Header, ids: Mapping[str, Int64s], missing: Missing) -> Lookup: ...

    def dump(self, header: Header, selection: Selection) -> Stream[Chunk]: ...

    def digest(self, header: Header) -> Stream[bytes]:
        """The items, joined, are the buckets' digests."""

    def claim(self, header: Header, writer: str) -> ShardInfo: ...

    def prepare(self, header: Header, step: Step) -> None: ...

    def prepare_restore(
        self,
        header: Header,
        version: Version,
        state: StoreState,
        chunks: Callable[[], Iterable[Chunk]],
        allow_drop: bool,
    ) -> None: ...

    def commit(self, header: Header) -> Mapping[str, int]:
        """Returns how many new IDs that step rejected, for the tables where it did."""

    def abort(self, header: Header, version: Version) -> None: ...

    def close(self) -> None: ...
