"""The slots and maps of a shard's tables on a GPU. csrc/cuda/table.hpp draws their memory.

The host's index is the authority. It lists the slots that change, and `follow_index` sends those.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from zch.core.native import Int64s, core
from zch.engine.cuda import structs
from zch.engine.cuda.gpu import Gpu, Pinned

EXTENT_ENDS = core.extent_ends()
MOST_CHANGES_AT_ONCE = 2**20

_EXTENT_SLOTS = np.diff(EXTENT_ENDS, prepend=0)
_NO_CHANGES = structs.lines(structs.SLOT_CHANGE, 0)


class Views(NamedTuple):
    lines: structs.Lines  # Of TABLE_VIEW. They are good until a table grows or shrinks.
    directory: torch.Tensor  # They point into it.


class GpuTables:
    """Tables go by their ordinals. The caller has the GPU's turn.

    Each call that allocates may raise MemoryError, and then loses nothing.
    """

    def __init__(
        self, gpu: Gpu, index: core.ShardIndex | core.TableIndex, spills: bool = False
    ) -> None:
        """If it `spills`, the rows are in pinned memory on the host."""
        self._gpu, self._index, self._spills = gpu, index, spills
        self._extents: list[list[torch.Tensor]] = []
        self._pinned: list[
            list[Pinned]
        ] = []  # By extent. Those that were added together share one.
        self._cells: list[torch.Tensor] = []
        self._lines = structs.lines(structs.TABLE_VIEW, 0)
        # Per table, its extents' addresses, and then those on the host, if any. The copy on the GPU
        # is None while it is out of date.
        self._addresses = np.zeros((0, EXTENT_ENDS.size * (1 + spills)), np.int64)
        self._directory: torch.Tensor | None = None
        # Per table: how many cells are taken, at most; and whether its map must be rebuilt.
        self._taken_cells, self._is_stale = np.zeros(0, np.int64), np.zeros(0, bool)
        self._unsent = _NO_CHANGES
        weakref.finalize(self, gpu.release, self._extents, self._cells).atexit = False

    def __len__(self) -> int:
        return self._lines.size

    @property
    def capacities(self) -> Int64s:
        return self._lines["capacity"]

    @property
    def row_words(self) -> Int64s:
        """By table: of a row's weights and optimizer state."""
        dims, lines = self._lines["dim"], self._lines
        words: Int64s = np.where(lines["is_bfloat16"], (dims + 1) // 2, dims) + lines["state_dim"]
        return words

    def add(
        self, dims: Sequence[int], state_dims: Sequence[int], are_bfloat16: Sequence[bool]
    ) -> None:
        count = len(dims)
        new = structs.lines(structs.TABLE_VIEW, count, dim=dims, state_dim=state_dims)
        new["is_bfloat16"], new["secret"] = are_bfloat16, self._gpu.secret
        cells = [self._gpu.empty(0, torch.int32)] * count
        self._lines, self._addresses, self._taken_cells, self._is_stale, self._directory = (
            np.concatenate([self._lines, new]),
            np.pad(self._addresses, ((0, count), (0, 0))),
            np.pad(self._taken_cells, (0, count)),
            np.pad(self._is_stale, (0, count)),
            None,
        )
        self._extents += [[] for _ in dims]
        self._pinned += [[] for _ in dims]
        self._cells += cells

    def set_frames(self, table: int, frames: int, owners: int, count: int) -> None:
        """The first two are addresses."""
        line = self._lines[table]
        line["frames"], line["owners"], line["frame_count"] = frames, owners, count

    def views(self, ordinals: Int64s) -> Views:
        """An ordinal of -1 gives an empty table."""
        if self._directory is None:
            self._directory = self._gpu.upload(self._addresses)
            starts = self._addresses.strides[0] * np.arange(len(self))
            self._lines["extents"] = self._directory.data_ptr() + starts
            if self._spills:
                self._lines["host_extents"] = self._lines["extents"] + 8 * EXTENT_ENDS.size
        self._gpu.keep([self._directory])
        lines, known = structs.lines(structs.TABLE_VIEW, ordinals.size), ordinals >= 0
        lines[known] = self._lines[ordinals[known]]
        return Views(lines, self._directory)

    def reserve(self, ordinals: Int64s, slot_ends: Int64s) -> None:
        if (growing := np.flatnonzero(slot_ends > self.capacities[ordinals])).size:
            row_bytes = 4 * self.row_words
            for table, slot_end in zip(ordinals[growing], slot_ends[growing], strict=True):
                self._grow(table, _extents_for(slot_end), int(row_bytes[table]))

    def _grow(self, table: int, count: int, row_bytes: int) -> None:
        line, extents = self._lines[table], self._extents[table]
        slots = _EXTENT_SLOTS[len(extents) : count]
        sizes = slots * (core.SLOT_ID_BYTES + (0 if self._spills else row_bytes))
        new = [self._gpu.empty(size, torch.uint8) for size in sizes.tolist()]
        pinned = self._gpu.pinned(int(slots.sum()) * row_bytes) if self._spills else None
        self._replace_map(table, int(EXTENT_ENDS[count - 1]))
        if pinned is not None:
            on_host = self._addresses[table, EXTENT_ENDS.size :]
            on_host[len(extents) : count] = pinned.address + row_bytes * structs.firsts(slots)
            self._pinned[table] += [pinned] * len(new)
        self._addresses[table, len(extents) : count] = [extent.data_ptr() for extent in new]
        extents += new
        line["capacity"], self._directory = EXTENT_ENDS[count - 1], None

    def shrink(self, table: int, slot_end: int) -> None:
        count, extents = _extents_for(slot_end), self._extents[table]
        if count < len(extents):
            capacity = self._lines["capacity"][table] = int(_EXTENT_SLOTS[:count].sum())
            self._is_stale[table] = True  # Its cells may name slots that are gone.
            self._gpu.keep(extents[count:])
            del extents[count:], self._pinned[table][count:]
            self._replace_map(table, capacity)

    def _replace_map(self, table: int, capacity: int) -> None:
        cells, line = (
            self._gpu.empty(core.CELLS_PER_SLOT * capacity, torch.int32),
            self._lines[table],
        )
        self._gpu.keep([self._cells[table]])
        self._cells[table], self._is_stale[table] = cells, True
        line["cells"], line["cell_count"] = cells.data_ptr(), len(cells)

    def follow_index(self) -> None:
        """After this, the maps find just what the index does."""
        while self._unsent.size or (count := core.changed_slots(self._index)):
            if not self._unsent.size:
                room = np.empty(min(count, MOST_CHANGES_AT_ONCE), structs.SLOT_CHANGE)
                self._unsent = room[: core.take_changed_slots(self._index, room.view(np.int64))]
            self._send(self._unsent)
            self._unsent = _NO_CHANGES
        if (stale := np.flatnonzero(self._is_stale)).size:
            self._rebuild(stale)

    def _send(self, changes: structs.Lines) -> None:
        # Each table's changes lie together.
        starts = np.flatnonzero(np.diff(changes["table"], prepend=-1))
        tables, placed = changes["table"][starts], changes.copy()
        placed["table"] = np.arange(tables.size).repeat(np.diff(starts, append=changes.size))
        self._taken_cells[tables] += np.add.reduceat(changes["in_use"], starts)
        views = self.views(tables).lines
        self._is_stale[tables] |= 4 * self._taken_cells[tables] > 3 * views["cell_count"]
        views["cell_count"][self._is_stale[tables]] = 0
        gpu = self._gpu
        gpu.run("change_slots", placed.size, gpu.upload(views), gpu.upload(placed), placed.size)

    def _rebuild(self, tables: Int64s) -> None:
        gpu, views = self._gpu, self.views(tables).lines
        slot_ends, on_gpu = core.slot_ends(self._index, tables), gpu.upload(views)
        for kernel, threads in (("clear_maps", views["cell_count"]), ("fill_maps", slot_ends)):
            firsts = np.append(0, threads.cumsum())
            gpu.run(kernel, int(firsts[-1]), on_gpu, gpu.upload(firsts), tables.size)
        self._taken_cells[tables], self._is_stale[tables] = slot_ends, False


def _extents_for(slot_end: int) -> int:
    return int(EXTENT_ENDS.searchsorted(slot_end)) + 1 if slot_end else 0
