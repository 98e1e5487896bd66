"""A shard in this process: the step protocol around its contents."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import NamedTuple

from zch import native
from zch.arrays import on_host
from zch.digest import digest_chunks
from zch.errors import InvalidInput, OutOfMemory, OutOfStep, Unavailable, ZchError
from zch.native import Int64s
from zch.records import Chunk, StoreState
from zch.routing import buckets_of_rank, overlap
from zch.shard.contents import Contents
from zch.shard.devices import place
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
from zch.shard.locks import Pins, ReadWriteLock
from zch.tables import Tables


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
        self.name = f"shard {rank}"
        self.buckets = buckets_of_rank(rank, world_size)
        self._rank, self._world_size = rank, world_size
        self._incarnation = secrets.token_hex(16)
        self._origin = self._identity = self._writer = ""
        self._provisional = False
        self._epoch = 0
        self._version = self._last_attempt = Version(0, 0, 0)
        self._contents: Contents | None = None
        self._staged: _Staged | None = None
        self._held_up: Version | None = None  # The last commit that open streams delayed.
        self._rejected: Mapping[str, int] = {}
        self._half_committed = False
        self._lock = ReadWriteLock()
        self._pins = Pins()
        self._restoring = threading.Lock()

    def start_from(
        self, origin: str, state: StoreState, chunks: Iterable[Chunk], allow_drop: bool = False
    ) -> None:
        """Loads a checkpoint's records, before the shard is opened."""
        with self._allocating():
            contents = self._new_contents(state)
            contents.load(chunks, allow_drop)
        self._contents = contents
        self._origin = origin
        self._version = self._last_attempt = Version(0, 0, state.step)

    def describe(self) -> ShardInfo:
        with self._lock.reading():
            return self._info()

    def open(
        self, identity: str, seed: int, tables: Tables, provisional: bool = False
    ) -> ShardInfo:
        """A provisional identity yields to any other, so a reader cannot lock the trainers out."""
        with self._lock.writing():
            if firm := bool(self._identity) and not self._provisional:
                self._check_identity(identity)
            contents = self._contents or self._new_contents(StoreState(seed, {}))
            contents.declare(seed, tables)
            self._contents, self._identity = contents, identity
            self._provisional = provisional and not firm
            return self._info()

    def status(self, header: Header, with_tables: bool) -> Status:
        with self._reading(header) as contents:
            return self._status(contents, with_tables)

    def own_status(self) -> Status | None:
        """For the worker's metrics: a loaded shard has no identity until a client connects."""
        with self._lock.reading():
            return self._status(self._contents, with_tables=True) if self._contents else None

    def _status(self, contents: Contents, with_tables: bool) -> Status:
        return Status(
            self._version,
            contents.state.clock,
            contents.state.own_clock,
            contents.stats() if with_tables else {},
            self.placement.device,
            contents.budget.used,
            self._max_memory,
        )

    def lookup(self, header: Header, ids: Mapping[str, Int64s], missing: Missing) -> Lookup:
        with self._reading(header) as contents, self._allocating():
            found = contents.lookup(ids, missing)
            if not self._embedded:
                found = {name: Found(on_host(rows), hits) for name, (rows, hits) in found.items()}
            return Lookup(self._version, found)

    def tables(self, header: Header) -> Tables:
        """The tables against which a request with this header is checked."""
        with self._reading(header) as contents:
            return contents.state.tables

    def dump(self, header: Header, selection: Selection) -> Stream[Chunk]:
        buckets = self.buckets
        if selection.buckets is not None:
            buckets = overlap(buckets, selection.buckets) or range(buckets.start, buckets.start)
        # Streams that overlap could delay a commit for ever, so a new one waits behind it. Only
        # at rank 0, or two readers could each hold a shard that the other waits for.
        if self._rank == 0 and (staged := self._staged) and staged.version == self._held_up:
            header = header._replace(version=max(header.version, staged.version))
        pin = object()
        with self._reading(header) as contents:
            exporting = selection.table is not None
            names = sorted(contents.used) if selection.table is None else [selection.table]
            tables = [contents.table(name) for name in names]
            sizes = {t.table.name: size for t in tables if (size := t.size(buckets)) is not None}
            chunks = (chunk for table in tables for chunk in table.chunks(buckets, exporting))
            self._pins.hold(pin)
            items = self._pinned(chunks, self._version, pin)
            return Stream(
                self._version, contents.state, sizes, items, lambda: self._pins.release(pin)
            )

    def _pinned(
        self, chunks: Iterator[Chunk], version: Version, pin: object
    ) -> Generator[Chunk, None, None]:
        try:
            while True:
                with self._lock.reading(), self._allocating():
                    if self._version != version:
                        raise OutOfStep(
                            f"the store left step {version.step} while this reader stalled for "
                            f"over {Pins.IDLE_SECONDS:g} s; try again"
                        )
                    self._pins.renew(pin)
                    chunk = next(chunks, None)
                if chunk is None:
                    return
                yield chunk
        finally:
            self._pins.release(pin)

    def digest(self, header: Header) -> Stream[bytes]:
        dump = self.dump(header, Selection())
        items = digest_chunks(dump.items, dump.state, self.buckets)
        return Stream(dump.version, dump.state, dump.sizes, items, dump.close)

    def claim(self, header: Header, writer: str) -> ShardInfo:
        with self._lock.writing():
            self._check_identity(header.identity)
            if header.epoch <= self._epoch and (header.epoch, writer) != (
                self._epoch,
                self._writer,
            ):
                raise self._other_writer()
            self._epoch, self._writer = header.epoch, writer
            self._provisional = False
            return self._info()

    def prepare(self, header: Header, step: Step) -> None:
        with self._lock.writing():
            if not self._begin(header, step.version):
                return
            if step.version.step != self._version.step + 1:
                raise OutOfStep(
                    f"step {step.version.step} cannot follow step {self._version.step}; "
                    "connect again"
                )
            with self._allocating():
                self._staged = _Staged(step.version, self._opened().prepare(step))

    def prepare_restore(
        self,
        header: Header,
        version: Version,
        state: StoreState,
        chunks: Callable[[], Iterable[Chunk]],
        allow_drop: bool,
    ) -> None:
        with self._restoring:
            with self._lock.writing():
                if not self._begin(header, version):
                    return
            # Lookups go on meanwhile, from the old contents.
            with self._allocating():
                contents = self._new_contents(state)
                contents.load(chunks(), allow_drop, self._opened().budget.used)

            def commit() -> Mapping[str, int]:
                self._contents = contents
                return {}

            with self._lock.writing():
                if self._begin(header, version):
                    self._staged = _Staged(version, commit)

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
            if self._staged and self._staged.version == version:
                self._staged = None
            # A copy of the request may still be on its way.
            self._last_attempt = max(self._last_attempt, version._replace(step=version.step + 1))

    def close(self) -> None:
        with self._lock.writing():
            self._contents = self._staged = None

    def _new_contents(self, state: StoreState) -> Contents:
        return Contents(state, self.buckets, self.placement, self._max_memory)

    def _info(self) -> ShardInfo:
        return ShardInfo(
            self._rank,
            self._world_size,
            self._incarnation,
            self._origin,
            self._identity,
            self._contents.state if self._contents else None,
            self._epoch,
            self._version,
            self._staged.version if self._staged else None,
            self._provisional,
        )

    @contextlib.contextmanager
    def _reading(self, header: Header) -> Iterator[Contents]:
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

    def _begin(self, header: Header, version: Version) -> bool:
        """Makes way for an attempt. False if it is a repeat of one that succeeded."""
        self._check(header, writes=True)
        if version.epoch != header.epoch:
            raise InvalidInput("a new version must have the writer's epoch")
        self._catch_up(header.version)
        if version == self._version or (self._staged and self._staged.version == version):
            return False
        if header.version != self._version or version < self._last_attempt:
            raise OutOfStep(
                f"this request for step {version.step} is stale: the store is at step "
                f"{self._version.step}; connect again"
            )
        self._last_attempt, self._staged = version, None
        return True

    def _catch_up(self, version: Version) -> None:
        """Whoever names a version has seen it prepared everywhere, so it is safe to commit."""
        if version <= self._version:
            return
        if self._staged is None or self._staged.version != version:
            raise OutOfStep(
                f"step {version.step} was never prepared here, where the step is "
                f"{self._version.step}; start all workers again from one checkpoint"
            )
        if self._pins.held():
            self._held_up = version
            raise Unavailable(
                f"a save, export or digest is still reading step {self._version.step}; "
                "raise the timeout, or run those from the trainer"
            )
        self._half_committed = True
        self._rejected = self._staged.commit()
        self._version, self._staged, self._half_committed = version, None, False

    def _check(self, header: Header, writes: bool = False) -> None:
        self._check_identity(header.identity)
        if self._half_committed:
            raise ZchError(f"{self.name} was interrupted within a step; load a checkpoint")
        if writes and header.epoch == 0:
            raise OutOfStep("a writer must claim an epoch before its first step")
        if header.epoch not in (0, self._epoch):
            raise self._other_writer()

    def _check_identity(self, identity: str) -> None:
        if not self._identity or identity != self._identity:
            raise OutOfStep(
                "it does not hold this client's store: it was restarted, or belongs to another. "
                "Start all workers again, from one checkpoint, and connect again"
            )

    def _opened(self) -> Contents:
        if self._contents is None:
            raise InvalidInput("the store is closed")
        return self._contents

    def _other_writer(self) -> OutOfStep:
        return OutOfStep(
            f"another writer has taken over the store (epoch {self._epoch}). Stop one of the two; "
            "trainers of one job pass rank= and trainers=. To take over, connect again"
        )
