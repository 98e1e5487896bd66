"""A read-only shard whose versions come from a checkpoint.

Replicas of one checkpoint load each save at their own pace, and a lookup must see one save on all.
So each keeps its last few versions for a while, and answers at the one that a header asks for.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from zch.core import native
from zch.core.batch import Share
from zch.core.locks import ReadWriteLock
from zch.core.records import Chunk, StoreState
from zch.core.routing import buckets_of_rank
from zch.core.rows import Missing
from zch.core.schema import Schema
from zch.engine.placement import Placement
from zch.errors import InvalidInput, Unavailable
from zch.shard.interface import (
    REPLICA,
    Header,
    LookupReply,
    Query,
    Selection,
    ShardInfo,
    Status,
    Stream,
    Version,
    identity_of,
)
from zch.shard.ownership import Ownership
from zch.shard.snapshot import Snapshot
from zch.shard.streams import Streams, digests_of
from zch.shard.tables import ShardTables, allocating, declared
from zch.tables import Tables, find_table

_MOST_FORMER_VERSIONS = 8
# A version that was asked for so recently is in use: some other replica has nothing newer.
_IN_USE_SECONDS = 60.0


@dataclass(eq=False)
class _Former:
    version: Version
    snapshot: Snapshot
    tables: ShardTables
    schema: Schema  # A delta may add tables to those very tables.
    until: float
    left: float = field(default_factory=time.monotonic)
    asked: float = -math.inf

    def can_read(self, share: Share) -> bool:
        return not self.snapshot.lost and self.schema.native.find_unknown(share) is None

    @property
    def in_use(self) -> bool:
        return time.monotonic() < self.asked + _IN_USE_SECONDS


class Replica:
    """One thread calls `replace`, `amend` and `forget_overdue`. Any may read."""

    def __init__(
        self, rank: int, world_size: int, placement: Placement, max_memory: int | None
    ) -> None:
        native.configure()
        self.rank, self.world_size = rank, world_size
        self.name, self.buckets = f"shard {rank}", buckets_of_rank(rank, world_size)
        self.placement, self._max_memory = placement, max_memory
        self._cache = placement.open_cache(max_memory)
        self._ownership = Ownership(REPLICA, identity=identity_of([REPLICA] * world_size))
        self.lock = ReadWriteLock()
        self._streams = Streams(self.lock)
        self._tables: ShardTables | None = None
        self._version = Version(0, 0, 0)
        self._half_amended = False
        self._former: list[_Former] = []

    def replace(
        self, version: Version, state: StoreState, chunks: Iterable[Chunk], grace: float
    ) -> None:
        """The present version stays for `grace` seconds, and for as long again as this takes."""
        began = time.monotonic()
        if self._half_amended:  # Those tables serve no one, and their room is needed.
            self._forget(lambda former: True)
            with self.lock.writing():
                self._tables = None
        # Of the earlier copies of the shard, at most the one that was last asked for stays.
        used = max(self._former, key=lambda former: former.asked, default=None)
        kept = self._tables, used.tables if used and used.in_use else None
        self._forget(lambda former: former.tables not in kept)
        with allocating(self.name):
            engine = self.placement.new_engine(self.buckets, self._max_memory, self._cache)
            tables = ShardTables(state, engine)
            tables.fill(chunks, allow_drop=False, beside=self._tables)
        with self.lock.writing():
            self._retain(grace + time.monotonic() - began)
            self._tables, self._version, self._half_amended = tables, version, False

    def amend(
        self, version: Version, state: StoreState, chunks: Sequence[Chunk], grace: float
    ) -> None:
        """Applies checked changes in one go. If that fails half way, only `replace` helps."""
        tables = self._loaded()
        with self.lock.writing(), allocating(self.name):
            tables.check_room(chunks, state.tables)
            self._retain(grace)
            self._half_amended = True
            tables.move_on_to(state)
            for chunk in chunks:
                tables.engine.load(chunk.table).amend(chunk)
            self._version, self._half_amended = version, False

    @property
    def is_whole(self) -> bool:
        return self._tables is not None and not self._half_amended

    def _retain(self, seconds: float) -> None:
        if self._tables is not None and not self._half_amended:
            snapshot = Snapshot(self._tables, Selection(weights_only=True))
            until = time.monotonic() + seconds
            self._former = [
                *self._former,
                _Former(self._version, snapshot, self._tables, self._tables.engine.schema, until),
            ]
        if len(self._former) > _MOST_FORMER_VERSIONS:
            # A slower replica is at the save that was last asked for, or at one just left, for
            # which no one could have asked yet.
            last_asked = max(reversed(self._former), key=lambda former: former.asked)
            others = [former for former in self._former if former is not last_asked]
            leaving = min(others, key=lambda former: max(former.asked, former.left))
            self._former.remove(leaving)
            leaving.snapshot.close()

    def forget_overdue(self) -> None:
        self._forget(lambda former: former.until < time.monotonic() and not former.in_use)

    def _forget(self, chosen: Callable[[_Former], bool]) -> None:
        if leaving := list(filter(chosen, self._former)):
            with self.lock.writing():
                self._former = [f for f in self._former if f not in leaving]
            for former in leaving:
                former.snapshot.close()

    def describe(self) -> ShardInfo:
        with self.lock.reading():
            state = self._tables.state if self._tables else None
            return self._ownership.describe(self.rank, self.world_size, state, self._version, None)

    def open(
        self, identity: str, seed: int, tables: Tables, provisional: bool = False
    ) -> ShardInfo:
        with self.reading(Header(identity, 0, self._version)) as held:
            declared(held.state, seed, tables)
            for name in tables:
                find_table(held.engine.schema.tables, name)
            return self.describe()

    def status(self, header: Header, with_tables: bool) -> Status:
        with self.reading(header) as tables:
            return tables.status(self._version, None, with_tables)

    def own_status(self) -> Status | None:
        with self.lock.reading():
            return self._tables.status(self._version, None, True) if self._tables else None

    def check_committed(self, header: Header) -> None:
        """Its versions are labels, and to name one commits nothing."""

    def lookup(self, header: Header, share: Share, missing: Missing) -> LookupReply:
        """Call it within `reading`. The rows may be the tables' own, and are good that long."""
        engine = self._loaded().engine
        with allocating(self.name):
            for former in self._former:
                if former.version == header.version != self._version and former.can_read(share):
                    former.asked = time.monotonic()
                    return LookupReply(former.version, former.snapshot.read(share, missing))
            engine.schema.check_has(share)
            return LookupReply(self._version, engine.read(share, missing))

    def dump(self, header: Header, selection: Selection) -> Stream[Chunk]:
        if not selection.weights_only or selection.since is not None:
            raise InvalidInput(
                "a replica has no optimizer state, so it has no save and no digest; use the "
                "checkpoint that it follows"
            )
        with self.reading(header) as tables, allocating(self.name):
            return self._streams.open(tables, self._version, selection)

    def records(self, header: Header, query: Query) -> Stream[Chunk]:
        raise InvalidInput(
            "a replica has no optimizer state, so it has no whole records; load the checkpoint "
            "that it follows, or use export"
        )

    def digest(self, header: Header) -> Stream[bytes]:
        return digests_of(self.dump(header, Selection()), self.buckets)

    def close(self) -> None:
        with self.lock.writing():
            self._tables = None

    @contextlib.contextmanager
    def reading(self, header: Header) -> Iterator[ShardTables]:
        with self.lock.reading():
            self._ownership.check(header)
            if self._half_amended:
                raise Unavailable(
                    "a delta did not fit its memory or its disk, and it is loading anew"
                )
            yield self._loaded()

    def _loaded(self) -> ShardTables:
        if self._tables is None:
            raise InvalidInput("the store is closed")
        return self._tables
