"""What a worker whose rows spill asks of its disk, or beside a GPU of the bus."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zch.core.declarations import row_bytes
from zch.core.native import core
from zch.tools.plan import costs
from zch.tools.plan.demand import Demand

# A world size is not recommended with less of its rows in memory.
LEAST_CACHED_SHARE = 0.1

_SECTOR_BYTES = 512
_ZIPF_EXPONENT = 1.05
_RANK_GROUPS = 400


class Spill(NamedTuple):
    """Of the fullest worker. The `worst` figures are for IDs that are all equally likely."""

    spilled_bytes: int
    cached_share: float
    hit_rate: float
    transfers_per_step: int
    worst_transfers_per_step: int


def spill_of(
    demands: Sequence[Demand], world_size: int, trainers: int, cache_bytes: int, to_disk: bool
) -> Spill:
    held = [(d, costs.fullest_size(d, world_size).rows) for d in demands if d.size.rows]
    total = sum(rows * row_bytes(demand.table) for demand, rows in held)
    share = min(1.0, max(0, cache_bytes) / max(1, total))
    size = asked = missed = transfers = worst = 0.0
    for demand, rows in held:
        width = row_bytes(demand.table)
        size += core.spilled_size(rows, width, _SECTOR_BYTES) if to_disk else rows * width
        # A row that was missed is read, and later written. To write part of a sector takes a read.
        each = 2 + (to_disk and core.spilled_size(2, width, _SECTOR_BYTES) == _SECTOR_BYTES)
        per_step = min(demand.size.rows, demand.ids_per_step)
        ids, misses = _skewed_step(demand.size.rows, per_step, trainers, share)
        asked, missed = asked + ids, missed + misses
        transfers += each * misses / world_size
        worst += each * min(demand.size.rows, trainers * per_step) * (1 - share) / world_size
    hit_rate = 1 - missed / asked if asked else 1.0
    return Spill(round(size), share, hit_rate, round(transfers), round(worst))


def _skewed_step(rows: int, per_trainer: int, trainers: int, share: float) -> tuple[float, float]:
    """A step's distinct IDs under Zipf's law, and those of them outside the hottest `share`."""
    edges = np.unique(np.geomspace(1, rows + 1, _RANK_GROUPS).round())
    sizes, ranks = np.diff(edges), np.sqrt(edges[:-1] * (edges[1:] - 1))
    weights = ranks**-_ZIPF_EXPONENT
    # By bisection, how much one trainer must draw to see so many distinct IDs.
    low, high = 1e-3, 1e20
    for _ in range(40):
        draws = (low * high) ** 0.5
        is_enough = (sizes * -np.expm1(-draws * weights)).sum() >= per_trainer
        low, high = (low, draws) if is_enough else (draws, high)
    seen = sizes * -np.expm1(-trainers * draws * weights)
    cold = np.clip((edges[1:] - 1 - share * rows) / sizes, 0, 1)
    return float(seen.sum()), float((seen * cold).sum())
