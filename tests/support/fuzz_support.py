"""Seeded rounds, the invariants that every input must keep, and the store that inputs start from.

ZCH_FUZZ_ROUNDS is the number of rounds per case. Round N is drawn from ZCH_FUZZ_SEED + N alone, so
a failure can be replayed by itself.
"""

import contextlib
import os
import random
import tracemalloc

import numpy as np

import zch
from zch.core.routing import buckets_of

ROUNDS = int(os.environ.get("ZCH_FUZZ_ROUNDS") or 12)
SEED = int(os.environ.get("ZCH_FUZZ_SEED") or 0)
# Inputs are far smaller, but a lookup in a table of the greatest dim returns a few MiB.
MOST_BYTES = 32 * 2**20

TABLES = [
    zch.Table("plain", 3),
    zch.Table("adam", 2, optimizer=zch.optim.Adam(), min_count=2, ttl=3),
    zch.Table("full", 1, optimizer=zch.optim.SGD(), capacity=2, eviction="lfu"),
]
# Crowded into three buckets of rank 0 of 2, so that table "full" evicts.
_CANDIDATES = np.arange(-4000, 4000)
IDS = _CANDIDATES[buckets_of(_CANDIDATES) < 3]


def trained_store(chain=None, world_size=2):
    """`chain` gets a base and two deltas."""
    store = zch.Store(TABLES, world_size=world_size, seed=7)
    for step in range(3):
        ids = np.append(IDS[step::2][: 5 + step], [1, -1, 2**63 - 1, -(2**63)])
        ids = ids[np.unique(buckets_of(ids), return_index=True)[1]] if step else ids[::2]
        store.update({t.name: (ids, np.full((ids.size, t.dim), 0.5, np.float32)) for t in TABLES})
        if chain is not None:
            store.remove("plain", ids[:2])
            store.save(chain, delta=True)
    return store


def run_rounds(case, play):
    """`play` takes the round's random generator."""
    for seed in range(SEED, SEED + ROUNDS):
        try:
            play(random.Random(f"{case} {seed}"))
        except BaseException as error:
            error.add_note(f"Replay this test with ZCH_FUZZ_SEED={seed} ZCH_FUZZ_ROUNDS=1")
            raise


@contextlib.contextmanager
def bounded_memory():
    """Counts what Python and NumPy ask for, touched or not."""
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < MOST_BYTES, f"a small input took {peak:,} bytes"


def refusal_of(call, *arguments):
    """The error of a clean refusal, or None after a success. All else fails the test."""
    with bounded_memory():
        try:
            call(*arguments)
        except zch.OutOfMemory:
            raise  # For inputs this small, it means that a huge allocation was tried.
        except zch.ZchError as error:
            assert " " in str(error).strip(), f"{error!r} explains nothing"
            return error
    return None
