"""The step machine: which version a shard holds, which it has staged, and who may change that."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from zch.core.batch import Share
from zch.core.change import Kind, split_tables
from zch.core.locks import ReadWriteLock
from zch.core.records import StoreState
from zch.core.routing import buckets_of_rank
from zch.core.rows import Found, Missing
from zch.engine.engine import Announce
from zch.engine.placement import Placement
from zch.errors import InvalidInput, OutOfStep, Unavailable, ZchError
from zch.shard.events import Aborted, Committed, Completed, Declared, Event, Journal, Prepared
from zch.shard.interface import Header, Selection, Step, Version
from zch.shard.ownership import START_AFRESH, Ownership
from zch.shard.streams import Streams
from zch.shard.tables import PlannedStep, ShardTables, declared, out_of_memory
from zch.tables import Tables


class Staged(NamedTuple):
    """A step, or other tables in place of the shard's."""

    version: Version
    step: PlannedStep | None = None
    tables: ShardTables | None = None


class StepMachine:
    """The caller holds `lock`. It trusts its arrays: a worker checks a stranger's first."""

    def __init__(
        self,
        rank: int,
        world_size: int,
        placement: Placement,
        max_memory: int | None = None,
        embedded_lock: ReadWriteLock | None = None,
        in_trainer: bool = False,
    ) -> None:
        """The shards of an embedded store share one lock.

        No one would repeat a commit `in_trainer`, so its caller must `wait_for_readers` first.
        """
        self.rank, self.world_size = rank, world_size
        self.name, self.buckets = f"shard {rank}", buckets_of_rank(rank, world_size)
        self.placement, self.max_memory = placement, max_memory
        self._cache, self._in_trainer = placement.open_cache(max_memory), in_trainer
        self.lock, self._embedded = embedded_lock or ReadWriteLock(), embedded_lock is not None
        self.streams = Streams(self.lock)
        self.journal: Journal | None = None
        self.ownership = Ownership()
        self._unrecorded: Committed | None = None
        self._half_committed = False
        self.reset()

    def reset(self, tables: ShardTables | None = None) -> None:
        self.tables = tables
        self.version = self._last_attempt = Version(0, 0, tables.state.step if tables else 0)
        self.staged: Staged | None = None
        self.incoming: ShardTables | None = None  # What a resize or a journal is still bringing.
        self._rejected: Mapping[str, int] = {}

    @property
    def is_being_filled(self) -> bool:
        """By a resize."""
        return self.tables is None and bool(self.ownership.source)

    def work_of(self, kind: int, floats: float) -> float:
        """About how much a step of so many floats takes. It needs no lock, and is only a hint."""
        # To expire or remove records, and to compact after that, may take a whole table.
        # And a user's optimizer may take any time.
        schema = None if (tables := self.tables) is None else tables.engine.schema
        is_unbounded = schema is not None and (schema.has_ttl or schema.has_custom_optimizer)
        return math.inf if is_unbounded or kind == Kind.REMOVE else floats

    def work_of_commit(self) -> float:
        if (staged := self.staged) is None:
            return 0
        if staged.step is None:
            return math.inf
        return self.work_of(staged.step.prepared.kind, staged.step.prepared.change.share.floats)

    def check(self, header: Header, writes: bool = False) -> ShardTables:
        """Returns the tables, if the caller may use them."""
        self.check_caller(header, writes)
        if self.tables is None:
            raise InvalidInput("the store is closed")
        return self.tables

    def check_caller(self, header: Header, writes: bool = False) -> None:
        if self.tables is None:
            self._check_not_filling(header)
        self.ownership.check(header, writes)
        claim, ownership = header.claim, self.ownership
        if claim and claim.epoch == ownership.epoch and claim != ownership.claim:
            raise OutOfStep(
                f"rank {self.rank} holds another run of the store than when this client connected. "
                f"Give all workers the journals of one run, or {START_AFRESH}; then connect again"
            )
        if self._half_committed:
            raise ZchError(f"{self.name} was interrupted within a step; load a checkpoint")

    def _check_not_filling(self, header: Header) -> None:
        # Only the old workers' redirect tells of the staged version, once they have switched.
        switched = self._has_staged(header.version) and header.identity == self.ownership.identity
        if self.is_being_filled and not switched:
            raise Unavailable(
                "zch resize is filling it. Connect to the old workers; if the command has ended, "
                "run it again"
            )

    def lookup(self, header: Header, share: Share, missing: Missing) -> Found:
        """The rows are good only while the lock is held."""
        engine = self.check(header).engine
        try:
            return engine.read(share, missing)
        except ValueError:  # A restore has replaced the tables since the caller looked.
            engine.schema.check_has(share)
            raise
        except MemoryError:
            raise out_of_memory(self.name) from None

    def prepare(self, header: Header, step: Step) -> None:
        if not self.begin(header, step.version):
            return
        if step.version.step != self.version.step + 1:
            raise OutOfStep(
                f"step {step.version.step} cannot follow step {self.version.step}; connect again"
            )
        self.stage(step)

    def commit(self, header: Header, announce: Announce | None = None) -> Mapping[str, int]:
        self.check_caller(header)
        self.catch_up(header.version, announce)
        return self._rejected if header.version == self.version else {}

    def abort(self, header: Header, version: Version) -> None:
        self.check_caller(header, writes=True)
        if version.epoch > header.epoch:
            raise InvalidInput("a writer cannot abort a version of a later epoch")
        self._shut_out(version)  # Even if the journal is full.
        self.record(Aborted(version))
        self.discard(version)

    def holds(self, version: Version) -> bool:
        return version == self.version or self._has_staged(version)

    def _has_staged(self, version: Version) -> bool:
        return self.staged is not None and self.staged.version == version

    def begin(self, header: Header, version: Version) -> bool:
        """Makes way for an attempt. False if it is a repeat of one that succeeded."""
        self.check_caller(header, writes=True)
        if version.epoch != header.epoch:
            raise InvalidInput("a new version must have the writer's epoch")
        self.catch_up(header.version)
        if self.holds(version):
            return False
        if header.version != self.version or version < self._last_attempt:
            raise OutOfStep(
                f"this request for step {version.step} is stale: the store is at step "
                f"{self.version.step}; connect again"
            )
        self._last_attempt, self.staged = version, None
        return True

    def stage(self, step: Step) -> None:
        if (tables := self.tables) is None:
            raise InvalidInput("the store is closed")
        try:
            planned = tables.prepare(step, self.author())
        except MemoryError:
            raise out_of_memory(self.name) from None
        if self.journal is not None:
            changes = split_tables(step.change, tables.engine.schema)
            self._record_attempt(
                Prepared(self.version, step.kind, step.version, step.clock, changes)
            )
        self.staged, self._last_attempt = Staged(step.version, planned), step.version

    def author(self) -> str:
        """After a fork, each copy of an embedded shard goes its own way."""
        return self.ownership.author(self._embedded and os.getpid())

    def stage_tables(self, version: Version, tables: ShardTables) -> None:
        self._record_attempt(Completed(version))
        self.staged, self._last_attempt = Staged(version, tables=tables), version

    def discard(self, version: Version) -> None:
        if self._has_staged(version):
            self.staged = None
        self._shut_out(version)

    def _shut_out(self, version: Version) -> None:
        """A copy of its request may still be on its way."""
        self._last_attempt = max(self._last_attempt, version._replace(step=version.step + 1))

    def catch_up(self, version: Version, announce: Announce | None = None) -> None:
        """Whoever names a version has seen it prepared everywhere, so it is safe to commit."""
        if version <= self.version:
            return
        if not self._has_staged(version):
            raise OutOfStep(
                f"step {version.step} was never prepared on rank {self.rank}, where the step is "
                f"{self.version.step}. To go on, {START_AFRESH}; then connect again"
            )
        if self.tables and not self._in_trainer and not self.streams.make_way(self.tables.engine):
            raise Unavailable(
                "a save, export, digest or resize has kept as many old rows as --max-memory "
                "allows, and steps wait until it ends; raise that, or the timeout"
            )
        self.commit_staged(announce)

    def wait_for_readers(self) -> None:
        """Until snapshots keep few enough old rows for the staged step. It takes `lock` itself."""
        if (tables := self.tables) is not None:
            self.streams.wait_for_way(tables.engine)

    def commit_staged(self, announce: Announce | None = None) -> None:
        assert self.staged is not None
        version, step, tables = self.staged
        if self.journal is not None:
            try:
                self.record(Committed(version))
            except ZchError:  # The step stands all the same, so no later event may go before this.
                self._unrecorded = Committed(version)
        self._half_committed = True
        self.tables = tables or self.tables
        self._rejected = self.tables.commit(step, announce) if step and self.tables else {}
        self.version, self.staged, self.incoming = version, None, None
        self._half_committed = False
        self.compact_if_due()

    def compact_if_due(self) -> None:
        """Nothing is staged, and nothing that is still arriving can be."""
        journal, tables = self.journal, self.tables
        if journal is not None and tables and journal.wants_compaction(tables.engine.table_bytes):
            # A step that has committed must not look refused. The next one tries again.
            with contextlib.suppress(MemoryError):
                self.compact()

    def compact(self) -> None:
        assert self.journal is not None and self.tables is not None
        stream = self.streams.open(self.tables, self.version, Selection())
        self.journal.compact(self.ownership, stream)

    def _record_attempt(self, event: Prepared | Completed) -> None:
        """A journal that refuses may need a snapshot first, and no commit will come to begin it."""
        try:
            self.record(event)
        except ZchError:
            self.compact_if_due()
            raise

    def record(self, event: Event) -> None:
        if self.journal is not None:
            self._record_commit()
            self.journal.record(event)

    def _record_commit(self) -> None:
        if self.journal is not None and self._unrecorded is not None:
            self.journal.record(self._unrecorded)
            self._unrecorded = None

    def record_switch(self) -> None:
        """Raises until the journal has the commit that ends a resize into this shard.

        After a restart, clients settle any other commit. Of this one only the old workers know.
        """
        if self.ownership.source and self.version.attempt == 0:
            self._record_commit()

    def change_ownership(self, **changes: Any) -> None:
        if (ownership := dataclasses.replace(self.ownership, **changes)) != self.ownership:
            self.record(ownership)
            self.ownership = ownership

    def declare(self, seed: int, tables: Tables) -> None:
        """Creates the tables that the shard lacks."""
        held = self.tables or self.new_tables(StoreState(seed, {}))
        state = declared(held.state, seed, tables)
        held.engine.check_can_serve(tables.values())
        if held is not self.tables or state != held.state:
            self.record(Declared(seed, tables))
            held.declare(state)
        self.tables = held

    def adopt(self, ownership: Ownership) -> None:
        """One that is on record already."""
        if ownership.source and not ownership.epoch:  # A resize begins to fill the shard.
            self.reset()
        self.ownership = ownership

    def expect(self, state: StoreState, amends: bool) -> None:
        """Other tables begin to arrive, or changes that bring those on to `state`."""
        if amends and self.incoming is not None:
            self.staged = None
            self.incoming.move_on_to(state)
        else:
            self.incoming = None  # Freed first.
            self.incoming = self.new_tables(state)

    def new_tables(self, state: StoreState) -> ShardTables:
        return ShardTables(
            state, self.placement.new_engine(self.buckets, self.max_memory, self._cache)
        )

    def close(self) -> None:
        if self._cache is not None:  # Whoever still refers to the tables must not keep the disk.
            self._cache.close()
        self.tables = self.staged = self._cache = None
