"""What a step does to one shard, for all its tables at once."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from zch.core.batch import Share, end_to_end
from zch.core.declarations import rule_of
from zch.core.native import Counts, Float64s, Floats, Int32s, Int64s, core
from zch.core.rows import HostRows, Rows
from zch.core.schema import Schema, number_of
from zch.errors import InvalidInput
from zch.tables import Table, find_table

T = TypeVar("T", bound=np.generic)


class Kind(enum.IntEnum):
    UPDATE = 1
    ASSIGN = 2
    REMOVE = 3


class Change(NamedTuple):
    """A table's IDs are distinct. A removal has nothing but the share."""

    share: Share
    values: Rows | None = None  # Summed gradients, or weights to assign.
    # Of an update: per ID, and then per table.
    counts: Counts | None = None
    lr: Float64s | None = None
    momentum: Float64s | None = None
    # Of an assignment that brings optimizer state: its width per table, where 0 stands for zeros.
    state: Floats | None = None
    state_dims: Int32s | None = None


class TableChange(NamedTuple):
    """One table's part of a change, with a line per ID. Journals and the first RPCs have these."""

    ids: Int64s
    values: Floats | None = None
    counts: Counts | None = None
    state: Floats | None = None
    lr: float = 0.0
    momentum: float = 0.0

    @staticmethod
    def end_to_end(parts: Sequence["TableChange"]) -> "TableChange":
        """They have the same arrays, of the same widths, and the same rates."""
        arrays: dict[str, Any] = {
            field: np.concatenate([getattr(part, field) for part in parts])
            for field in TABLE_ARRAYS
            if len(parts) > 1 and getattr(parts[0], field) is not None
        }
        return parts[0]._replace(**arrays)


TABLE_ARRAYS = ("ids", "values", "counts", "state")


def share_of(ids: Mapping[str, Int64s], schema: Schema) -> Share:
    dims = np.array([find_table(schema.tables, name).dim for name in ids], np.int32)
    flat, starts, stops = end_to_end(list(ids.values()))
    return Share(np.array([number_of(name) for name in ids], np.uint64), dims, stops - starts, flat)


def join_tables(kind: Kind, changes: Mapping[str, TableChange], schema: Schema) -> Change:
    """The changes have the arrays that `kind` needs, in the right shapes."""
    share, parts = share_of({name: c.ids for name, c in changes.items()}, schema), changes.values()
    if kind == Kind.REMOVE:
        return Change(share)
    values = HostRows(_joined([part.values for part in parts], np.float32))
    if kind == Kind.UPDATE:
        lr, momentum = np.array([[p.lr for p in parts], [p.momentum for p in parts]], np.float64)
        return Change(share, values, _joined([p.counts for p in parts], np.uint32), lr, momentum)
    widths = np.array([0 if p.state is None else p.state.shape[1] for p in parts], np.int32)
    state = _joined([part.state for part in parts], np.float32)
    return Change(share, values, state=state, state_dims=widths)


def check_state_signs(table: Table, state: Floats) -> None:
    """The next step takes the square root of sums of squares."""
    if (rule := rule_of(table.optimizer)) == core.Rule.custom:
        return
    first = 0 if rule in (core.Rule.adagrad, core.Rule.rowwise_adagrad) else table.dim
    # By the bits, as a comparison would miss a denormal where those are flushed.
    if (state[:, first:].view("u4") > 0x8000_0000).any():
        raise InvalidInput(
            f"table {table.name!r}: state holds a negative sum of squares; check its column order"
        )


def _joined(arrays: list[NDArray[T] | None], dtype: type[T]) -> NDArray[T]:
    given = [array.reshape(-1) for array in arrays if array is not None]
    return given[0] if len(given) == 1 else np.concatenate([np.empty(0, dtype), *given])


def split_tables(change: Change, schema: Schema) -> dict[str, TableChange]:
    """The tables that have IDs. The arrays are views."""
    share, tables = change.share, schema.tables_of(change.share)
    ids, values = share.ids, None if change.values is None else change.values.flat()
    changes, at, at_value, at_state = {}, 0, 0, 0
    for t, (table, size) in enumerate(zip(tables, share.sizes.tolist(), strict=True)):
        width = 0 if change.state_dims is None else int(change.state_dims[t])
        if size:
            changes[table.name] = TableChange(
                ids[at : at + size],
                _lines(values, at_value, size, table.dim),
                None if change.counts is None else change.counts[at : at + size],
                _lines(change.state, at_state, size, width) if width else None,
                0.0 if change.lr is None else float(change.lr[t]),
                0.0 if change.momentum is None else float(change.momentum[t]),
            )
        at, at_value, at_state = at + size, at_value + size * table.dim, at_state + size * width
    return changes


def _lines(flat: Floats | None, start: int, size: int, width: int) -> Floats | None:
    return None if flat is None else flat[start : start + size * width].reshape(size, width)
