"""The engine of the torch and fbgemm backends: the native index, and rows in pools of tensors.

Initial vectors come from the native kernel, so that they have the same bits on every backend.
"""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from zch.core.batch import Share
from zch.core.change import Kind, TableChange, join_tables, split_tables
from zch.core.declarations import without_lr
from zch.core.digest import canonical_json
from zch.core.native import Floats, Int32s, Int64s, core
from zch.core.routing import ALL_BUCKETS
from zch.core.rows import Missing, Rows
from zch.core.schema import Schema
from zch.engine.engine import Announce, Engine, PreparedStep
from zch.engine.records import TableRows
from zch.engine.tensor import sizes
from zch.engine.tensor.copies import DeviceRows, download, joined, tensor_of, upload
from zch.engine.tensor.pages import PageTable
from zch.engine.tensor.row_pool import RowPool, SegmentType
from zch.engine.tensor.runs import Run, runs_of
from zch.engine.tensor.torch_segment import Rates, TorchSegment
from zch.engine.tensor.turns import Turns
from zch.errors import InvalidInput
from zch.tables import Table

_NO_DITHERS = np.empty(0, np.int64)


class TensorEngine(Engine):
    """`choice` is "torch", "fbgemm", or "auto" for FBGEMM wherever it serves."""

    def __init__(self, buckets: range, device: str, choice: str, max_memory: int | None) -> None:
        index = core.ShardIndex(
            buckets.start, len(buckets), core.RowFormat.training, core.RowHome.pages
        )
        super().__init__(index, buckets, device, max_memory)
        self._device, self._choice = torch.device(device), choice
        self._turns, self._pages = Turns(self._device), PageTable()
        self._segment_limit = max_memory
        self._pools: list[RowPool] = []
        self._pool_numbers: dict[object, int] = {}  # By what its tables have in common.

    def backend_for(self, table: Table) -> str:
        if self._choice == "torch":
            return "torch"
        from zch.engine.tensor.fbgemm_segment import obstacle

        if (reason := obstacle(table)) and self._choice == "fbgemm":
            raise InvalidInput(
                f"the fbgemm backend cannot serve table {table.name!r}, as {reason}; "
                'leave the backend out, or use "torch"'
            )
        return "torch" if reason else "fbgemm"

    def _read_rows(self, share: Share, zero_missing: bool) -> Rows:
        self._index.find(share)
        tables = self._index.ordinals(share).repeat(share.sizes)
        with self._turns.take():
            runs = runs_of(share.dims, share.sizes)
            parts = [self._read_run(share, run, tables[run.rows], zero_missing) for run in runs]
            return DeviceRows(joined([part.reshape(-1) for part in parts], self._device))

    def _read_run(self, share: Share, run: Run, tables: Int64s, zero_missing: bool) -> torch.Tensor:
        slots = share.slots[run.rows]
        known = np.flatnonzero(slots >= 0)
        read = [
            (at, self._pools[pool].read(self._pages.rows_of(tables[at], slots[at])))
            for pool, at in _grouped(known, self._pages.pools[tables[known]])
        ]
        if len(read) == 1 and known.size == slots.size:
            return read[0][1]
        out = torch.zeros(slots.size, run.dim, dtype=torch.float32, device=self._device)
        if known.size < slots.size and not zero_missing:
            unknown = np.flatnonzero(slots < 0)
            read.append((unknown, self._initial(share, run, unknown)))
        for at, rows in read:
            out[upload(at, self._device)] = rows
        return out

    def _initial(self, share: Share, run: Run, at: Int64s) -> torch.Tensor:
        vectors = np.empty((at.size, run.dim), np.float32)
        self._index.fill_initial(share, (run.rows.start + at).astype(np.int32), vectors)
        return upload(vectors, self._device)

    def _reserve(self, step: PreparedStep) -> PreparedStep:
        change, plan = step.change, step.plan
        self._index.reserve(plan)
        if change.values is None:
            return step
        used, ordinals = np.flatnonzero(change.share.sizes), self._index.ordinals(change.share)
        self._join_pools()
        with self._turns.take():
            tables = ordinals[used]
            lacking = self._pages.lacking(tables, plan.slot_ends()[used])
            for at in np.flatnonzero(lacking):
                self._pages.append(tables[at], self._pool_of(tables[at]).take_pages(lacking[at]))
            size = sizes.workspace_bytes(4 * change.share.floats)
            workspace = [torch.empty(size, dtype=torch.uint8, device=self._device)]
            if step.kind == Kind.UPDATE:
                change = change._replace(values=DeviceRows(tensor_of(change.values, self._device)))
                step = step._replace(change=change)
                rounds = any(pool.is_bfloat16 for pool in self._pools)
                dithers = self._index.dithers(change.share, step.step) if rounds else _NO_DITHERS
                write_rows = functools.partial(
                    self._update, step, change.share.sizes, ordinals, dithers
                )
            else:
                write_rows = functools.partial(
                    self._assign, split_tables(change, self.schema), plan
                )
        return step._replace(workspace=workspace, write_rows=write_rows)

    def _commit(self, step: PreparedStep, watched: int | None, announce: Announce | None) -> None:
        self._index.commit(step.plan, step.change.counts, watched)
        self._hand_over(step.plan)
        if step.write_rows:
            step.write_rows()

    def _assign(self, parts: dict[str, TableChange], plan: core.StepPlan) -> None:
        slots = plan.slots
        for name, part in parts.items():
            assert part.values is not None
            self.load(name).rows.copy_in(slots[: part.ids.size], part.values, part.state)
            slots = slots[part.ids.size :]

    def _update(
        self, step: PreparedStep, counts: Int64s, ordinals: Int64s, dithers: Int64s
    ) -> None:
        """`counts` and `ordinals` go by the share's tables, and `dithers` by its IDs."""
        with self._turns.take():
            for run in runs_of(step.change.share.dims, counts):
                used = run.segments.start + np.flatnonzero(counts[run.segments])
                self._apply_run(step, run, used, counts[used], ordinals[used], dithers[run.rows])

    def _apply_run(
        self,
        step: PreparedStep,
        run: Run,
        used: Int64s,
        counts: Int64s,
        ordinals: Int64s,
        dithers: Int64s,
    ) -> None:
        """One call for the tables of a pool that have the same rates, per slice."""
        share, values, _, lr, momentum, *_ = step.change
        assert values is not None and lr is not None and momentum is not None
        gradients = tensor_of(values, self._device)[run.floats].view(-1, run.dim)
        slots, fresh = step.plan.slots[run.rows], step.plan.outcomes[run.rows] != 0
        settings = np.column_stack([self._pages.pools[ordinals], lr[used], momentum[used]])
        distinct, group_of_table = np.unique(settings, axis=0, return_inverse=True)
        tables, admitted = ordinals.repeat(counts), np.flatnonzero(slots >= 0)
        for group, members in _grouped(admitted, group_of_table.repeat(counts)[admitted]):
            number, *rates = distinct[group].tolist()
            pool = self._pools[int(number)]
            for at in (members[part] for part in _slices(members.size, run.dim)):
                rows = self._pages.rows_of(tables[at], slots[at])
                if (new := fresh[at]).any():
                    pool.copy_in(rows[new], self._initial(share, run, at[new]), None)
                whole = at[-1] - at[0] + 1 == at.size
                own = gradients[slice(at[0], at[-1] + 1) if whole else upload(at, self._device)]
                words = upload(dithers[at], self._device) if pool.is_bfloat16 else None
                pool.apply(rows, own, Rates(rates[0], rates[1], step.step), words)

    def _join_pools(self) -> None:
        """Gives the tables that were opened since the last call their pools."""
        new = range(self._pages.pools.size, self._index.open_count)
        if new:
            tables = [self.schema.by_number[self._index.at(ordinal).number] for ordinal in new]
            self._pages.add_tables(list(map(self._pool_for, tables)))

    def _pool_for(self, table: Table) -> int:
        kind = (table.dim, table.dtype, canonical_json(without_lr(table)["optimizer"]))
        if kind not in self._pool_numbers:
            segment_type: SegmentType = TorchSegment
            if self.backend_for(table) == "fbgemm":
                from zch.engine.tensor.fbgemm_segment import FbgemmSegment

                segment_type = FbgemmSegment
            self._pools.append(RowPool(table, self._device, segment_type, self._segment_limit))
            self._pool_numbers[kind] = len(self._pools) - 1
        return self._pool_numbers[kind]

    def _pool_of(self, ordinal: int) -> RowPool:
        pool: RowPool = self._pools[self._pages.pools[ordinal]]
        return pool

    def _rows_of(self, table: core.OpenTable) -> TableRows:
        with self._turns.take():
            self._join_pools()
        return _PooledRows(table.ordinal, self._pool_of(table.ordinal), self._pages, self._turns)


