"""Tables and their sizes, counted in a checkpoint or a log."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from zch.checkpoint.reader import open_checkpoint
from zch.errors import InvalidInput
from zch.native import Int64s
from zch.records import Size
from zch.tables import Optimizer, Table
from zch.workloads.logs.events import Events, IdLists
from zch.workloads.plan.demand import Demand
from zch.workloads.plan.distinct import DistinctCounter, sorted_distinct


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
    log: Iterable[Events], dim: int, optimizer: Optimizer, batch_size: int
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
            Table(name, dim, optimizer=optimizer),
            column.in_all.count(),
            column.per_batch(),
            estimated=not column.in_all.is_exact,
        )
        for name, column in columns.items()
    ]


class _Column:
    """Batches run on across the pieces in which the log is read."""

    def __init__(self, batch_size: int) -> None:
        self.in_all = DistinctCounter()
        self._batch_size = batch_size
        self._open: list[Int64s] = []
        self._open_rows = self._batches = self._in_batches = 0

    def add(self, lists: IdLists) -> None:
        self.in_all.add(lists.values)
        size = self._batch_size
        ends = np.cumsum(lists.lengths)[size - self._open_rows - 1 :: size]
        *closing, rest = np.split(lists.values, ends)
        for ids in closing:
            self._open.append(ids)
            self._in_batches += self._distinct_in_open()
            self._batches += 1
            self._open = []
        self._open.append(rest)
        self._open_rows = (self._open_rows + len(lists.lengths)) % size

    def per_batch(self) -> int:
        """The mean of the distinct IDs in whole batches, if there are any."""
        return -(-self._in_batches // self._batches) if self._batches else self._distinct_in_open()

    def _distinct_in_open(self) -> int:
        return len(sorted_distinct(np.concatenate(self._open)))
