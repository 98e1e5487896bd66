"""Makes one step of the trainers' parts. The order of their arrival plays no role."""

from collections.abc import Sequence

import numpy as np

from zch.core.batch import Share, batch_of_ids
from zch.core.change import Change, Kind, TableChange, join_tables, split_tables
from zch.core.gradients import Gradients, merged_batch
from zch.core.native import Float64s
from zch.core.pooling import sum_parts
from zch.core.rows import Rows
from zch.core.schema import Schema, TableSet
from zch.errors import InvalidInput
from zch.shard.interface import Step, TrainerRank


def merge_parts(parts: Sequence[Step], schema: Schema) -> Step:
    """`parts` are valid, and in rank order."""
    for rank, part in enumerate(parts):
        if part.refusal:
            raise InvalidInput(f"trainer {rank} was refused, so all are: {part.refusal}")
    if len(parts) == 1:
        return parts[0]
    _agree("the call", {rank: part.kind.name.lower() for rank, part in enumerate(parts)})
    _agree("the clock", {rank: part.clock for rank, part in enumerate(parts)})
    kind, changes = parts[0].kind, [part.change for part in parts]
    change = _average(changes, schema) if kind == Kind.UPDATE else _unite(kind, changes, schema)
    return parts[0]._replace(change=change, trainer=TrainerRank())


def _agree(what: str, by_rank: dict[int, object]) -> None:
    (first_rank, first), *others = by_rank.items()
    for rank, value in others:
        if value != first:
            raise InvalidInput(
                f"trainers disagree on {what}: rank {first_rank} has {first} and rank {rank} has "
                f"{value}; give all the same"
            )


def _average(changes: list[Change], schema: Schema) -> Change:
    shares = [change.share for change in changes]
    numbers = np.concatenate([share.tables for share in shares])
    tables = schema.select_numbers(np.unique(numbers)).for_features(numbers)
    lr = _common("lr", tables, shares, [change.lr for change in changes])
    momentum = _common("momentum", tables, shares, [change.momentum for change in changes])

    counts = [change.counts for change in changes if change.counts is not None]
    batch, totals, where = merged_batch([[share] for share in shares], counts, tables, 1)
    sums = sum_parts(batch, [c.values for c in changes if c.values is not None], where)
    for name in Gradients(batch, totals, sums).not_finite():
        raise InvalidInput(
            f"table {name!r}: the trainers' gradients overflow when summed; clip them"
        )
    return Change(batch.shares[0], sums.divided(len(changes)), totals, lr, momentum)


def _common(
    what: str, tables: TableSet, shares: list[Share], by_rank: list[Float64s | None]
) -> Float64s:
    """Each table's rate. `tables` has a feature for each table of each share."""
    rates = np.concatenate([own for own in by_rank if own is not None])
    common = np.empty(len(tables.names))
    common[tables.of_feature] = rates
    for table in tables.of_feature[rates != common[tables.of_feature]][:1]:
        ranks = np.repeat(range(len(shares)), [len(share.tables) for share in shares])
        named = tables.of_feature == table
        given = dict(zip(ranks[named].tolist(), rates[named].tolist(), strict=True))
        _agree(f"the {what} of table {tables.names[table]!r}", given)
    return common


def _unite(kind: Kind, changes: list[Change], schema: Schema) -> Change:
    """An assignment or a removal, which names one table."""
    by_table: dict[str, list[TableChange]] = {}
    for change in changes:
        for name, part in split_tables(change, schema).items():
            by_table.setdefault(name, []).append(part)
    united = {name: _unite_table(name, parts) for name, parts in sorted(by_table.items())}
    return join_tables(kind, united, schema)


def _unite_table(name: str, parts: list[TableChange]) -> TableChange:
    """Trainers may repeat each other, as they do when all run the same line."""
    if len({part.state is None for part in parts}) > 1:
        raise InvalidInput(f"table {name!r}: only some trainers pass state; pass it on all or none")
    every = TableChange.end_to_end(parts)
    batch = batch_of_ids(every.ids)
    firsts, inverse = batch.first_sources(), batch.native.inverse
    for rows in (every.values, every.state):
        if rows is None or firsts.size == inverse.size:
            continue
        if (differs := (rows != rows[firsts[inverse]]).any(axis=1)).any():
            raise InvalidInput(
                f"table {name!r}: trainers assign different rows to ID "
                f"{every.ids[differs.argmax()]}; let one rank pass it"
            )
    values, state = (None if rows is None else rows[firsts] for rows in (every.values, every.state))
    return TableChange(every.ids[firsts], values, state=state)


def squares_by_bucket(
    share: Share, values: Rows, names: Sequence[str], buckets: range
) -> list[float]:
    """Each bucket's sum of squared gradients. The tables are added in the order of their names."""
    order = np.array(sorted(range(len(names)), key=names.__getitem__), np.int32)
    squares: list[float] = share.squares(values.flat(), order, buckets.start, buckets.stop).tolist()
    return squares