class _PooledRows:
    """One table's pages of a pool."""

    def __init__(self, ordinal: int, pool: RowPool, pages: PageTable, turns: Turns) -> None:
        self._ordinal, self._pool, self._pages, self._turns = ordinal, pool, pages, turns

    def reserve(self, slots: int) -> None:
        if lacking := self._pages.lacking(np.array([self._ordinal]), np.array([slots]))[0]:
            with self._turns.take():
                self._pages.append(self._ordinal, self._pool.take_pages(lacking))

    def copy_out(self, slots: Int32s, with_state: bool) -> tuple[Floats, Floats]:
        rows = self._pages.rows_of(self._ordinal, slots)
        with self._turns.take():
            weights = download(self._pool.copy_out(rows, of_state=False))
            state = download(self._pool.copy_out(rows if with_state else rows[:0], of_state=True))
        return weights, state

    def copy_in(self, slots: Int32s, weights: Floats, state: Floats | None) -> None:
        device = self._pool.device
        with self._turns.take():
            for part in _slices(slots.size, self._pool.dim):
                self._pool.copy_in(
                    self._pages.rows_of(self._ordinal, slots[part]),
                    upload(weights[part], device),
                    None if state is None else upload(state[part], device),
                )

    def move(self, sources: Int32s, targets: Int32s) -> None:
        with self._turns.take():
            self._pool.move(*(self._pages.rows_of(self._ordinal, s) for s in (sources, targets)))

    def shrink(self, slots: int) -> None:
        """The pool's last pages, of whichever table, move into those that this one frees."""
        freed = self._pages.places_past(self._ordinal, slots)
        end = self._pool.taken - freed.size * sizes.PAGE_ROWS
        places = np.setdiff1d(self._pages.places_in_pool_of(self._ordinal), freed)
        moving = places[self._pages.at(places) >= end]
        last, holes = self._pages.at(moving), self._pages.at(freed)
        holes = holes[holes < end][: last.size]
        within = np.arange(sizes.PAGE_ROWS)
        with self._turns.take():
            for part in _slices(last.size, sizes.PAGE_ROWS * self._pool.dim):
                self._pool.move(*((pages[part, None] + within).ravel() for pages in (last, holes)))
            self._pages.truncate(self._ordinal, freed.size, moving, holes)
            self._pool.give_back(end)


