"""All tables of one shard at one step, and how a step changes them."""

import dataclasses
from collections.abc import Callable, Iterable

from zch.errors import InvalidInput
from zch.records import Chunk, StoreState, check_chunk
from zch.shard.interface import Step
from zch.shard.table import ShardTable
from zch.tables import Tables, by_name, differences, find_table


class Contents:
    """The caller locks: reads may overlap each other, and nothing else."""

    def __init__(self, state: StoreState, buckets: range) -> None:
        self.state = state
        self._buckets = buckets
        # Only the tables that have been used, so that declaring many costs nothing.
        self.used: dict[str, ShardTable] = {}
        self._expiring: list[ShardTable] = []

    @classmethod
    def loaded(
        cls, state: StoreState, buckets: range, chunks: Iterable[Chunk], allow_drop: bool
    ) -> "Contents":
        contents = cls(state, buckets)
        for chunk in chunks:
            table = contents.table(chunk.table)
            check_chunk(chunk, table.table, state, buckets)
            table.load(chunk)
        for name, table in contents.used.items():
            if table.trim(state.step, state.clock) and not allow_drop:
                raise InvalidInput(
                    f"table {name!r} would drop records with capacity={table.table.capacity} and "
                    f"ttl={table.table.ttl}; raise them, or pass allow_drop=True"
                )
        return contents

    def table(self, name: str) -> ShardTable:
        if (table := self.used.get(name)) is None:
            made = ShardTable(find_table(self.state.tables, name), self.state.seed, self._buckets)
            table = self.used.setdefault(name, made)  # Two lookups may get here together.
            if table is made and table.table.ttl is not None:
                self._expiring.append(table)
        return table

    def declare(self, seed: int, tables: Tables) -> None:
        """Adds the tables that are new, and checks the others."""
        self.state = declared(self.state, seed, tables)

    def prepare(self, step: Step) -> Callable[[], dict[str, int]]:
        """Returns the commit, which returns the new IDs that each table rejected."""
        number, state = step.version.step, self.state
        clock = next_clock(state.clock, state.own_clock, number, step.clock)
        commits = {
            name: self.table(name).prepare(step.kind, change, number, clock)
            for name, change in step.changes.items()
        }

        def commit() -> dict[str, int]:
            rejected = {name: count for name, run in commits.items() if (count := run())}
            for table in self._expiring:
                if table.table.name not in commits:
                    table.expire(number, clock)
            own_clock = state.own_clock or step.clock is not None
            self.state = StoreState(state.seed, self.state.tables, number, clock, own_clock)
            return rejected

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
