"""Finds IDs on a GPU, for an index whose buckets each have their own run of slots."""

import numpy as np
import torch

from zch.core.native import core
from zch.engine.cuda.gpu import Gpu
from zch.engine.cuda.tables import GpuTables
from zch.engine.tensor.copies import Download

_ONLY_TABLE = np.zeros(1, np.int64)


class SlotFinder:
    """An index can have one. No one may change the index during a call."""

    def __init__(
        self, gpu: Gpu, index: core.TableIndex, first_bucket: int, slots_per_bucket: int
    ) -> None:
        self.gpu, self._buckets = gpu, (first_bucket, slots_per_bucket)
        with gpu.turn():
            self._tables, self._unknown = GpuTables(gpu, index), gpu.full(1, 0, torch.int64)
            self._tables.add([0], [0], [False])  # The rows are the caller's.
            self._tables.reserve(_ONLY_TABLE, np.array([index.slot_end()]))
        index.list_changed_slots()

    def find(self, ids: torch.Tensor, counting: bool) -> torch.Tensor:
        """For contiguous int64 IDs. An unknown one gets its bucket's last slot."""
        gpu, count = self.gpu, ids.numel()
        with gpu.turn():
            self._tables.follow_index()
            view, slots = gpu.upload(self._tables.views(_ONLY_TABLE).lines), torch.empty_like(ids)
            unknown = self._unknown if counting else None
            gpu.run("find_aligned", count, view, *self._buckets, ids, count, slots, unknown)
        return slots

    def take_unknown(self) -> int:
        """How many unknown IDs it has counted since the last call. It waits for the GPU."""
        with self.gpu.turn():
            zero = self.gpu.full(1, 0, torch.int64)
            copy, self._unknown = Download(self._unknown), zero
        return int(copy.arrays()[0][0])
