"""The `Engine` seam: one shard's index and rows, for all its tables.

The index is native and on the host for every engine, and hands out the slots. Engines differ in
where a slot's row is, and in the kernels that read and update it.
"""

import abc
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from zch.core.batch import Share
from zch.core.change import Change, Kind, share_of, split_tables
from zch.core.declarations import is_bfloat16, quota_of
from zch.core.native import Floats, Int64s, core
from zch.core.records import Chunk
from zch.core.routing import buckets_of
from zch.core.rows import NO_ROWS, Found, Missing, Rows
from zch.core.schema import Schema, number_of
from zch.custom_optimizers import Custom
from zch.engine import custom_step
from zch.engine.records import CacheFigures, TableRecords, TableRows, TableStats, Watcher
from zch.errors import InvalidInput, OutOfMemory
from zch.limits import MAX_SLOTS
from zch.tables import Table, find_table

# Told what a commit will return, before the commit has ended. It may not be called at all.
Announce: TypeAlias = Callable[[Mapping[str, int]], object]


class PreparedStep(NamedTuple):
    """A step that is checked and has its memory. It is good until the engine next changes."""

    kind: Kind
    step: int
    change: Change
    plan: core.StepPlan
    # Memory that is held for the commit, which frees it just before it needs as much.
    workspace: list[Any] | None = None
    # For an engine that writes the rows from Python: that work, with all that it asks of the core.
    write_rows: Callable[[], None] | None = None
    # What users' own optimizers have computed. It replaces those rows after the engine's commit.
    new_rows: Sequence[custom_step.NewRows] = ()


