"""The native engine on a GPU: the host's index decides, and our kernels do all work on rows."""

import contextlib
from collections.abc import Callable, Iterable

import numpy as np
import torch

from zch.core.batch import Share
from zch.core.change import Kind, split_tables
from zch.core.declarations import is_bfloat16, state_dim
from zch.core.native import Floats, Int32s, core
from zch.core.rows import Rows
from zch.engine.cuda import structs
from zch.engine.cuda.frames import Frames
from zch.engine.cuda.gpu import Gpu
from zch.engine.cuda.pooling import StoredRows, gather
from zch.engine.cuda.rows import GpuRows
from zch.engine.cuda.tables import GpuTables, Views
from zch.engine.engine import Announce, Engine, PreparedStep
from zch.engine.records import CacheFigures, TableRows
from zch.engine.tensor.copies import LaterUpload, tensor_of
from zch.tables import Table


class CudaEngine(Engine):
    """If it `spills`, the rows are in the host's memory, and `max_memory` has room for some."""

    def __init__(
        self, gpu: Gpu, buckets: range, max_memory: int | None = None, spills: bool = False
    ) -> None:
        home = core.RowHome.pinned if spills else core.RowHome.extents
        index = core.ShardIndex(buckets.start, len(buckets), core.RowFormat.training, home)
        super().__init__(index, buckets, str(gpu.device), max_memory)
        self._gpu, self._tables = gpu, GpuTables(gpu, index, spills)
        self._frames = Frames(gpu, self._tables) if spills else None
        self._limit = max_memory or 0  # For the frames. A journal's replay lifts `max_memory`.

    def backend_for(self, table: Table) -> str:
        return "native"

    def check_can_serve(self, tables: Iterable[Table]) -> None:
        """It serves every table."""

    def _read_rows(self, share: Share, zero_missing: bool) -> Rows:
        ordinals = self._index.ordinals(share)
        initializers = None if zero_missing else core.initializers(self._index, share)
        with self._gpu.turn():
            self._add_tables()
            self._tables.follow_index()
            views, directory = self._tables.views(ordinals)
            stored = StoredRows(self._gpu, views, initializers, directory)
            rows = gather(share, stored) if share.size else stored
        self._index.find(share)  # While the GPU gathers.
        return rows

    def _reserve(self, step: PreparedStep) -> PreparedStep:
        share = step.change.share
        self._index.reserve(step.plan)
        if step.kind == Kind.REMOVE or not share.size:
            return step
        ordinals, used = self._index.ordinals(share), share.sizes > 0
        with self._gpu.turn():
            self._add_tables()
            self._tables.reserve(ordinals[used], step.plan.slot_ends()[used])
            slots = LaterUpload(share.size, torch.int32, self._gpu.device)
            stage = self._stage_update if step.kind == Kind.UPDATE else self._stage_assignment
            self._fit_frames()
            views = self._tables.views(ordinals)
            launches = [stage(step, views, slots.tensor)]
            if self._frames is not None:  # First, so that a row crosses the bus only once.
                launches.insert(0, self._frames.stage(share, step.plan, views.lines, slots.tensor))

        def write_rows() -> None:
            with self._gpu.turn():
                slots.send(step.plan.slots)
                for launch in launches:
                    launch()

        return step._replace(write_rows=write_rows)

    def _stage_update(
        self, step: PreparedStep, views: Views, slots: torch.Tensor
    ) -> Callable[[], None]:
        """Uploads all that is known before the commit. The result allocates nothing on the GPU."""
        gpu, (share, values, _, lr, momentum, *_) = self._gpu, step.change
        assert values is not None and lr is not None and momentum is not None
        tables = structs.StepTables(
            gpu.upload(views.lines),
            gpu.upload(core.initializers(self._index, share)),
            gpu.upload(core.row_updates(self._index, share, lr, momentum, step.step)),
            step.step,
        )
        is_new = LaterUpload(share.size, torch.uint8, gpu.device)
        gradients = tensor_of(values, gpu.device)
        rows = structs.StepRows(gpu.upload(share.ids), gradients, slots, is_new.tensor)
        layout = gpu.upload_layout(share.sizes, share.dims)

        def launch() -> None:
            is_new.send(step.plan.outcomes)
            gpu.keep([views.directory])
            gpu.run_teams("update_rows", share.size, share.floats, layout, tables, rows)

        return launch

    def _stage_assignment(
        self, step: PreparedStep, views: Views, slots: torch.Tensor
    ) -> Callable[[], None]:
        """The same. An assignment seldom names more than one table."""
        gpu, share, writes = self._gpu, step.change.share, []
        used = np.flatnonzero(share.sizes)
        parts = split_tables(step.change, self.schema).values()
        for at, part, own in zip(used, parts, slots.split(share.sizes[used].tolist()), strict=True):
            assert part.values is not None
            view = gpu.upload(views.lines[at : at + 1])
            writes.append((view, _uploaded(gpu, own, part.values, part.state)))

        def launch() -> None:
            gpu.keep([views.directory])
            for view, rows in writes:
                _copy(gpu, "write_slots", view, rows)

        return launch

    def _commit(self, step: PreparedStep, watched: int | None, announce: Announce | None) -> None:
        self._index.commit(step.plan, step.change.counts, watched)
        self._hand_over(step.plan)
        if step.write_rows:
            step.write_rows()
        # The commit must go through. Whatever is left, the next lookup sends first.
        with contextlib.suppress(MemoryError), self._gpu.turn():
            self._tables.follow_index()

    def _add_tables(self) -> None:
        """Those that the index has opened since the last call."""
        if new := range(len(self._tables), self._index.open_count):
            tables = [self.schema.by_number[self._index.at(ordinal).number] for ordinal in new]
            dims, state_dims = [table.dim for table in tables], list(map(state_dim, tables))
            self._tables.add(dims, state_dims, list(map(is_bfloat16, tables)))

    def _fit_frames(self, held_elsewhere: int = 0) -> None:
        if self._frames is not None:
            maps = int(self._tables.capacities.sum()) * core.MAP_BYTES_PER_SLOT
            self._frames.fit(self._limit - maps - held_elsewhere)

    def end_load(self, held_elsewhere: int) -> None:
        with contextlib.suppress(MemoryError), self._gpu.turn():
            self._fit_frames(held_elsewhere)

    def make_room_for_successor(self) -> None:
        if self._frames is not None:
            with self._gpu.turn():
                self._frames.empty_all()

    @property
    def cached_bytes(self) -> int:
        return 0 if self._frames is None else self._frames.bytes

    def _cache_figures(self, ordinal: int) -> CacheFigures:
        if self._frames is None:
            return CacheFigures()
        return self._frames.figures(ordinal, self._index.at(ordinal).footprint().spilled)

    def _rows_of(self, table: core.OpenTable) -> TableRows:
        with self._gpu.turn():
            self._add_tables()
        return _GpuTableRows(
            self._gpu,
            self._tables,
            self._frames,
            table.ordinal,
            self.schema.by_number[table.number],
        )


