"""IDs to visible slots, for a table that the caller owns. Each bucket has its own run of slots."""

from typing import NamedTuple

import numpy as np

from zch import checks, limits
from zch.core import native
from zch.core.native import Int64s, core
from zch.core.routing import BUCKETS, bucket_quota
from zch.engine.records import read_records
from zch.tables import Eviction

_MAX_CAPACITY = 2_000_000_000  # Its slots stay below 2**31.
_TOOK_VICTIM_SLOT = 2


def slots_for(capacity: int) -> int:
    """So many slots are sure to fit `capacity` distinct IDs."""
    return BUCKETS * (bucket_quota(checks.integer("capacity", capacity, 1, _MAX_CAPACITY)) + 1)


class Admission(NamedTuple):
    evicted: Int64s  # The slots that changed owner.
    rejected: int  # So many distinct IDs found no room, and got their bucket's last slot.


class EvictedSlots:
    """Those that changed owner, until someone asks. No one may, so their memory is bounded."""

    def __init__(self) -> None:
        self._parts: list[Int64s] = []
        self._added = 0

    def add(self, slots: Int64s, of_slots: int) -> None:
        if slots.size:
            self._parts.append(slots)
            self._added += slots.size
            if self._added > of_slots:
                self._parts, self._added = [self.ascending()], 0

    def ascending(self) -> Int64s:
        return np.unique(np.concatenate([np.empty(0, np.int64), *self._parts]))


class SlotMap:
    """Slots count from the first bucket's. The caller locks: only `find` and `read` may overlap."""

    def __init__(self, buckets: range, slots_per_bucket: int, eviction: Eviction) -> None:
        native.configure()
        self.size = len(buckets) * slots_per_bucket
        policy = core.Policy(slots_per_bucket - 1, core.Eviction[eviction or "none"], None, 1, True)
        self._index, self._step = core.TableIndex(buckets.start, len(buckets), policy), 0
        self._usable = self.size - len(buckets)

    @property
    def free(self) -> int:
        return self._usable - self._index.size(False)

    def find(self, ids: Int64s, out: Int64s) -> int:
        """For IDs of these buckets. Returns how many were unknown, and got a last slot."""
        return self._index.find_aligned(ids, out)

    def admit(self, ids: Int64s, out: Int64s) -> Admission:
        """One step, on flat IDs of these buckets. They may repeat."""
        self._step += 1
        index, rejected = self._index, self._index.rejected()
        plan = index.plan(ids, self._step, self._step, False, None)
        index.reserve(plan)
        taken, outcomes = np.empty(ids.size, np.int32), np.empty(ids.size, np.uint8)
        index.commit(plan, None, taken, outcomes)
        if rejected := index.rejected() - rejected:
            self.find(ids, out)
        else:
            out[:] = taken
        return Admission(out[outcomes == _TOOK_VICTIM_SLOT], rejected)

    def read(self, slots: Int64s) -> tuple[Int64s, Int64s, Int64s]:
        """Their IDs, counts and last steps. A count of zero marks a free slot."""
        ids, usage = read_records(self._index, slots.astype(np.int32))
        return ids, usage[:, 0].copy(), usage[:, 1].copy()

    def load(self, ids: Int64s, counts: Int64s, last_steps: Int64s) -> None:
        """Into an empty map, what `read` gave for all slots. Raises ValueError if it cannot be."""
        self._index.load_aligned(ids, np.column_stack([counts, last_steps, last_steps]))
        # Only the order of steps matters, so the counter itself is no state.
        self._step = checks.integer("the last step", last_steps.max(), 0, limits.MAX_CLOCK // 2)
