"""With spill="host": the GPU's cache of rows. csrc/cuda/table.hpp draws its frames.

Kernels reach a row wherever it is, so a table may have any number of frames, or none.
"""

import contextlib
import weakref
from collections.abc import Callable

import numpy as np
import torch

from zch.core.native import Int64s, core
from zch.engine.cuda import structs
from zch.engine.cuda.gpu import Gpu
from zch.engine.cuda.tables import GpuTables
from zch.engine.records import CacheFigures
from zch.engine.tensor.copies import LaterUpload
from zch.limits import MAX_SLOTS

# To give a table another number of frames copies all of them, so it is done seldom. The frames
# leave a part of their room to the maps' growth, and a table that fits gets some to grow into.
_SHARE_OF_THE_ROOM, _FRAMES_PER_SLOT, _WORTH_A_COPY = 0.875, 2, 2


class Frames:
    """Tables go by their ordinals. The caller has the GPU's turn, and locks as for a step."""

    def __init__(self, gpu: Gpu, tables: GpuTables) -> None:
        self._gpu, self._tables, self._owners = gpu, tables, core.FrameOwners()
        self._memory: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Frames, and owners.
        self._fitted: object = None
        self.bytes = 0
        weakref.finalize(self, gpu.release, self._memory).atexit = False

    def fit(self, room: int) -> None:
        """Shares so many bytes among the tables. Where the GPU has less, a table does without."""
        capacities = self._tables.capacities
        if self._fitted == (asked := (room, capacities.tobytes())):
            return
        frame_bytes = 4 * self._tables.row_words + 4
        most = np.minimum(_FRAMES_PER_SLOT * capacities, MAX_SLOTS) * frame_bytes
        wanted = _equal_shares(int(_SHARE_OF_THE_ROOM * max(0, room)), most) // frame_bytes
        held = np.zeros_like(wanted)
        held[list(self._memory)] = [len(owners) for _, owners in self._memory.values()]
        counts = np.where(wanted >= _WORTH_A_COPY * held, wanted, held)
        if (counts * frame_bytes).sum() > room:
            counts = np.minimum(counts, wanted)
        changed = np.flatnonzero(counts != held).tolist()
        for table in changed:  # All first, so that the old and the new are never there together.
            self.empty(table)
        for table in changed:
            with contextlib.suppress(MemoryError, torch.OutOfMemoryError):
                self._fill(table, int(counts[table]), int(frame_bytes[table]) // 4 - 1)
        self._fitted = asked

    def empty_all(self) -> None:
        for table in list(self._memory):
            self.empty(table)

    def empty(self, table: int) -> None:
        if table in self._memory:
            self._run("empty_frames", self._line_of(table), self._memory[table])
            self._tables.set_frames(table, 0, 0, 0)
            self.bytes -= sum(part.nbytes for part in self._memory.pop(table))
        self._owners.resize(table, 0)
        self._fitted = None

    def _fill(self, table: int, count: int, words: int) -> None:
        """The table has its frames only once nothing more can fail."""
        memory = self._gpu.empty(count * words, torch.float32), self._gpu.empty(count, torch.int32)
        place, line = (memory[0].data_ptr(), memory[1].data_ptr(), count), self._line_of(table)
        line[["frames", "owners", "frame_count"]] = place
        self._run("fill_frames", line, memory)
        self._owners.resize(table, count)
        self._tables.set_frames(table, *place)
        self._memory[table] = memory
        self.bytes += sum(part.nbytes for part in memory)

    def _line_of(self, table: int) -> structs.Lines:
        return self._tables.views(np.array([table])).lines

    def _run(
        self, kernel: str, line: structs.Lines, memory: tuple[torch.Tensor, torch.Tensor]
    ) -> None:
        frames, owners = memory
        self._gpu.keep(memory)
        self._gpu.run_teams(kernel, len(owners), len(frames), self._gpu.upload(line))

    def stage(
        self, share: core.Share, plan: core.StepPlan, views: structs.Lines, slots: torch.Tensor
    ) -> Callable[[], None]:
        """The result runs after the commit, and gives frames to the rows that have earned them."""
        gpu, chosen = self._gpu, np.empty(share.size, np.uint8)
        takes = LaterUpload(share.size, torch.uint8, gpu.device)
        arguments = gpu.upload_layout(share.sizes, share.dims), gpu.upload(views), slots

        def launch() -> None:
            self._owners.admit(plan, chosen)
            takes.send(chosen)
            gpu.run_teams("take_frames", share.size, share.floats, *arguments, takes.tensor)

        return launch

    def figures(self, table: int, spilled_bytes: int) -> CacheFigures:
        cached_bytes = sum(part.nbytes for part in self._memory.get(table, ()))
        return CacheFigures(cached_bytes, spilled_bytes, *self._owners.uses(table))


def _equal_shares(total: int, most: Int64s) -> Int64s:
    """As equal as each one's `most` allows. A small table is asked as often as a large one."""
    ordered = np.sort(most)
    levels = (total - structs.firsts(ordered)) // np.arange(ordered.size, 0, -1)
    reached = np.flatnonzero(levels < ordered)
    return np.minimum(most, levels[reached[0]]) if reached.size else most