def _slices(rows: int, dim: int) -> Iterator[slice]:
    """Rows are independent, so to cut a step changes no bit."""
    most = max(1, sizes.SLICE_BYTES // (4 * dim))
    return (slice(start, start + most) for start in range(0, rows, most))


def _grouped(members: Int64s, groups: Int64s) -> Iterator[tuple[int, Int64s]]:
    """Each group that occurs, and its members in their order."""
    present = np.flatnonzero(np.bincount(groups)).tolist()
    return ((g, members if len(present) == 1 else members[groups == g]) for g in present)


def take_trial_step(device: str) -> None:
    """Launches FBGEMM's kernels once, on one row."""
    engine, schema = (
        TensorEngine(ALL_BUCKETS, device, "fbgemm", None),
        Schema({"t": Table("t", 4)}, 0),
    )
    engine.declare(schema)
    ones = TableChange(
        np.zeros(1, np.int64), np.ones((1, 4), np.float32), np.ones(1, np.uint32), lr=1
    )
    change = join_tables(Kind.UPDATE, {"t": ones}, schema)
    engine.commit(engine.prepare(Kind.UPDATE, change, 1, 1))
    if not (engine.read(change.share, Missing.ZEROS).rows.flat() < -0.5).all():
        raise RuntimeError("its optimizer did not move a row")
