"""A read-only shard whose versions come from a checkpoint.

Replicas of one checkpoint load each save at their own pace, and a lookup must see one save on all.
So each keeps its last few versions for a while, and answers at the one that a header asks for.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from zch.core.native import Int64s
from zch.core.records import Chunk, StoreState
from zch.engine.placement import Placement
from zch.errors import InvalidInput, Unavailable
from zch.shard.contents import ShardTables, declared
from zch.shard.interface import (
    REPLICA,
    Header,
    Lookup,
    Missing,
    Selection,
    ShardInfo,
    Stream,
    Version,
    identity_of,
)
from zch.shard.ownership import Ownership
from zch.shard.served import ServedShard
from zch.shard.snapshot import Snapshot
from zch.tables import Tables, find_table

_MOST_FORMER_VERSIONS = 8
# A version that was asked for so recently is in use: some other replica has nothing newer.
_IN_USE_SECONDS = 60.0


@dataclass(eq=False)
class _Former:
    version: Version
    snapshot: Snapshot
    contents: ShardTables
    until: float
    asked: float = -math.inf

    @property
    def in_use(self) -> bool:
        return time.monotonic() < self.asked + _IN_USE_SECONDS


class Replica(ServedShard):
    """One thread calls `replace`, `amend` and `forget_overdue`. The service keeps writers away."""

    def __init__(self, rank: int, world_size: int, dtype: str, max_memory: int | None) -> None:
        super().__init__(rank, world_size, max_memory=max_memory)
        self.placement = Placement(serve_dtype=dtype)
        self.standing = Ownership(REPLICA, identity=identity_of([REPLICA] * world_size))
        self._former: list[_Former] = []

    def replace(
        self, version: Version, state: StoreState, chunks: Iterable[Chunk], grace: float
    ) -> None:
        """The present version stays for `grace` seconds, and for as long again as this takes."""
        began = time.monotonic()
        # Of the earlier copies of the shard, at most the one that was last asked for stays.
        used = max(self._former, key=lambda former: former.asked, default=None)
        kept = self._contents, used.contents if used and used.in_use else None
        self._forget(lambda former: former.contents not in kept)
        contents = self._loaded(state, chunks, allow_drop=False)
        with self._lock.writing():
            self._retain(grace + time.monotonic() - began)
            self._contents, self._version, self._half_committed = contents, version, False

    def amend(
        self, version: Version, state: StoreState, chunks: Sequence[Chunk], grace: float
    ) -> None:
        """Applies checked changes in one go. If that fails half way, only `replace` helps."""
        contents = self._opened()
        with self._lock.writing(), self._allocating():
            contents.check_room(chunks, state.tables)
            self._retain(grace)
            self._half_committed = True
            contents.move_on_to(state)
            for chunk in chunks:
                contents.table(chunk.table).amend(chunk)
            contents.recount()
            self._version, self._half_committed = version, False

    @property
    def is_whole(self) -> bool:
        return self._contents is not None and not self._half_committed

    def _retain(self, seconds: float) -> None:
        if self._contents is not None and not self._half_committed:
            snapshot = Snapshot(self._contents, Selection(weights_only=True))
            until = time.monotonic() + seconds
            self._former = [*self._former, _Former(self._version, snapshot, self._contents, until)]
        if len(self._former) > _MOST_FORMER_VERSIONS:
            leaving = min(self._former, key=lambda former: former.asked)  # Of equals, the oldest.
            self._former.remove(leaving)
            leaving.snapshot.close()

    def forget_overdue(self) -> None:
        self._forget(lambda former: former.until < time.monotonic() and not former.in_use)

    def _forget(self, chosen: Callable[[_Former], bool]) -> None:
        if leaving := list(filter(chosen, self._former)):
            with self._lock.writing():
                self._former = [f for f in self._former if f not in leaving]
            for former in leaving:
                former.snapshot.close()

    def open(
        self, identity: str, seed: int, tables: Tables, provisional: bool = False
    ) -> ShardInfo:
        with self._reading(Header(identity, 0, self._version)) as contents:
            declared(contents.state, seed, tables)
            for name in tables:
                find_table(contents.state.tables, name)
            return self._info()

    def lookup(self, header: Header, ids: Mapping[str, Int64s], missing: Missing) -> Lookup:
        with self._reading(header), self._allocating():
            for former in self._former:
                snapshot = former.snapshot
                usable = not snapshot.lost and ids.keys() <= snapshot.state.tables.keys()
                if former.version == header.version != self._version and usable:
                    former.asked = time.monotonic()
                    return Lookup(former.version, snapshot.lookup(ids, missing))
            return super().lookup(header, ids, missing)

    def dump(self, header: Header, selection: Selection) -> Stream[Chunk]:
        if not selection.weights_only or selection.since is not None:
            raise InvalidInput(
                "a replica has no optimizer state, so it has no save and no digest; use the "
                "checkpoint that it follows"
            )
        return super().dump(header, selection)

    @contextlib.contextmanager
    def _reading(self, header: Header) -> Iterator[ShardTables]:
        with self._lock.reading():
            self.standing.check(header)
            if self._half_committed:
                raise Unavailable("a delta did not fit its memory, and it is loading anew")
            yield self._opened()
