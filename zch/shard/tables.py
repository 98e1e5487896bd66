"""All tables of one shard at one step: an engine, and the state that its records belong to."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from zch.core.declarations import differences, row_bytes
from zch.core.history import extended
from zch.core.native import core
from zch.core.records import Chunk, StoreState, check_chunk
from zch.core.schema import shared_schema
from zch.engine.engine import Announce, Engine, PreparedStep
from zch.engine.records import TableRecords
from zch.errors import InvalidInput, OutOfMemory
from zch.shard.interface import Status, Step, Version
from zch.tables import Tables, by_name

_FEWEST_LOADED_ROWS = 128


class PlannedStep(NamedTuple):
    prepared: PreparedStep
    clock: int
    own_clock: bool
    author: str


class ShardTables:
    """The caller locks: reads may overlap each other, and nothing else."""

    def __init__(self, state: StoreState, engine: Engine) -> None:
        self.engine = engine
        # What left before this step is not known, so changes since then come as whole buckets.
        self.tracked_since = state.step
        self.declare(state)

    @property
    def state(self) -> StoreState:
        schema = self.engine.schema
        progress = self._step, self._clock, self._own_clock, self._history, self._own_steps
        return StoreState(schema.seed, schema.tables, *progress)

    def declare(self, state: StoreState) -> None:
        """`state` has all tables that these have."""
        self.engine.check_can_serve(state.tables.values())
        self.engine.declare(shared_schema(state.tables, state.seed))
        self._step, self._clock, self._own_clock = state.step, state.clock, state.own_clock
        self._history, self._own_steps = state.history, state.own_steps

    def prepare(self, step: Step, author: str) -> PlannedStep:
        number = step.version.step
        clock = next_clock(self._clock, self._own_clock, number, step.clock)
        prepared = self.engine.prepare(step.kind, step.change, number, clock)
        return PlannedStep(prepared, clock, self._own_clock or step.clock is not None, author)

    def commit(self, step: PlannedStep, announce: Announce | None = None) -> Mapping[str, int]:
        rejected = self.engine.commit(step.prepared, announce)
        self._step, self._clock, self._own_clock = step.prepared.step, step.clock, step.own_clock
        self._history = extended(self._history, step.author, self._step)
        self._own_steps += 1
        return rejected

    def fill(self, chunks: Iterable[Chunk], allow_drop: bool, beside: "ShardTables | None") -> None:
        """Into empty tables, which share the memory limit with those that they are to replace.

        An error leaves them of no use.
        """
        state, engine = self.state, self.engine
        held_elsewhere = beside.engine.memory if beside else 0
        for chunk in chunks:
            records = engine.load(chunk.table)
            check_chunk(chunk, records.table, state, engine.buckets)
            self._load(records, chunk, held_elsewhere)
        self.trim(allow_drop)
        engine.end_load(held_elsewhere)

    def _load(self, records: TableRecords, chunk: Chunk, held_elsewhere: int) -> None:
        """The estimate is for the worst case, so near the limit a chunk goes in halves."""
        growth, half = records.growth_by(len(chunk.ids), len(chunk.pending)), len(chunk.ids) // 2
        if half >= _FEWEST_LOADED_ROWS and not self.engine.has_room(growth, held_elsewhere):
            first = chunk.taken(slice(half))
            rows_alone = Chunk(chunk.table, first.ids, first.usage, first.weights, first.state)
            self._load(records, rows_alone, held_elsewhere)
            self._load(records, chunk.taken(slice(half, None)), held_elsewhere)
            return
        self.engine.check_room("loading the checkpoint", [growth], held_elsewhere)
        records.load(chunk)

    def status(self, version: Version, staged: Version | None, with_tables: bool) -> Status:
        engine = self.engine
        tables = engine.stats() if with_tables else {}
        memory = engine.device, engine.memory + engine.cached_bytes, engine.max_memory
        return Status(version, self._clock, self._own_clock, tables, *memory, staged)

    def trim(self, allow_drop: bool) -> None:
        for name, records in self.engine.scan().items():
            if records.trim(self._step, self._clock) and not allow_drop:
                raise InvalidInput(
                    f"table {name!r} would drop records with capacity={records.table.capacity} "
                    f"and ttl={records.table.ttl}; raise them, or pass allow_drop=True"
                )

    def move_on_to(self, state: StoreState) -> None:
        """`amend` then brings the records there."""
        if not state.descends_from(self.state):
            raise InvalidInput(f"the changes up to step {state.step} are not of this store")
        self.declare(state)
        self.tracked_since = state.step

    def amend(self, chunk: Chunk) -> None:
        records = self.engine.load(chunk.table)
        check_chunk(chunk, records.table, self.state, self.engine.buckets, changes=True)
        self.engine.check_room("taking in the records", [records.growth_from(chunk)])
        records.amend(chunk)

    def check_room(self, chunks: Sequence[Chunk], tables: Tables) -> None:
        """For changes, some of which may be to `tables` that these still lack."""
        growth = [
            self.engine.load(chunk.table).growth_from(chunk)
            if chunk.table in self.engine.schema.tables
            else core.Footprint(0, chunk.ids.size * row_bytes(tables[chunk.table]))
            for chunk in chunks
        ]
        self.engine.check_room("the delta", growth)
        self.engine.reserve_disk([c for c in chunks if c.table in self.engine.schema.tables])


def out_of_memory(shard: str) -> OutOfMemory:
    return OutOfMemory(
        f"{shard} is out of memory; give its tables a capacity, or reshard to a larger world size"
    )


@contextlib.contextmanager
def allocating(shard: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise out_of_memory(shard) from None


def next_clock(clock: int, own_clock: bool, step: int, given: int | None) -> int:
    if given is None:
        return clock if own_clock else step
    if given < clock:
        follows = "" if own_clock else ", which has followed the step so far"
        raise InvalidInput(
            f"clock={given} is before the store's clock of {clock}{follows}. The clock never "
            "decreases: pass the latest time seen so far"
        )
    return given


def declared(state: StoreState, seed: int, tables: Tables) -> StoreState:
    """`state` with the tables that it lacks. Refuses another seed or a differing table."""
    if not state.tables:  # A reader that came first must not choose the trainer's seed.
        state = dataclasses.replace(state, seed=seed)
    if seed != state.seed:
        raise InvalidInput(
            f"the seed is {seed} here and {state.seed} in the store; pass seed={state.seed}, "
            "or start new workers"
        )
    for name, table in tables.items():
        if changed := differences(table, state.tables.get(name, table)):
            raise InvalidInput(
                f"table {name!r} differs from the store's: {changed}. Declare it as the store has "
                "it, or change it with restore(path, tables=...)"
            )
    return dataclasses.replace(state, tables=by_name({**tables, **state.tables}.values()))
