"""What is said to a shard, and what it answers. proto/zch/v1/shard.proto gives the rules."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import FileEntry
from zch.checkpoint.reader import Checkpoint
from zch.checkpoint.storage import Files
from zch.core.batch import Share
from zch.core.change import Change, Kind
from zch.core.native import Int64s
from zch.core.records import Chunk, Size, StoreState
from zch.core.routing import overlap
from zch.core.rows import Found, Missing
from zch.engine.records import TableStats  # Pickles of `Store.stats()` name it in this module.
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


class Claim(NamedTuple):
    """Who became the writer of an epoch. Two runs from one backup number their versions alike."""

    epoch: int
    author: str


class Header(NamedTuple):
    identity: str
    epoch: int  # The writer's, or 0 from a reader.
    version: Version  # The latest that the caller knows to be committed somewhere.
    claim: Claim | None = None  # The latest that the caller has seen.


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
    takes_batches: bool = True  # The first release's workers do not.
    claim: Claim | None = None  # None before the first, and from the first release's workers.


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


class LookupReply(NamedTuple):
    version: Version
    found: Found


class TrainerRank(NamedTuple):
    """A trainer's place among those that take each step together."""

    rank: int = 0
    trainers: int = 1


class Step(NamedTuple):
    """One trainer's part of a step, for one shard."""

    kind: Kind
    version: Version
    clock: int | None
    change: Change
    trainer: TrainerRank = TrainerRank()
    # Why this trainer's input was refused. The others then hear it rather than wait.
    refusal: str = ""


@dataclass(frozen=True)
class Selection:
    """What to dump. By default, everything."""

    table: str | None = None
    buckets: range | None = None
    weights_only: bool = False
    since: int | None = None  # Only the changes after this step.
    for_save: bool = False  # The journal is synced before the dump ends.
    without_rows: bool = False  # Records come with their IDs and usage alone.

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


class FileOrder(NamedTuple):
    """Where a shard's file of a save goes."""

    new_path: Callable[[], Path]  # Each attempt takes a new one.
    # For a delta: the step and the checksum of the manifest that it follows.
    since: int | None = None
    parent: str | None = None
    files: Files = LOCAL


class TablesChange(NamedTuple):
    """A step that gives some tables new declarations, and drops others."""

    tables: Tables
    dropped: tuple[str, ...] = ()
    allow_drop: bool = False


class Query(NamedTuple):
    """Which of a table's records to read: those of some IDs, the most counted, or some buckets'."""

    table: str
    ids: Int64s | None = None
    top: int = 0  # Then only their IDs and counts come.
    buckets: range | None = None
    counts: bool = False  # Only the IDs and counts, of all.


class SavedFile(NamedTuple):
    entry: FileEntry
    warning: str = ""  # Why a worker could not write it itself.


class ShardReader(Protocol):
    """The calls that a replica takes too."""

    name: str  # For messages.
    buckets: range

    def describe(self) -> ShardInfo: ...

    def open(self, identity: str, seed: int, tables: Tables) -> ShardInfo: ...

    def status(self, header: Header, with_tables: bool) -> Status: ...

    def lookup(self, header: Header, share: Share, missing: Missing) -> LookupReply: ...

    def dump(self, header: Header, selection: Selection) -> Stream[Chunk]: ...

    def records(self, header: Header, query: Query) -> Stream[Chunk]: ...

    def digest(self, header: Header) -> Stream[bytes]:
        """The items, joined, are the buckets' digests."""

    def close(self) -> None: ...


class ShardHandle(ShardReader, Protocol):
    """One shard as its clients see it, in this process or in a worker."""

    def save(self, header: Header, order: FileOrder) -> Stream[SavedFile]:
        """Its one item is the file, written as that is taken."""

    def prepare_tables(self, header: Header, version: Version, change: TablesChange) -> None:
        """Stages a copy of all that the shard holds, with that step taken."""

    def purge(self, header: Header) -> None:
        """Afterwards, its journal holds nothing but the present records."""

    def claim(self, header: Header, writer: str) -> ShardInfo: ...

    def prepare_load(
        self,
        header: Header,
        version: Version,
        state: StoreState,
        source: Checkpoint,
        allow_drop: bool,
    ) -> None:
        """Stages the checkpoint's records in place of all that the shard holds."""

    def commit(self, header: Header) -> Mapping[str, int]:
        """Returns how many new IDs that step rejected, for the tables where it did."""

    def abort(self, header: Header, version: Version) -> None: ...
