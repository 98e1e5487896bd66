"""A shard in this process, as its clients see it: the step machine, under its lock."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping

from zch.checkpoint.reader import Checkpoint
from zch.checkpoint.retable import check_columns, converted
from zch.core.batch import Share
from zch.core.change import Change, Kind
from zch.core.declarations import with_stored_quota
from zch.core.history import RETABLING
from zch.core.records import Chunk, StoreState
from zch.core.rows import Missing
from zch.core.schema import Schema, TableSet
from zch.engine.engine import Announce
from zch.errors import InvalidInput, OutOfStep, Unavailable
from zch.shard.events import Expected, Received
from zch.shard.interface import (
    FileOrder,
    Header,
    LookupReply,
    Query,
    SavedFile,
    Selection,
    ShardInfo,
    Status,
    Step,
    Stream,
    TablesChange,
    Version,
)
from zch.shard.machine import StepMachine
from zch.shard.ownership import START_AFRESH
from zch.shard.queries import answered
from zch.shard.snapshot import Snapshot
from zch.shard.streams import digests_of, ending_with, written
from zch.shard.tables import ShardTables, allocating
from zch.tables import Tables, find_table


class Shard:
    """Safe to call from many threads."""

    def __init__(self, machine: StepMachine) -> None:
        self.machine, self.name, self.buckets = machine, machine.name, machine.buckets
        self.lock, self._restoring = machine.lock, threading.Lock()

    def start_from(
        self, origin: str, state: StoreState, chunks: Iterable[Chunk], allow_drop: bool = False
    ) -> None:
        """Loads a checkpoint's records, before the shard is opened."""
        self.machine.reset(self._loaded(state, chunks, allow_drop))
        self.machine.ownership = dataclasses.replace(self.machine.ownership, origin=origin)

    def describe(self) -> ShardInfo:
        with self.lock.reading():
            return self._info()

    def open(
        self, identity: str, seed: int, tables: Tables, provisional: bool = False
    ) -> ShardInfo:
        """A provisional identity yields to any other, so a reader cannot lock the trainers out."""
        machine = self.machine
        with self.lock.writing():
            if firm := bool(machine.ownership.identity) and not machine.ownership.provisional:
                machine.check_caller(Header(identity, 0, machine.version))
            machine.declare(seed, tables)
            machine.change_ownership(identity=identity, provisional=provisional and not firm)
            return self._info()

    def status(self, header: Header, with_tables: bool) -> Status:
        with self.reading(header) as tables:
            return tables.status(self.machine.version, self._staged_version(), with_tables)

    def own_status(self) -> Status | None:
        """For the worker's metrics: a loaded shard has no identity until a client connects."""
        with self.lock.reading():
            tables = self.machine.tables
            return (
                tables.status(self.machine.version, self._staged_version(), True)
                if tables
                else None
            )

    def schema(self, header: Header) -> Schema:
        """The tables against which a request with this header is checked."""
        with self.reading(header) as tables:
            return tables.engine.schema

    def check_committed(self, header: Header) -> None:
        """Raises if to answer at the header's version would commit it."""
        with self.lock.reading():
            if header.version <= self.machine.version:
                return
            self.machine.ownership.check_not_moved()
            if header.version == self._staged_version():
                raise Unavailable(f"no writer has committed step {header.version.step} here yet")
        raise OutOfStep(
            f"step {header.version.step} was never prepared on rank {self.machine.rank}. If that "
            f"was restarted, {START_AFRESH}; then connect again"
        )

    def lookup(self, header: Header, share: Share, missing: Missing) -> LookupReply:
        """Call it within `reading`. The rows may be the tables' own, and are good that long."""
        return LookupReply(self.machine.version, self.machine.lookup(header, share, missing))

    def dump(self, header: Header, selection: Selection) -> Stream[Chunk]:
        with self.reading(header) as tables, allocating(self.name):
            dump = self.machine.streams.open(tables, self.machine.version, selection)
        # Or a power loss could take the journal back to before the checkpoint.
        if selection.for_save and (journal := self.machine.journal):
            return ending_with(dump, journal.sync)
        return dump

    def digest(self, header: Header) -> Stream[bytes]:
        return digests_of(self.dump(header, Selection()), self.buckets)

    def save(self, header: Header, order: FileOrder) -> Stream[SavedFile]:
        dump = self.dump(header, Selection(since=order.since, for_save=True))
        return written(dump, self.buckets, order)

    def records(self, header: Header, query: Query) -> Stream[Chunk]:
        with self.reading(header) as tables, allocating(self.name):
            find_table(tables.engine.schema.tables, query.table)
            return answered(self.machine.streams, tables, self.machine.version, query)

    def purge(self, header: Header) -> None:
        def compact() -> None:
            with self.lock.writing():
                self.machine.commit(header)
                self.machine.check_caller(header, writes=True)
                if self.machine.staged is not None:
                    raise OutOfStep("another step is under way; remove the IDs again")
                self.machine.compact()

        if (journal := self.machine.journal) is not None:
            with allocating(self.name):
                journal.purge(compact)

    def claim(self, header: Header, writer: str) -> ShardInfo:
        with self.lock.writing():
            self.machine.check_caller(header._replace(epoch=0))
            held = self.machine.ownership
            if header.epoch <= held.epoch and (header.epoch, writer) != (held.epoch, held.writer):
                raise held.other_writer()
            self.machine.change_ownership(epoch=header.epoch, writer=writer, provisional=False)
            return self._info()

    def has_prepared(self, header: Header, version: Version) -> bool:
        """Whether a request for `version` is a repeat of one that succeeded."""
        with self.lock.reading():
            self.machine.check_caller(header)
            return self.machine.holds(version) and version.epoch == header.epoch > 0

    def check_writer(self, header: Header) -> None:
        with self.lock.reading():
            self.machine.check_caller(header, writes=True)

    def prepare(self, header: Header, step: Step) -> None:
        with self.lock.writing():
            self.machine.prepare(header, step)

    def prepare_load(
        self,
        header: Header,
        version: Version,
        state: StoreState,
        source: Checkpoint,
        allow_drop: bool,
    ) -> None:
        self.prepare_restore(
            header, version, state, lambda: source.chunks_for(state, self.buckets), allow_drop
        )

    def prepare_restore(
        self,
        header: Header,
        version: Version,
        state: StoreState,
        chunks: Callable[[], Iterable[Chunk]],
        allow_drop: bool,
    ) -> None:
        def load() -> ShardTables:
            return self._loaded(state, self._recorded(header, state, chunks()), allow_drop)

        self._prepare_replacement(header, version, load)

    def prepare_tables(self, header: Header, version: Version, change: TablesChange) -> None:
        def rebuild() -> ShardTables:
            with contextlib.closing(self.dump(header, Selection())) as old:
                if version.step != old.state.step + 1:
                    raise OutOfStep(f"step {version.step} cannot follow step {old.state.step}")
                state = _changed(old.state, change)
                chunks = converted(old.items, old.state, state)
                tables = self._loaded(state, chunks, change.allow_drop)
            with allocating(self.name):
                nothing = Step(Kind.REMOVE, version, None, Change(TableSet([]).empty_share))
                before = _records_with_shorter_ttl(tables, old.state)
                tables.commit(tables.prepare(nothing, RETABLING + self.machine.author()))
                if _records_with_shorter_ttl(tables, old.state) < before and not change.allow_drop:
                    raise InvalidInput(
                        "the shorter ttl would drop records at this very step; give a longer one, "
                        "or pass allow_drop=True"
                    )
                if self.machine.journal is not None:
                    with contextlib.closing(Snapshot(tables, Selection())) as new:
                        collections.deque(self._recorded(header, new.state, new.chunks()), 0)
            return tables

        self._prepare_replacement(header, version, rebuild)

    def _recorded(
        self, header: Header, state: StoreState, chunks: Iterable[Chunk]
    ) -> Iterator[Chunk]:
        self.machine.record(Expected(state, amends=False))
        for chunk in chunks:
            yield chunk
            self.check_writer(header)  # Its successor must not wait for the rest.
            self.machine.record(Received(chunk))  # Only one that loaded.

    def _prepare_replacement(
        self, header: Header, version: Version, make: Callable[[], ShardTables]
    ) -> None:
        with self._restoring:
            with self.lock.writing():
                if not self.machine.begin(header, version):
                    return
                if self.machine.tables is not None:
                    with allocating(self.name):
                        self.machine.tables.engine.make_room_for_successor()
            tables = make()  # Lookups go on meanwhile, from the old tables.
            with self.lock.writing():
                if self.machine.begin(header, version):
                    self.machine.stage_tables(version, tables)

    def commit(self, header: Header, announce: Announce | None = None) -> Mapping[str, int]:
        """After `announce` it still has the lock, so any later read waits, and sees the step."""
        with self.lock.writing():
            rejected = self.machine.commit(header, announce)
            self.machine.record_switch()
            return rejected

    def abort(self, header: Header, version: Version) -> None:
        with self.lock.writing():
            self.machine.abort(header, version)
            if self.machine.staged is None and not self._restoring.locked():
                self.machine.compact_if_due()  # A refused restore has logged its records.

    def close(self) -> None:
        with self.lock.writing():
            self.machine.close()

    def _loaded(self, state: StoreState, chunks: Iterable[Chunk], allow_drop: bool) -> ShardTables:
        with allocating(self.name):
            tables = self.machine.new_tables(state)
            tables.fill(chunks, allow_drop, beside=self.machine.tables)
        return tables

    def _staged_version(self) -> Version | None:
        return self.machine.staged.version if self.machine.staged else None

    def _info(self) -> ShardInfo:
        machine = self.machine
        state = machine.tables.state if machine.tables else None
        return machine.ownership.describe(
            machine.rank, machine.world_size, state, machine.version, self._staged_version()
        )

    @contextlib.contextmanager
    def reading(self, header: Header) -> Iterator[ShardTables]:
        """To name a staged version is to commit it."""
        if header.version > self.machine.version:
            with self.lock.writing():
                self.machine.commit(header)
        with self.lock.reading():
            yield self.machine.check(header)


def _changed(state: StoreState, change: TablesChange) -> StoreState:
    for name in change.dropped:
        find_table(state.tables, name)
    tables = {name: table for name, table in state.tables.items() if name not in change.dropped}
    for name, table in change.tables.items():
        check_columns(old := find_table(tables, name), table, change.allow_drop)
        tables[name] = with_stored_quota(table, old)
    return dataclasses.replace(state, tables=tables)


def _records_with_shorter_ttl(tables: ShardTables, old: StoreState) -> int:
    count = 0
    for name, records in tables.engine.scan().items():
        ttl, was = tables.state.tables[name].ttl, old.tables[name].ttl
        if ttl is not None and (was is None or ttl < was):
            count += sum(int(records.sizes(kind, records.buckets).sum()) for kind in (False, True))
    return count
