"""Buckets, and which rank owns them."""

import functools
import math

import numpy as np

from zch import checks
from zch.core.native import Int64s, core
from zch.errors import InvalidInput

BUCKETS = 768
ALL_BUCKETS = range(BUCKETS)
WORLD_SIZES = tuple(size for size in range(1, BUCKETS + 1) if BUCKETS % size == 0)

_EARLY_OVERFLOW_CHANCE = 1e-6


def check_world_size(world_size: object) -> int:
    size = checks.integer("the world size", world_size, -(2**63), 2**63 - 1)
    if size not in WORLD_SIZES:
        nearest = [w for w in WORLD_SIZES if w < size][-1:]
        nearest += [w for w in WORLD_SIZES if w > size][:1]
        raise InvalidInput(
            f"world size {size} does not divide {BUCKETS}; use {' or '.join(map(str, nearest))}"
        )
    return size


def checked_buckets(buckets: object) -> range:
    if buckets is None:
        return ALL_BUCKETS
    if not (
        isinstance(buckets, range)
        and buckets.step == 1
        and 0 <= buckets.start <= buckets.stop <= BUCKETS
    ):
        raise InvalidInput(
            f"buckets must be a range(start, stop) within {BUCKETS}, not {checks.show(buckets)}"
        )
    return buckets


def buckets_of_rank(rank: int, world_size: int) -> range:
    share = BUCKETS // world_size
    return range(rank * share, (rank + 1) * share)


def overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def buckets_of(ids: Int64s) -> Int64s:
    buckets = np.empty(ids.shape, np.int64)
    core.buckets_of(np.ascontiguousarray(ids), buckets)
    return buckets


@functools.lru_cache(maxsize=1024)
def bucket_quota(capacity: int) -> int:
    """The least quota at which `capacity` IDs overflow some bucket less than once in a million.

    It sums the binomial tail from far above, and takes the union bound over the buckets. This
    uses libm, so a table stores its quota rather than computing it again.
    """
    n, p = capacity, 1 / BUCKETS
    quota = min(n, math.ceil(n * p + 9 * math.sqrt(n * p)) + 30)
    chance = math.exp(
        math.lgamma(n + 1)
        - math.lgamma(quota + 1)
        - math.lgamma(n - quota + 1)
        + quota * math.log(p)
        + (n - quota) * math.log1p(-p)
    )
    tail = 0.0
    while (tail := tail + chance) * BUCKETS < _EARLY_OVERFLOW_CHANCE:
        chance *= quota / (n - quota + 1) * (BUCKETS - 1)
        quota -= 1
    return quota
