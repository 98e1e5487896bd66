"""The hashing trick, with as many rows as zch used."""

from collections.abc import Mapping

import numpy as np
import torch

from zch.native import Int64s
from zch.routing import BUCKETS
from zch.store.store import Store
from zch.torchrec.mixing import mix

_IDS_PER_EXPORT = 2**18


class Hashing:
    def __init__(self, rows: Mapping[str, int]) -> None:
        self._rows = {column: max(1, count) for column, count in rows.items()}

    def __call__(self, column: str, ids: Int64s) -> Int64s:
        mixed = mix(torch.from_numpy(ids)).numpy().view(np.uint64)
        return (mixed % np.uint64(self._rows[column])).astype(np.int64)

    def collisions(self, store: Store, column: str) -> int:
        """How many of the table's IDs would share their row with another."""
        owners = np.zeros(self._rows[column], np.int32)
        group = max(1, BUCKETS * _IDS_PER_EXPORT // owners.size)
        for start in range(0, BUCKETS, group):
            ids, _ = store.export(column, buckets=range(start, min(start + group, BUCKETS)))
            np.add.at(owners, self(column, ids.numpy()), 1)
        return int(owners[owners > 1].sum())
