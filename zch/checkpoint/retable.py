"""Opening a checkpoint with changed or added tables."""

import dataclasses
from collections.abc import Iterable

from zch.core.declarations import differences, with_stored_quota, without_lr
from zch.core.history import author_from, extended
from zch.core.records import StoreState
from zch.errors import InvalidInput
from zch.tables import Table, by_name


def with_tables(state: StoreState, tables: Iterable[Table] | None) -> StoreState:
    """Saved tables that `tables` leaves out stay as they were."""
    merged = dict(state.tables)
    for name, table in by_name(() if tables is None else tables).items():
        saved = state.tables.get(name, table)
        if changed := differences(table, saved, ("dim", "optimizer", "init")):
            raise InvalidInput(
                f"table {name!r} differs from the checkpoint's: {changed}. Only capacity, "
                "eviction, ttl, min_count and the learning rate can change; for more, export "
                "the rows and assign them to a new table"
            )
        merged[name] = with_stored_quota(table, saved)
    changed_state = dataclasses.replace(state, tables=by_name(merged.values()))
    if changed_state.has_tables_of(state):
        return changed_state
    # The change may drop records, so no earlier checkpoint is its ancestor.
    author = author_from(state.history, [without_lr(merged[name]) for name in sorted(merged)])
    return dataclasses.replace(changed_state, history=extended((), author, state.step))
