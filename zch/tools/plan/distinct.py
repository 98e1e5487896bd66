"""Counts distinct IDs in bounded memory, by keeping their lowest hashes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from zch.core.native import Int64s

# 2 MiB. Up to so many IDs the count is exact; beyond, its standard error is 1 / √KEPT, or 0.2%.
KEPT = 2**18


class DistinctCounter:
    def __init__(self) -> None:
        self.is_exact = True
        self._lowest: NDArray[np.uint64] = np.empty(0, np.uint64)

    def add(self, ids: Int64s) -> None:
        hashes = _scrambled(ids)
        if not self.is_exact:
            hashes = hashes[hashes < self._lowest[-1]]
        merged = sorted_distinct(np.concatenate([self._lowest, hashes]))
        self.is_exact &= merged.size <= KEPT
        self._lowest = merged[:KEPT].copy()

    def count(self) -> int:
        if self.is_exact:
            return self._lowest.size
        return max(KEPT + 1, (KEPT - 1) * 2**64 // int(self._lowest[-1]))


def sorted_distinct(values: NDArray[Any]) -> NDArray[Any]:
    """Newer versions of np.unique hash, which is many times slower on wide integers."""
    values = np.sort(values)
    return values.compress(np.append(True, values[1:] != values[:-1])[: values.size])


def _scrambled(ids: Int64s) -> NDArray[np.uint64]:
    """MurmurHash3's finaliser. It is one to one, so no two IDs count as one."""
    hashes = ids.astype(np.uint64)
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        hashes ^= hashes >> np.uint64(33)
        hashes *= np.uint64(multiplier)
    return hashes ^ (hashes >> np.uint64(33))
