"""IDs to visible slots, for a table that the caller owns. Each bucket has its own run of slots."""

import threading
from typing import Any, NamedTuple

import numpy as np
import torch

from zch import checks, limits, tensors
from zch.core import native
from zch.core.ids import as_ids
from zch.core.native import Int32s, Int64s, core
from zch.core.routing import BUCKETS, bucket_quota
from zch.engine.cuda.slot_finder import SlotFinder
from zch.engine.records import read_records
from zch.engine.tensor.copies import Download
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
    """Slots count from the first bucket's. The caller locks: only finds and `read` may overlap."""

    def __init__(self, buckets: range, slots_per_bucket: int, eviction: Eviction) -> None:
        native.configure()
        self.size = len(buckets) * slots_per_bucket
        policy = core.Policy(slots_per_bucket - 1, core.Eviction[eviction or "none"], None, 1, True)
        self._index, self._step = core.TableIndex(buckets.start, len(buckets), policy), 0
        self._usable = self.size - len(buckets)
        self._buckets, self._slots_per_bucket = buckets, slots_per_bucket
        self._finder: SlotFinder | None = None
        self._making_finder = threading.Lock()

    @property
    def free(self) -> int:
        return self._usable - self._index.size(False)

    def find(self, ids: Int64s, out: Int64s) -> int:
        """For IDs of these buckets. Returns how many were unknown, and got a last slot."""
        return self._index.find_aligned(ids, out)

    def find_on_gpu(self, ids: Any, counting: bool = False) -> torch.Tensor | None:
        """`find` with no wait, if the IDs are on the first GPU that asked, and that has room.

        An ID of another bucket gets a slot below 0, or from `size` on.
        """
        if (gpu := tensors.gpu_of([ids])) is None:
            return None
        try:
            with self._making_finder:
                if self._finder is None:
                    first = self._buckets.start
                    self._finder = SlotFinder(gpu, self._index, first, self._slots_per_bucket)
            if self._finder.gpu is gpu:
                return self._finder.find(ids.to(torch.int64).contiguous(), counting)
        except MemoryError:
            pass
        return None

    def take_unknown_on_gpu(self) -> int:
        return 0 if self._finder is None else self._finder.take_unknown()

    def bring_to_host(self, ids: Any) -> tuple[Int64s, Int32s | None]:
        """For `admit`: the IDs, and if their GPU could find them, their slots or -1."""
        if (slots := self.find_on_gpu(ids)) is None:
            return as_ids(ids), None
        is_last = slots % self._slots_per_bucket == self._slots_per_bucket - 1
        found = slots.masked_fill(is_last, -1).to(torch.int32).flatten()
        on_host, found_on_host = Download(ids, found).arrays()
        return as_ids(on_host), found_on_host

    def admit(self, ids: Int64s, out: Int64s, found: Int32s | None = None) -> Admission:
        """One step, on flat IDs of these buckets. They may repeat."""
        self._step += 1
        index, rejected = self._index, self._index.rejected()
        plan = index.plan(ids, self._step, self._step, False, found)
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
