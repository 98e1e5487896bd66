"""All tables of one shard at one step, and how a step changes them."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Mapping

from zch.core.arrays import Rows
from zch.core.batch import BatchOfBags
from zch.core.declarations import differences, row_bytes
from zch.core.history import extended
from zch.core.native import Int64s, empty_rows
from zch.core.recent import Recent
from zch.core.records import Chunk, Size, StoreState, check_chunk
from zch.engine.placement import Placement
from zch.errors import InvalidInput
from zch.shard.backend import Read
from zch.shard.budget import Budget
from zch.shard.interface import Found, Kind, Missing, Step, TableStats
from zch.shard.native_backend import read_bags
from zch.shard.table import Footprint, ShardTable, Sighting
from zch.tables import Tables, by_name, find_table


class ShardTables:
    """The caller locks: reads may overlap each other, and nothing else."""

    def __init__(
        self, state: StoreState, buckets: range, placement: Placement, max_memory: int | None
    ) -> None:
        self.buckets = buckets
        self._backend = placement.new_backend(max_memory)
        self.budget = Budget(max_memory, placement.device)
        self.state = self.servable(state)
        # What left before this step is not known, so changes since then come as whole buckets.
        self.tracked_since = state.step
        # Only the tables that have been used, so that declaring many costs nothing.
        self.used: dict[str, ShardTable] = {}
        self._expiring: list[ShardTable] = []
        self._first_use = threading.RLock()
        self._seen: Recent[Sighting] = Recent()

    def load(self, chunk: Chunk, held_elsewhere: int = 0) -> None:
        """Fills empty contents; `trim` follows the last chunk. An error leaves them of no use."""
        table = self.table(chunk.table)
        check_chunk(chunk, table.table, self.state, self.buckets)
        growth = table.growth_by(Size(len(chunk.ids), len(chunk.pending)))
        self.budget.check("loading the checkpoint", [growth], held_elsewhere)
        table.load(chunk)
        self.budget.recount(table)

    def trim(self, allow_drop: bool) -> None:
        for name, table in self.used.items():
            if table.trim(self.state.step, self.state.clock) and not allow_drop:
                raise InvalidInput(
                    f"table {name!r} would drop records with capacity={table.table.capacity} and "
                    f"ttl={table.table.ttl}; raise them, or pass allow_drop=True"
                )

    def move_on_to(self, state: StoreState) -> None:
        """`amend` then brings the records there."""
        if not state.descends_from(self.state):
            raise InvalidInput(f"the changes up to step {state.step} are not of this store")
        self.state, self.tracked_since = self.servable(state), state.step

    def amend(self, chunk: Chunk) -> None:
        table = self.table(chunk.table)
        check_chunk(chunk, table.table, self.state, self.buckets, changes=True)
        self.budget.check("taking in the records", [table.growth_from(chunk)])
        table.amend(chunk)
        self.budget.recount(table)

    def check_room(self, chunks: Iterable[Chunk], tables: Tables) -> None:
        """For changes, some of which may be to `tables` that these contents still lack."""
        growth = [
            self.table(chunk.table).growth_from(chunk)
            if chunk.table in self.state.tables
            else Footprint(0, chunk.ids.size * row_bytes(tables[chunk.table]))
            for chunk in chunks
        ]
        self.budget.check("the delta", growth)

    def recount(self) -> None:
        for table in self.used.values():
            self.budget.recount(table)

    def table(self, name: str) -> ShardTable:
        if name not in self.used:
            with self._first_use:  # Two lookups may get here together.
                if name not in self.used:
                    table = find_table(self.state.tables, name)
                    made = ShardTable(table, self.state.seed, self.buckets, self._backend)
                    if table.ttl is not None:
                        self._expiring.append(made)
                    self.used[name] = made
        return self.used[name]

    def servable(self, state: StoreState) -> StoreState:
        for table in state.tables.values():
            self._backend.name_for(table)
        return state

    def stats(self) -> dict[str, TableStats]:
        return {
            name: self.used[name].stats()
            if name in self.used
            else TableStats(backend=self._backend.name_for(table))
            for name, table in self.state.tables.items()
        }

    def lookup(self, ids: Mapping[str, Int64s], missing: Missing) -> dict[str, Found]:
        return self.read({name: self._find(name, part) for name, part in ids.items()}, missing)

    def lookup_bags(self, bags: Mapping[str, BatchOfBags], missing: Missing) -> dict[str, Rows]:
        """A sum per bag, on the native backend."""
        zeros = missing == Missing.ZEROS
        return {
            name: read_bags(self._find(name, batch.ids), batch.inverse, starts, zeros)
            for name, (batch, starts) in bags.items()
        }

    def _find(self, name: str, ids: Int64s) -> Read:
        table = self.table(name)
        read = table.find(ids)
        self._seen.keep(name, ids, table.sighting(read))
        return read

    def read(self, reads: Mapping[str, Read], missing: Missing) -> dict[str, Found]:
        if missing == Missing.NO_ROWS:
            rows = [empty_rows(0, self.state.tables[name].dim) for name in reads]
        else:
            rows = self._backend.read(list(reads.values()), missing == Missing.ZEROS)
        return {
            name: Found(part, read.slots >= 0)
            for (name, read), part in zip(reads.items(), rows, strict=True)
        }

    def prepare(self, step: Step, author: str) -> Callable[[], dict[str, int]]:
        """Returns the commit, which returns the new IDs that each table rejected."""
        number, state = step.version.step, self.state
        clock = next_clock(state.clock, state.own_clock, number, step.clock)
        plans = {
            self.table(name): self.table(name).plan(
                step.kind, change, number, clock, self._seen.take(name, change.ids)
            )
            for name, change in step.changes.items()
            if change.ids.size
        }
        self.budget.check(f"step {number}", (table.growth(p) for table, p in plans.items()))
        plans = {table: table.reserve(planned) for table, planned in plans.items()}
        step_bytes = sum(4 * table.table.dim * p.change.ids.size for table, p in plans.items())
        workspace = [self._backend.workspace(step_bytes) if step.kind != Kind.REMOVE else None]

        def commit() -> dict[str, int]:
            workspace.clear()
            outcomes = {table: table.commit(planned) for table, planned in plans.items()}
            self._backend.apply([update for _, update in outcomes.values() if update], number)
            for table in self._expiring:
                if table not in plans:
                    table.expire(number, clock)
            for table in plans:
                self.budget.recount(table)
            own_clock = state.own_clock or step.clock is not None
            history = extended(state.history, author, number)
            self.state = StoreState(
                self.state.seed, self.state.tables, number, clock, own_clock, history
            )
            return {table.table.name: count for table, (count, _) in outcomes.items() if count}

        return commit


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
