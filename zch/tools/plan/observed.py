"""Tables and their sizes, counted in a checkpoint or a log."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from zch.checkpoint.reader import open_checkpoint
from zch.core.records import Size
from zch.errors import InvalidInput
from zch.tables import Dtype, Optimizer, Table
from zch.tools.logs.events import Events, IdLists
from zch.tools.plan.demand import Demand
from zch.tools.plan.distinct import DistinctCounter, sorted_distinct


def from_checkpoint(path: Path, batch_size: int) -> list[Demand]:
    with open_checkpoint(path) as checkpoint:
        checkpoint.check_sizes()
        tables, sizes = checkpoint.state.tables, checkpoint.sizes()
    if not tables:
        raise InvalidInput(f"{path} has no tables, so there is nothing to plan")
    demands = []
    for name, table in tables.items():
        rows, pending = sizes.get(name, Size(0, 0))
        demands.append(Demand(table, rows, min(batch_size, rows + pending), pending))
    return demands


def from_events(
    log: Iterable[Events], dim: int, optimizer: Optimizer, batch_size: int, dtype: Dtype = "float32"
) -> list[Demand]:
    """A table for each column of IDs."""
    columns: dict[str, _Column] = {}
    for events in log:
        for name, lists in events.ids.items():
            columns.setdefault(name, _Column(batch_size)).add(lists)
    if not columns:
        raise InvalidInput("the log has no rows, so there is nothing to plan")
    return [
        Demand(
            Table(name, dim, optimizer=optimizer, dtype=dtype),
            column.in_all.count(),
            column.per_batch(),
            estimated=not column.in_all.is_exact,
        )
        for name, column in columns.items()
    ]


class _Column:
    """A batch is of random rows, as trainers shuffle. Neighbouring rows share far more IDs."""

    def __init__(self, batch_size: int) -> None:
        self.in_all = DistinctCounter()
        self._batch_size = batch_size
        # Each row draws a key, and those with the lowest are the batch.
        self._random, self._keys = np.random.default_rng(0), np.empty(0)
        self._batch = IdLists(np.empty(0, np.int64), np.empty(0, np.int64))

    def add(self, lists: IdLists) -> None:
        self.in_all.add(lists.values)
        self._keys = np.append(self._keys, self._random.random(len(lists.lengths)))
        self._batch = IdLists(*map(np.concatenate, zip(self._batch, lists, strict=True)))
        if self._keys.size > self._batch_size:
            kept = np.argpartition(self._keys, self._batch_size)[: self._batch_size]
            self._keys, self._batch = self._keys[kept], self._batch.take(kept)

    def per_batch(self) -> int:
        return len(sorted_distinct(self._batch.values))