class Engine(abc.ABC):
    """The caller locks: reads and scans may overlap each other, and nothing else."""

    def __init__(
        self, index: core.ShardIndex, buckets: range, device: str, max_memory: int | None
    ) -> None:
        self.buckets, self.device, self.max_memory = buckets, device, max_memory
        self.schema = Schema({}, 0)
        self._index = index
        self._records: dict[str, TableRecords] = {}
        self._watchers: set[Watcher] = set()  # Of all tables.
        # Of the step that was prepared last, until it commits: its clock, and the IDs it removes.
        self._next_clock = 0
        self._next_removal: Share | None = None

    @abc.abstractmethod
    def backend_for(self, table: Table) -> str:
        """Raises InvalidInput for a table that this engine cannot serve."""

    @abc.abstractmethod
    def _read_rows(self, share: Share, zero_missing: bool) -> Rows:
        """It leaves the IDs' slots in the share."""

    @abc.abstractmethod
    def _reserve(self, step: PreparedStep) -> PreparedStep:
        """Takes all the memory that the commit needs. Raises MemoryError, and loses nothing."""

    @abc.abstractmethod
    def _commit(self, step: PreparedStep, watched: int | None, announce: Announce | None) -> None:
        """If a step is `watched`, it calls `_hand_over` between the index and the rows.

        It may `announce` once nothing that is left to do can fail.
        """

    @abc.abstractmethod
    def _rows_of(self, table: core.OpenTable) -> TableRows: ...

    def check_can_serve(self, tables: Iterable[Table]) -> None:
        for table in tables:
            self.backend_for(table)

    def declare(self, schema: Schema) -> None:
        """It has all tables of the last one."""
        self._index.declare(schema.native)
        self.schema = schema

    def read(self, share: Share, missing: Missing) -> Found:
        """The rows may be the tables' own, so they are good only until the engine next changes."""
        if missing == Missing.NO_ROWS:
            self._index.find(share)
            return Found(NO_ROWS, share.slots >= 0)
        return Found(self._read_rows(share, missing == Missing.ZEROS), share.slots >= 0)

    def initial(self, table: Table, ids: Int64s) -> Floats:
        """The IDs' initial vectors, whether or not they have rows."""
        share, all_ids = (
            share_of({table.name: ids}, self.schema),
            np.arange(ids.size, dtype=np.int32),
        )
        return self._index.initial_vectors(share, all_ids).reshape(-1, table.dim)

    def prepare(self, kind: Kind, change: Change, step: int, clock: int) -> PreparedStep:
        """All that can refuse the step, or fail. It changes no record."""
        share = change.share
        plan = self._index.plan(share, kind, step, clock, change.counts)
        short = self.max_memory is not None and self._lacks_room(self._needed_by(plan))
        if short:
            self._compact(all_tables=True)
            plan = self._index.plan(share, kind, step, clock, change.counts)  # Slots have moved.
        if (position := plan.overflow) is not None:
            table, overflowing = self.schema.table_at(share, position), share.ids[position:][:1]
            raise InvalidInput(
                f"table {table.name!r} has no room for ID {overflowing[0]}: bucket "
                f"{buckets_of(overflowing)[0]} holds {quota_of(table):,} rows, and assign evicts "
                f"none. Raise the capacity of {table.capacity:,}, or remove IDs first"
            )
        if short and self._lacks_room(more := self._needed_by(plan)):
            raise self._no_room(f"step {step}", more, 0, plan.growth.spilled > 0, plan.working_set)
        if plan.too_large is not None:
            raise OutOfMemory(
                f"table {self.schema.tables_of(share)[plan.too_large].name!r} would pass "
                f"{MAX_SLOTS:,} rows on one shard; reshard to a larger world size"
            )
        self._next_clock, self._next_removal = clock, share if kind == Kind.REMOVE else None
        prepared = self._reserve(PreparedStep(kind, step, change, plan))
        if kind == Kind.UPDATE and self.schema.has_custom_optimizer:
            return self._with_custom_rows(prepared, clock)
        return prepared

    def _needed_by(self, plan: core.StepPlan) -> int:
        return self._on_device(plan.growth) + plan.working_set

    def _with_custom_rows(self, step: PreparedStep, clock: int) -> PreparedStep:
        new_rows, first = [], 0
        for name, part in split_tables(step.change, self.schema).items():
            if isinstance((table := self.schema.tables[name]).optimizer, Custom):
                records, initial = self.load(name), self.initial(table, part.ids)
                weights, state = custom_step.stepped(records, part, initial, step.step, clock)
                if is_bfloat16(table):
                    own = share_of({name: part.ids}, self.schema)
                    weights = custom_step.rounded(weights, self._index.dithers(own, step.step))
                new_rows.append(custom_step.NewRows(records, first, weights, state))
            first += part.ids.size
        room = custom_step.room_to_write(new_rows, self.device)
        return step._replace(new_rows=new_rows, workspace=[*(step.workspace or ()), room])

    def commit(self, step: PreparedStep, announce: Announce | None = None) -> Mapping[str, int]:
        """Returns how many new IDs found no room, for the tables where any did."""
        watched = max([w.step for w in list(self._watchers)]) if self._watchers else None
        if step.workspace:
            step.workspace.clear()
        self._commit(step, watched, None if step.new_rows else announce)
        for rows in step.new_rows:
            rows.write(step.plan.slots)
        step.plan.release_rows()
        self._next_removal = None
        if self._index.wants_compaction:
            self._compact(all_tables=False)
        if self.max_memory is not None and self.memory > self.max_memory:
            self._return_within_limit(step.step)
        return self._rejected(step.plan)

    def _rejected(self, plan: core.StepPlan) -> Mapping[str, int]:
        return {self.schema.by_number[number].name: n for number, n in plan.rejected()}

    def _hand_over(self, plan: core.StepPlan) -> None:
        for ordinal in plan.changed:
            self._records_of(self._index.at(ordinal)).hand_over()

    def _compact(self, all_tables: bool) -> None:
        """The sparse tables, or all, give back their free slots. It never fails."""
        with contextlib.suppress(MemoryError):
            for ordinal in self._index.compactable(all_tables):
                self._records_of(self._index.at(ordinal)).compact()

    def _return_within_limit(self, step: int) -> None:
        """The lists of removed IDs grow without asking, so that a full shard can still remove.

        Without them the next delta has whole buckets, so they go last.
        """
        self._compact(all_tables=True)
        if self._lacks_room(1):
            self._index.shed(step)

    def leaving(self) -> dict[str, int]:
        """About how many rows the prepared step removes or expires, for the tables with any.

        Unlike those that it overwrites, they may be far more bytes than the step itself.
        """
        written = list(self._records.items())
        counts = {name: records.expiring(self._next_clock) for name, records in written}
        if (share := self._next_removal) is not None:
            for table, size in zip(self.schema.tables_of(share), share.sizes.tolist(), strict=True):
                counts[table.name] = counts.get(table.name, 0) + size
        return {
            name: min(counts[name], records.rows_held) for name, records in written if counts[name]
        }

    def scan(self) -> dict[str, TableRecords]:
        """The tables that have been written to. The others are empty, and cost nothing."""
        opened = map(self._index.at, range(self._index.open_count))
        return {records.table.name: records for records in map(self._records_of, opened)}

    def load(self, name: str) -> TableRecords:
        """A table's records, to be added to."""
        find_table(self.schema.tables, name)
        return self._records.get(name) or self._records_of(self._index.open(number_of(name)))

    def _records_of(self, opened: core.OpenTable) -> TableRecords:
        table = self.schema.by_number[opened.number]
        if table.name not in self._records:
            rows = self._rows_of(opened)
            made = TableRecords(table, self.buckets, self._index, opened, rows, self._watchers)
            self._records.setdefault(table.name, made)  # Two scans may get here together.
        return self._records[table.name]

    def stats(self) -> dict[str, TableStats]:
        written = self.scan()
        return {
            name: written[name].stats(
                self.backend_for(table), self._cache_figures(written[name].ordinal)
            )
            if name in written
            else TableStats(backend=self.backend_for(table))
            for name, table in self.schema.tables.items()
        }

    @property
    def memory(self) -> int:
        """The bytes of tables on the engine's device, which count against `max_memory`.

        A cache of spilled rows is not among them, as it gives way to whatever needs the room.
        """
        return self._on_device(self._index.footprint)

    @property
    def table_bytes(self) -> int:
        """The same, as if no row had spilled."""
        return self.memory + self._index.footprint.spilled

    @property
    def spare_memory(self) -> int | None:
        return None if self.max_memory is None else self.max_memory - self.memory

    @property
    def room_for_old_rows(self) -> int | None:
        """What snapshots may keep."""
        return self.spare_memory

    # From here to `has_room`, only an engine whose rows spill has anything to do.

    @property
    def cached_bytes(self) -> int:
        return 0

    def _cache_figures(self, ordinal: int) -> CacheFigures:
        return CacheFigures()

    def leave_for_old_rows(self, size: int) -> None:  # noqa: B027
        """Snapshots now keep so many bytes."""

    def make_room_for_successor(self) -> None:  # noqa: B027
        """Another engine is about to be loaded beside this one. The caller locks as for a step."""

    def end_load(self, held_elsewhere: int) -> None:  # noqa: B027
        """All records are there."""

    def reserve_disk(self, changes: Sequence[Chunk]) -> None:  # noqa: B027
        """After this, a full disk cannot stop those changes half way."""

    def has_room(self, growth: core.Footprint, held_elsewhere: int) -> bool:
        return not self._lacks_room(self._on_device(growth), held_elsewhere)

    def check_room(
        self, what: str, growth: Iterable[core.Footprint], held_elsewhere: int = 0
    ) -> None:
        """What takes no more memory always passes, so a full shard still trains and removes.

        It may compact the tables, so the caller locks as for a step.
        """
        growth = list(growth)
        more, spills = sum(map(self._on_device, growth)), any(part.spilled for part in growth)
        if self._lacks_room(more, held_elsewhere):
            self._compact(all_tables=True)
        if self._lacks_room(more, held_elsewhere):
            raise self._no_room(what, more, held_elsewhere, spills)

    def _no_room(
        self, what: str, more: int, held_elsewhere: int, spills: bool, working_set: int = 0
    ) -> OutOfMemory:
        why = " A restore holds the old rows too, until it commits." * (held_elsewhere > 0)
        if working_set:
            why += (
                f" The index must fit, and so must the {working_set:,} bytes of one batch's rows."
            )
        elif spills:
            why += " Only rows spill, so the index must fit."
        return OutOfMemory(
            f"{what} needs {more:,} more bytes, but {self.memory + held_elsewhere:,} of the "
            f"{self.max_memory:,} that --max-memory allows are in use.{why} Raise it (a Store's "
            "max_memory), give the tables a capacity, or reshard to a larger world size"
        )

    def _lacks_room(self, more: int, held_elsewhere: int = 0) -> bool:
        spare = self.spare_memory if more > 0 else None
        return spare is not None and more + held_elsewhere > spare

    def _on_device(self, footprint: core.Footprint) -> int:
        return footprint.rows + (footprint.index if self.device == "cpu" else 0)
