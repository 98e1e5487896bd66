"""Makes one step of the trainers' parts. The order of their arrival plays no role."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from zch.core.batch import Batch, Gradients, squares_by_bucket
from zch.core.native import core
from zch.core.routing import BUCKETS
from zch.errors import InvalidInput
from zch.shard.interface import Change, Kind, Step, TrainerRank


def merge_parts(parts: Sequence[Step]) -> Step:
    """`parts` are valid, and in rank order."""
    for part in parts:
        if part.refusal:
            raise InvalidInput(f"trainer {part.seat.rank} was refused, so all are: {part.refusal}")
    if len(parts) == 1:
        return parts[0]
    _agree("the call", {part.seat.rank: part.kind.name.lower() for part in parts})
    _agree("the clock", {part.seat.rank: part.clock for part in parts})
    changes = {}
    for name in sorted({name for part in parts for name in part.changes}):
        by_rank = {part.seat.rank: part.changes[name] for part in parts if name in part.changes}
        _agree(f"the lr of table {name!r}", {r: c.lr for r, c in by_rank.items()})
        _agree(f"the momentum of table {name!r}", {r: c.momentum for r, c in by_rank.items()})
        if parts[0].kind == Kind.UPDATE:
            changes[name] = _average(name, list(by_rank.values()), len(parts))
        else:
            changes[name] = _unite(name, list(by_rank.values()))
    return dataclasses.replace(parts[0], changes=changes, seat=TrainerRank())


def _agree(what: str, by_rank: dict[int, object]) -> None:
    (first_rank, first), *others = by_rank.items()
    for rank, value in others:
        if value != first:
            raise InvalidInput(
                f"trainers disagree on {what}: rank {first_rank} has {first} and rank {rank} has "
                f"{value}; give all the same"
            )


def _average(name: str, changes: list[Change], trainers: int) -> Change:
    total = Gradients.merged(
        [
            (c.ids, c.counts, c.values)
            for c in changes
            if c.counts is not None and c.values is not None
        ]
    )
    if not total.finite:
        raise InvalidInput(
            f"table {name!r}: the trainers' gradients overflow when summed; clip them"
        )
    core.divide(total.values, trainers)
    return dataclasses.replace(changes[0], ids=total.ids, values=total.values, counts=total.counts)


def _unite(name: str, changes: list[Change]) -> Change:
    """Trainers may repeat each other, as they do when all run the same line."""
    given = [change for change in changes if change.ids.size] or changes[:1]
    if len({change.state is None for change in given}) > 1:
        raise InvalidInput(f"table {name!r}: only some trainers pass state; pass it on all or none")
    joined = join_changes(given)
    batch = Batch(joined.ids)
    united = joined[batch.first_positions()]
    for every, kept in ((joined.values, united.values), (joined.state, united.state)):
        if every is None or kept is None or batch.ids.size == joined.ids.size:
            continue
        if (differs := (every != kept[batch.inverse]).any(axis=1)).any():
            raise InvalidInput(
                f"table {name!r}: trainers assign different rows to ID "
                f"{joined.ids[differs.argmax()]}; let one rank pass it"
            )
    return united


def join_changes(changes: Sequence[Change]) -> Change:
    """The changes end to end. They have the same arrays, of the same widths."""
    if len(changes) == 1:
        return changes[0]
    arrays = {
        field: np.concatenate([getattr(change, field) for change in changes])
        for field in ("ids", "values", "counts", "state")
        if getattr(changes[0], field) is not None
    }
    return dataclasses.replace(changes[0], **arrays)  # type: ignore[arg-type]


def measure(changes: Iterable[Change], buckets: range) -> list[float]:
    """Each bucket's sum of squared gradients."""
    squares = np.zeros(BUCKETS)
    for change in changes:
        if change.values is not None:
            squares += squares_by_bucket(change.ids, change.values)
    return [float(value) for value in squares[buckets.start : buckets.stop]]
