"""A shard in this process: the step protocol around its contents."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from zch.core import native
from zch.core.arrays import Rows, on_host
from zch.core.batch import BatchOfBags
from zch.core.digest import digest_chunks
from zch.core.history import author_from
from zch.core.locks import ReadWriteLock
from zch.core.native import Int64s
from zch.core.records import Chunk, StoreState
from zch.core.routing import buckets_of_rank
from zch.engine.placement import place
from zch.errors import InvalidInput, OutOfMemory, OutOfStep, Unavailable, ZchError
from zch.shard.contents import ShardTables, declared
from zch.shard.events import (
    Aborted,
    Committed,
    Completed,
    Declared,
    Event,
    Expected,
    Journal,
    Prepared,
    Received,
)
from zch.shard.interface import (
    Found,
    Header,
    Lookup,
    Missing,
    Selection,
    ShardInfo,
    Status,
    Step,
    Stream,
    Version,
)
from zch.shard.ownership import Ownership
from zch.shard.streams import Streams
from zch.tables import Tables


class BagSums(NamedTuple):
    version: Version
    rows: dict[str, Rows]


class _Staged(NamedTuple):
    version: Version
    commit: Callable[[], Mapping[str, int]]


class LocalShard:
    """Safe to call from many threads. It trusts its arrays: `validation` checks a stranger's.

    An embedded shard's lookups return rows on its device, and a worker's on the host.
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        device: str = "cpu",
        backend: str | None = None,
        max_memory: int | None = None,
        embedded: bool = False,
    ) -> None:
        native.configure()
        self.placement, self._max_memory = place(device, backend), max_memory
        self._embedded = embedded
        self.sums_bags = embedded and self.placement.backend == "native"
        self.name = f"shard {rank}"
        self.buckets = buckets_of_rank(rank, world_size)
        self.rank, self.world_size = rank, world_size
        self.journal: Journal | None = None
        self._unrecorded: Committed | None = None
        self.standing = Ownership()
        self._version = self._last_attempt = Version(0, 0, 0)
        self._contents: ShardTables | None = None
        self._staged: _Staged | None = None
        self._rejected: Mapping[str, int] = {}
        self._half_committed = False
        self._lock = ReadWriteLock()
        self._streams = Streams(self._lock)
        self._restoring = threading.Lock()

    def start_from(
        self, origin: str, state: StoreState, chunks: Iterable[Chunk], allow_drop: bool = False
    ) -> None:
        """Loads a checkpoint's records, before the shard is opened."""
        self._contents = self._loaded(state, chunks, allow_drop)
        self.standing = dataclasses.replace(self.standing, origin=origin)
        self._version = self._last_attempt = Version(0, 0, state.step)

    def describe(self) -> ShardInfo:
        with self._lock.reading():
            return self._info()

    def open(
        self, identity: str, seed: int, tables: Tables, provisional: bool = False
    ) -> ShardInfo:
        """A provisional identity yields to any other, so a reader cannot lock the trainers out."""
        with self._lock.writing():
            if firm := bool(self.standing.identity) and not self.standing.provisional:
                self._check(Header(identity, 0, self._version))
            contents = self._contents or self._new_contents(StoreState(seed, {}))
            state = contents.servable(declared(contents.state, seed, tables))
            if contents is not self._contents or state != contents.state:
                self._record(Declared(seed, tables))
            self._contents, contents.state = contents, state
            self._stand(identity=identity, provisional=provisional and not firm)
            return self._info()

    def status(self, header: Header, with_tables: bool) -> Status:
        with self._reading(header) as contents:
            return self._status(contents, with_tables)

    def own_status(self) -> Status | None:
        """For the worker's metrics: a loaded shard has no identity until a client connects."""
        with self._lock.reading():
            return self._status(self._contents, with_tables=True) if self._contents else None

    def _status(self, contents: ShardTables, with_tables: bool) -> Status:
        return Status(
            self._version,
            contents.state.clock,
            contents.state.own_clock,
            contents.stats() if with_tables else {},
            self.placement.device,
            contents.budget.used,
            self._max_memory,
            self._staged.version if self._staged else None,
        )

    def lookup(self, header: Header, ids: Mapping[str, Int64s], missing: Missing) -> Lookup:
        with self._reading(header) as contents, self._allocating():
            found = contents.lookup(ids, missing)
            if not self._embedded:
                found = {name: Found(on_host(rows), hits) for name, (rows, hits) in found.items()}
            return Lookup(self._version, found)

    def lookup_bags(
        self, header: Header, bags: Mapping[str, BatchOfBags], missing: Missing
    ) -> BagSums:
        """Only if it `sums_bags`."""
        with self._reading(header) as contents, self._allocating():
            return BagSums(self._version, contents.lookup_bags(bags, missing))

    def tables(self, header: Header) -> Tables:
        """The tables against which a request with this header is checked."""
        with self._reading(header) as contents:
            return contents.state.tables

    def dump(self, header: Header, selection: Selection) -> Stream[Chunk]:
        with self._reading(header) as contents, self._allocating():
            return self._streams.open(contents, self._version, selection)

    def digest(self, header: Header) -> Stream[bytes]:
        dump = self.dump(header, Selection())
        items = digest_chunks(dump.items, dump.state, self.buckets)
        return Stream(dump.version, dump.state, dump.sizes, items, dump.close)

    def claim(self, header: Header, writer: str) -> ShardInfo:
        with self._lock.writing():
            self._check(header._replace(epoch=0))
            held = self.standing
            if header.epoch <= held.epoch and (header.epoch, writer) != (held.epoch, held.writer):
                raise held.other_writer()
            self._stand(epoch=header.epoch, writer=writer, provisional=False)
            return self._info()

    def has_prepared(self, header: Header, version: Version) -> bool:
        """Whether a request for `version` is a repeat of one that succeeded."""
        with self._lock.reading():
            self._check(header)
            return self._holds(version) and version.epoch == header.epoch > 0

    def prepare(self, header: Header, step: Step) -> None:
        with self._lock.writing():
            if not self._begin(header, step.version):
                return
            if step.version.step != self._version.step + 1:
                raise OutOfStep(
                    f"step {step.version.step} cannot follow step {self._version.step}; "
                    "connect again"
                )
            self._stage(step)

    def prepare_restore(
        self,
        header: Header,
        version: Version,
        state: StoreState,
        chunks: Callable[[], Iterable[Chunk]],
        allow_drop: bool,
    ) -> None:
        def recorded() -> Iterator[Chunk]:
            self._record(Expected(state, amends=False))
            for chunk in chunks():
                yield chunk
                self._record(Received(chunk))  # Only one that loaded.

        with self._restoring:
            with self._lock.writing():
                if not self._begin(header, version):
                    return
            # Lookups go on meanwhile, from the old contents.
            contents = self._loaded(state, recorded(), allow_drop)
            with self._lock.writing():
                if self._begin(header, version):
                    self._stage_contents(version, contents)

    def commit(self, header: Header) -> Mapping[str, int]:
        with self._lock.writing():
            self._check(header)
            self._catch_up(header.version)
            return self._rejected if header.version == self._version else {}

    def abort(self, header: Header, version: Version) -> None:
        with self._lock.writing():
            self._check(header, writes=True)
            if version.epoch > header.epoch:
                raise InvalidInput("a writer cannot abort a version of a later epoch")
            self._record(Aborted(version))
            self._discard(version)
            if self._staged is None and not self._restoring.locked():
                self._compact_if_due()  # A refused restore has logged its records.

    def close(self) -> None:
        with self._lock.writing():
            self._contents = self._staged = None

    def _record(self, event: Event) -> None:
        if self.journal is not None:
            if (commit := self._unrecorded) is not None:
                self.journal.record(commit)
                self._unrecorded = None
            self.journal.record(event)

    def _stand(self, **changes: Any) -> None:
        if (standing := dataclasses.replace(self.standing, **changes)) != self.standing:
            self._record(standing)
            self.standing = standing

    def _new_contents(self, state: StoreState) -> ShardTables:
        return ShardTables(state, self.buckets, self.placement, self._max_memory)

    def _loaded(self, state: StoreState, chunks: Iterable[Chunk], allow_drop: bool) -> ShardTables:
        with self._allocating():
            contents = self._new_contents(state)
            for chunk in chunks:
                contents.load(chunk, self._contents.budget.used if self._contents else 0)
            contents.trim(allow_drop)
        return contents

    def _info(self) -> ShardInfo:
        standing = self.standing
        return ShardInfo(
            self.rank,
            self.world_size,
            standing.incarnation,
            standing.origin,
            standing.identity,
            self._contents.state if self._contents else None,
            standing.epoch,
            self._version,
            self._staged.version if self._staged else None,
            standing.provisional,
            standing.moved,
        )

    @contextlib.contextmanager
    def _reading(self, header: Header) -> Iterator[ShardTables]:
        if header.version > self._version:
            self.commit(header)
        with self._lock.reading():
            self._check(header)
            yield self._opened()

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise OutOfMemory(
                f"{self.name} is out of memory; give its tables a capacity, or reshard to a "
                "larger world size"
            ) from None

    def _holds(self, version: Version) -> bool:
        return version == self._version or bool(self._staged and self._staged.version == version)

    def _begin(self, header: Header, version: Version) -> bool:
        """Makes way for an attempt. False if it is a repeat of one that succeeded."""
        self._check(header, writes=True)
        if version.epoch != header.epoch:
            raise InvalidInput("a new version must have the writer's epoch")
        self._catch_up(header.version)
        if self._holds(version):
            return False
        if header.version != self._version or version < self._last_attempt:
            raise OutOfStep(
                f"this request for step {version.step} is stale: the store is at step "
                f"{self._version.step}; connect again"
            )
        self._last_attempt, self._staged = version, None
        return True

    def _stage(self, step: Step) -> None:
        with self._allocating():
            commit = self._opened().prepare(step, self._author())
        self._record(Prepared(self._version, step))
        self._staged, self._last_attempt = _Staged(step.version, commit), step.version

    def _author(self) -> str:
        """After a fork, each copy of an embedded shard goes its own way."""
        return author_from(
            self.standing.writer, self.standing.epoch, self._embedded and os.getpid()
        )

    def _stage_contents(self, version: Version, contents: ShardTables) -> None:
        def commit() -> Mapping[str, int]:
            self._contents = contents
            return {}

        self._record(Completed(version))
        self._staged, self._last_attempt = _Staged(version, commit), version

    def _discard(self, version: Version) -> None:
        if self._staged and self._staged.version == version:
            self._staged = None
        # A copy of the request may still be on its way.
        self._last_attempt = max(self._last_attempt, version._replace(step=version.step + 1))

    def _catch_up(self, version: Version) -> None:
        """Whoever names a version has seen it prepared everywhere, so it is safe to commit."""
        if version <= self._version:
            return
        if self._staged is None or self._staged.version != version:
            raise OutOfStep(
                f"step {version.step} was never prepared here, where the step is "
                f"{self._version.step}; start all workers again from one checkpoint"
            )
        if self._contents and not self._streams.make_way(self._contents.budget.spare):
            raise Unavailable(
                "a save, export, digest or resize has kept as many old rows as --max-memory "
                "allows, and steps wait until it ends; raise that, or the timeout"
            )
        self._commit_staged()

    def _commit_staged(self) -> None:
        assert self._staged is not None
        version = self._staged.version
        try:
            self._record(Committed(version))
        except ZchError:  # The step stands all the same, so no later event may go before this.
            self._unrecorded = Committed(version)
        self._half_committed = True
        self._rejected = self._staged.commit()
        self._version, self._staged, self._half_committed = version, None, False
        self._compact_if_due()

    def _compact_if_due(self) -> None:
        """Nothing is staged, and nothing that is still arriving can be."""
        if self.journal is not None and self.journal.wants_compaction(self._opened().budget.used):
            stream = self._streams.open(self._opened(), self._version, Selection())
            self.journal.compact(self.standing, stream)

    def _check(self, header: Header, writes: bool = False) -> None:
        self.standing.check(header, writes)
        if self._half_committed:
            raise ZchError(f"{self.name} was interrupted within a step; load a checkpoint")

    def _opened(self) -> ShardTables:
        if self._contents is None:
            raise InvalidInput("the store is closed")
        return self._contents
