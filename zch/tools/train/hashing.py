"""The hashing trick, with as many rows as zch used."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from zch.core.native import Int64s
from zch.tools.logs.events import Events
from zch.tools.plan.distinct import DistinctCounter
from zch.torchrec.mixing import mix


class Collisions(NamedTuple):
    ids: int
    sharing: int  # Those whose row another ID has too.

    @property
    def share(self) -> float:
        return self.sharing / max(1, self.ids)


class Hashing:
    def __init__(self, rows: Mapping[str, int]) -> None:
        self._rows = {column: max(1, count) for column, count in rows.items()}

    def __call__(self, column: str, ids: Int64s) -> Int64s:
        mixed = mix(torch.from_numpy(ids)).numpy().view(np.uint64)
        return (mixed % np.uint64(self._rows[column])).astype(np.int64)

    def collisions(self, log: Iterable[Events], one_row_each: bool) -> dict[str, Collisions]:
        """Among all IDs in `log`: hashing also takes those that zch evicted or never admitted.

        With `one_row_each` there are none such, so the IDs need not be counted.
        """
        extremes = np.iinfo(np.int64)
        lowest = {column: np.full(rows, extremes.max) for column, rows in self._rows.items()}
        highest = {column: np.full(rows, extremes.min) for column, rows in self._rows.items()}
        counters = {column: DistinctCounter() for column in self._rows}
        for events in log:
            for column in self._rows:
                ids = events.ids[column].values
                rows = self(column, ids)
                np.minimum.at(lowest[column], rows, ids)
                np.maximum.at(highest[column], rows, ids)
                if not one_row_each:
                    counters[column].add(ids)
        found = {}
        for column, rows_of_zch in self._rows.items():
            alone = int(np.count_nonzero(lowest[column] == highest[column]))
            used = int(np.count_nonzero(lowest[column] <= highest[column]))
            count = rows_of_zch if one_row_each and used else max(used, counters[column].count())
            found[column] = Collisions(count, count - alone)
        return found
