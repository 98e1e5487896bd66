"""Makes one step of the trainers' parts. The order of their arrival plays no role."""

import contextlib
import operator
import threading
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from zch.core.batch import Share, batch_of_ids, check_batch_size
from zch.core.change import Change, Kind, TableChange, join_tables, split_tables
from zch.core.native import core
from zch.core.rows import HostRows, Rows
from zch.core.schema import Schema
from zch.errors import InvalidInput
from zch.shard.interface import Step, TrainerRank


class Averager(Protocol):
    def averaged(self, parts: Sequence[Step], schema: Schema) -> Change:
        """Each ID's gradients, added in the parts' order, and divided by the number of parts."""


class Merge:
    """Adds up the parts of an update as they come, but in rank order. Any thread may call it."""

    def __init__(self) -> None:
        self._offered: dict[int, Step] = {}
        self._adding = threading.Lock()
        self._begin()

    def _begin(self) -> None:
        self._sums = core.UpdateMerger()
        self._added: list[Step] = []

    def offer(self, part: Step) -> int | None:
        """Returns the floats that `advance` can now add, if it has anything to do."""
        if part.kind == Kind.UPDATE and not part.refusal:
            self._offered[part.trainer.rank] = part
        ready = self._ready()
        return sum(part.change.share.floats for part in ready) if ready else None

    def _ready(self) -> list[Step]:
        ready: list[Step] = []
        first = len(self._added)
        while (part := self._offered.get(first + len(ready))) is not None:
            ready.append(part)
        return ready

    def advance(self) -> None:
        """It only gets ahead with the work, so it neither waits nor fails."""
        if self._adding.acquire(blocking=False):
            try:
                with contextlib.suppress(InvalidInput, MemoryError):
                    while ready := self._ready():
                        self._add(ready)
            finally:
                self._adding.release()

    def _add(self, parts: Sequence[Step]) -> None:
        try:
            for part in parts:
                share, values, counts, lr, momentum, *_ = part.change
                assert not (values is None or counts is None or lr is None or momentum is None)
                self._sums.add(share, values, counts, lr, momentum)
                self._added.append(part)
        except BaseException as error:
            self._begin()
            if isinstance(error, ValueError):
                raise InvalidInput(f"{error}; connect again") from None
            raise

    def averaged(self, parts: Sequence[Step], schema: Schema) -> Change:
        """Of these parts, whatever was offered: a trainer may have sent another since."""
        check_batch_size(sum(part.change.share.size for part in parts))
        with self._adding:
            if not all(map(operator.is_, self._added, parts)):
                self._begin()
            self._add(parts[len(self._added) :])
            if (disputed := self._sums.disputed) is not None:
                agree_on_rates(parts, disputed, schema)
            share, gradients, counts, lr, momentum, overflowed = self._sums.averaged()
        if overflowed is not None:
            raise overflowed_together(schema.by_number[overflowed].name)
        return Change(share, HostRows(gradients), counts, lr, momentum)


def overflowed_together(table: str) -> InvalidInput:
    return InvalidInput(f"table {table!r}: the trainers' gradients overflow when summed; clip them")


def merge_parts(parts: Sequence[Step], schema: Schema, begun: Averager | None = None) -> Step:
    """`parts` are valid, and in rank order."""
    for rank, part in enumerate(parts):
        if part.refusal:
            raise InvalidInput(f"trainer {rank} was refused, so all are: {part.refusal}")
    if len(parts) == 1:
        return parts[0]
    _agree("the call", {rank: part.kind.name.lower() for rank, part in enumerate(parts)})
    _agree("the clock", {rank: part.clock for rank, part in enumerate(parts)})
    if (kind := parts[0].kind) == Kind.UPDATE:
        change = (begun or Merge()).averaged(parts, schema)
    else:
        change = _unite(kind, [part.change for part in parts], schema)
    return parts[0]._replace(change=change, trainer=TrainerRank())


def _agree(what: str, by_rank: dict[int, object]) -> None:
    (first_rank, first), *others = by_rank.items()
    for rank, value in others:
        if value != first:
            raise InvalidInput(
                f"trainers disagree on {what}: rank {first_rank} has {first} and rank {rank} has "
                f"{value}; give all the same"
            )


def agree_on_rates(parts: Sequence[Step], table: int, schema: Schema) -> None:
    for what in ("lr", "momentum"):
        given: dict[int, object] = {
            rank: float(getattr(part.change, what)[at])
            for rank, part in enumerate(parts)
            for at in np.flatnonzero(part.change.share.tables == np.uint64(table))
        }
        _agree(f"the {what} of table {schema.by_number[table].name!r}", given)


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


def squares_of(change: Change, schema: Schema, buckets: range) -> list[float]:
    """`squares_by_bucket` for all trainers' merged gradients."""
    if change.values is None:
        return [0.0] * len(buckets)
    names = [table.name for table in schema.select_numbers(change.share.tables).by_feature]
    return squares_by_bucket(change.share, change.values, names, buckets)


def squares_by_bucket(
    share: Share, values: Rows, names: Sequence[str], buckets: range
) -> list[float]:
    """Each bucket's sum of squared gradients. The tables are added in the order of their names."""
    order = np.array(sorted(range(len(names)), key=names.__getitem__), np.int32)
    squares: list[float] = share.squares(values.flat(), order, buckets.start, buckets.stop).tolist()
    return squares
