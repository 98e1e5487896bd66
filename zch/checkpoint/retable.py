"""Records under changed or added tables: for a load, a restore, or `alter`."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from zch.core.declarations import differences, rule_of, state_dim, with_stored_quota, without_lr
from zch.core.floats import as_floats
from zch.core.history import Stretch, author_from, passes_through
from zch.core.native import Floats, core
from zch.core.records import Chunk, StoreState, as_stored, rows_per_chunk
from zch.core.routing import ALL_BUCKETS
from zch.core.schema import Schema
from zch.custom_optimizers import Custom, described
from zch.engine.host import HostEngine
from zch.errors import InvalidInput, warn
from zch.tables import Table, by_name


def with_tables(state: StoreState, tables: Iterable[Table] | None, allow_drop: bool) -> StoreState:
    """For a load or a restore. Saved tables that `tables` leaves out stay as they were."""
    merged = dict(state.tables)
    for name, table in by_name(() if tables is None else tables).items():
        saved = state.tables.get(name, table)
        check_columns(saved, table, allow_drop)
        if changed := differences(table, saved, ("dim", "optimizer", "init", "dtype")):
            # Or a slip in a declaration would cost a trained optimizer's state, unseen.
            anew = ", and its optimizer's state starts anew" * _starts_anew(saved, table)
            warn(f"table {name!r} differs from the checkpoint's: {changed}. It is converted{anew}")
        merged[name] = with_stored_quota(table, saved)
    changed_state = dataclasses.replace(state, tables=by_name(merged.values()))
    if changed_state.has_tables_of(state):
        return changed_state
    # The change may drop records, so no earlier checkpoint is its ancestor.
    return dataclasses.replace(changed_state, history=(_conversion(state, changed_state),))


def was_converted_from(state: StoreState, saved: StoreState) -> bool:
    """Whether `state` began as `saved`, loaded with the tables that it has now."""
    return passes_through(state.history, _conversion(saved, state))


def _conversion(saved: StoreState, new: StoreState) -> Stretch:
    tables = [without_lr(new.tables[name]) for name in sorted(new.tables)]
    return Stretch(author_from(saved.history, tables), saved.step)


def check_columns(old: Table, new: Table, allow_drop: bool) -> None:
    if new.dim < old.dim and not allow_drop:
        raise InvalidInput(
            f"table {old.name!r} has dim {old.dim}, so dim {new.dim} would drop columns; keep the "
            "dim, or pass allow_drop=True"
        )


def converted(chunks: Iterable[Chunk], old: StoreState, new: StoreState) -> Iterator[Chunk]:
    """Those of tables that `new` lacks are left out."""
    for chunk in chunks:
        if (table := new.tables.get(chunk.table)) is None:
            continue
        was = old.tables[chunk.table]
        has_same_rows = (was.dim, was.dtype) == (table.dim, table.dtype)
        if not chunk.ids.size or (has_same_rows and not _starts_anew(was, table)):
            yield chunk
            continue
        most = rows_per_chunk(table)
        for part in (slice(at, at + most) for at in range(0, chunk.ids.size, most)):
            weights = _initial(table, new.seed, chunk.ids[part])
            weights[:, : was.dim] = as_floats(chunk.weights[part, : table.dim])
            state = _state(chunk.state[part], was, table, len(weights))
            yield Chunk(
                table.name, chunk.ids[part], chunk.usage[part], as_stored(table, weights), state
            )
        yield Chunk(table.name, pending=chunk.pending, counters=chunk.counters)


def _starts_anew(old: Table, new: Table) -> bool:
    if isinstance(old.optimizer, Custom) and isinstance(new.optimizer, Custom):
        # We do not know which floats of such a state belong to which column.
        before, after = described(old.optimizer, old.dim), described(new.optimizer, new.dim)
        return (before.name, before.sizes) != (after.name, after.sizes)
    return rule_of(old.optimizer) != rule_of(new.optimizer)


def _initial(table: Table, seed: int, ids: np.ndarray) -> Floats:
    engine = HostEngine(ALL_BUCKETS)
    engine.declare(Schema({table.name: table}, seed))
    return engine.initial(table, ids).copy()


def _state(state: Floats, old: Table, new: Table, rows: int) -> Floats:
    """A column keeps its state, and a new one has zeros."""
    result = np.zeros((rows, state_dim(new)), np.float32)
    if _starts_anew(old, new) or not result.size:
        return result
    parts, kept = core.state_rows(rule_of(new.optimizer)), min(old.dim, new.dim)
    for part in range(parts):
        result[:, part * new.dim :][:, :kept] = state[:, part * old.dim :][:, :kept]
    result[:, parts * new.dim :] = state[:, parts * old.dim :]
    return result