class _GpuTableRows:
    def __init__(
        self, gpu: Gpu, tables: GpuTables, frames: Frames | None, ordinal: int, table: Table
    ) -> None:
        self._gpu, self._tables, self._ordinals = gpu, tables, np.array([ordinal], np.int64)
        self._frames, self._dim, self._state_dim = frames, table.dim, state_dim(table)

    def reserve(self, slots: int) -> None:
        with self._gpu.turn():
            self._tables.reserve(self._ordinals, np.array([slots]))

    def copy_out(self, slots: Int32s, with_state: bool) -> tuple[Floats, Floats]:
        with self._gpu.turn():
            rows = self._read(slots, with_state)
        weights = GpuRows(self._gpu, rows.weights).flat().reshape(slots.size, self._dim)
        if rows.state is None:
            return weights, np.empty((0, self._state_dim), np.float32)
        return weights, GpuRows(self._gpu, rows.state).flat().reshape(slots.size, self._state_dim)

    def copy_in(self, slots: Int32s, weights: Floats, state: Floats | None) -> None:
        with self._gpu.turn():
            rows = _uploaded(self._gpu, self._gpu.upload(slots), weights, state)
            _copy(self._gpu, "write_slots", self._view(), rows)
            self._tables.follow_index()  # Or a load's list of changed slots would grow to all.

    def move(self, sources: Int32s, targets: Int32s) -> None:
        with self._gpu.turn():
            rows = self._read(sources, with_state=True)._replace(slots=self._gpu.upload(targets))
            _copy(self._gpu, "write_slots", self._view(), rows)

    def shrink(self, slots: int) -> None:
        with self._gpu.turn():
            if self._frames is not None:  # Or one could be owned by a slot that is gone.
                self._frames.empty(int(self._ordinals[0]))
            self._tables.shrink(self._ordinals[0], slots)

    def _read(self, slots: Int32s, with_state: bool) -> structs.SlotRows:
        gpu, count = self._gpu, slots.size
        weights = gpu.empty(count * self._dim, torch.float32)
        state = gpu.empty(count * self._state_dim, torch.float32) if with_state else None
        rows = structs.SlotRows(gpu.upload(slots), count, weights, state)
        _copy(gpu, "read_slots", self._view(), rows)
        return rows

    def _view(self) -> torch.Tensor:
        return self._gpu.upload(self._tables.views(self._ordinals).lines)


def _uploaded(
    gpu: Gpu, slots: torch.Tensor, weights: Floats, state: Floats | None
) -> structs.SlotRows:
    on_gpu = None if state is None else gpu.upload(state)
    return structs.SlotRows(slots, len(slots), gpu.upload(weights), on_gpu)


def _copy(gpu: Gpu, kernel: str, view: torch.Tensor, rows: structs.SlotRows) -> None:
    gpu.run_teams(kernel, rows.count, rows.weights.numel(), view, rows)
