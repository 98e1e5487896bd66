"""Rows in tensors, on a GPU or the CPU: the torch and fbgemm backends.

Initial vectors come from the native kernel, so that they have the same bits on every backend.
"""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from zch.core.arrays import Rows, gather, join_rows, settled
from zch.core.declarations import row_bytes
from zch.core.native import Floats, Int32s, Int64s, empty_rows
from zch.engine.tensor.row_pool import PAGE_ROWS, RowPool, SegmentType
from zch.engine.tensor.torch_segment import Rates, TorchSegment
from zch.errors import InvalidInput
from zch.shard.backend import Read, TableRows, Update
from zch.shard.interface import Change
from zch.shard.native_backend import native_rows
from zch.tables import Table
from zch.tensors import download, upload

# A commit must not fail, so it works in slices whose temporaries `workspace` has held for it.
SLICE_BYTES = 32 * 2**20
_COPIES_PER_SLICE = 16


class _Turns:
    """Runs one backend's calls in turn, untouched by the caller's modes and streams."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.RLock()  # FBGEMM's module keeps state between its calls.
        self._last: torch.cuda.Event | None = None

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        try:
            with (
                self._lock,
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(self._device.type, enabled=False),
                self._in_stream_order() if self._device.type == "cuda" else _keeping_denormals(),
            ):
                yield
        except RuntimeError as error:
            # The CPU's allocator has no error type of its own.
            if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise MemoryError from None
            raise

    @contextlib.contextmanager
    def _in_stream_order(self) -> Iterator[None]:
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if self._last is not None:
                stream.wait_event(self._last)
            try:
                yield
            finally:
                self._last = stream.record_event()


@contextlib.contextmanager
def _keeping_denormals() -> Iterator[None]:
    flushed = float(sys.float_info.min) / 2 == 0  # torch has a setter for the mode, but no getter.
    try:
        if flushed:
            torch.set_flush_denormal(False)
        yield
    finally:
        if flushed:
            torch.set_flush_denormal(True)


def _slices(rows: int, dim: int) -> Iterator[slice]:
    most = max(1, SLICE_BYTES // (4 * dim))
    return (slice(start, start + most) for start in range(0, rows, most))


class PooledRows:
    """One table's pages of a pool."""

    def __init__(self, table: Table, seed: int, pool: RowPool, turns: _Turns) -> None:
        self.pool, self._turns, self.row_bytes = pool, turns, row_bytes(table)
        self._initializer = native_rows(table, seed)
        self._pages: Int64s = np.empty(0, np.int64)

    def rows_of(self, slots: Int32s) -> Int64s:
        return self._pages[slots // PAGE_ROWS] + slots % PAGE_ROWS

    def initial(self, ids: Int64s) -> Floats:
        vectors = empty_rows(ids.size, self.pool.dim)
        self._initializer.read(ids, np.full(ids.size, -1, np.int32), False, vectors)
        return vectors

    def reserve(self, slots: int) -> None:
        if (lacking := -(-slots // PAGE_ROWS) - self._pages.size) > 0:
            with self._turns.take():
                self._pages = np.concatenate([self._pages, self.pool.take_pages(lacking)])

    def copy_out(self, slots: Int32s, with_state: bool) -> tuple[Floats, Floats]:
        rows = self.rows_of(slots)
        with self._turns.take():
            weights = download(self.pool.copy_out(rows, of_state=False))
            state = download(self.pool.copy_out(rows if with_state else rows[:0], of_state=True))
        return weights, state

    def copy_in(self, slots: Int32s, weights: Rows, state: Rows | None) -> None:
        device = self.pool.device
        with self._turns.take():
            for part in _slices(slots.size, self.pool.dim):
                self.pool.copy_in(
                    self.rows_of(slots[part]),
                    upload(weights[part], device),
                    None if state is None else upload(state[part], device),
                )


class DeviceBackend:
    """`choice` is "torch", "fbgemm", or "auto" for FBGEMM wherever it serves."""

    def __init__(self, device: str, choice: str, max_memory: int | None) -> None:
        self._max_memory = max_memory
        self._device, self._choice = torch.device(device), choice
        self._pools: dict[object, RowPool] = {}
        self._turns = _Turns(self._device)

    def name_for(self, table: Table) -> str:
        if self._choice == "torch":
            return "torch"
        from zch.engine.tensor.fbgemm_segment import obstacle

        if (reason := obstacle(table)) and self._choice == "fbgemm":
            raise InvalidInput(
                f"the fbgemm backend cannot serve table {table.name!r}, as {reason}; "
                'leave the backend out, or use "torch"'
            )
        return "torch" if reason else "fbgemm"

    def rows_for(self, table: Table, seed: int) -> TableRows:
        segment_type: SegmentType = TorchSegment
        if self.name_for(table) == "fbgemm":
            from zch.engine.tensor.fbgemm_segment import FbgemmSegment

            segment_type = FbgemmSegment
        kind = (table.dim, dataclasses.replace(table.optimizer, lr=0))
        pool = self._pools.setdefault(
            kind, RowPool(table, self._device, segment_type, self._max_memory)
        )
        return PooledRows(table, seed, pool, self._turns)

    def read(self, reads: Sequence[Read], zero_missing: bool) -> list[Rows]:
        by_pool: dict[RowPool, list[int]] = {}
        for number, read in enumerate(reads):
            by_pool.setdefault(_pooled(read.rows).pool, []).append(number)
        outputs: list[Rows] = [None] * len(reads)
        with self._turns.take():
            for pool, numbers in by_pool.items():
                group = [reads[number] for number in numbers]
                rows = self._read_pool(pool, group, zero_missing)
                for number, part in zip(
                    numbers, rows.split([r.ids.size for r in group]), strict=True
                ):
                    outputs[number] = part
        return outputs

    def _read_pool(self, pool: RowPool, reads: list[Read], zero_missing: bool) -> torch.Tensor:
        held = pool.read(np.concatenate([_pooled(r).rows_of(s[s >= 0]) for r, _, s in reads]))
        found = np.concatenate([read.slots >= 0 for read in reads])
        if found.all():
            return held
        out = held.new_zeros(found.size, pool.dim)
        out[upload(np.flatnonzero(found), self._device)] = held
        if not zero_missing:
            initial = join_rows([_pooled(r).initial(ids[s < 0]) for r, ids, s in reads])
            out[upload(np.flatnonzero(~found), self._device)] = upload(initial, self._device)
        return out

    def stage(self, values: Rows) -> Rows:
        with self._turns.take():
            return upload(settled(values), self._device)

    def workspace(self, step_bytes: int) -> object:
        size = _COPIES_PER_SLICE * min(step_bytes, SLICE_BYTES)
        with self._turns.take():
            return torch.empty(size, dtype=torch.uint8, device=self._device)

    def apply(self, updates: Sequence[Update], step: int) -> None:
        """One call for the tables of a pool that have the same learning rate, per slice."""
        groups: dict[tuple[RowPool, Rates], list[Update]] = {}
        for update in updates:
            rates = Rates(update.change.lr, update.change.momentum, step)
            groups.setdefault((_pooled(update.rows).pool, rates), []).append(update)
        with self._turns.take():
            for (pool, rates), group in groups.items():
                for batch in _batches(group, pool.dim):
                    self._apply_pool(pool, rates, batch)

    def _apply_pool(self, pool: RowPool, rates: Rates, updates: list[Update]) -> None:
        new_rows, vectors, rows, gradients = [], [], [], []
        for table_rows, change, slots, fresh in updates:
            table, admitted = _pooled(table_rows), slots >= 0
            new_rows.append(table.rows_of(slots[fresh != 0]))
            vectors.append(table.initial(change.ids[fresh != 0]))
            rows.append(table.rows_of(slots[admitted]))
            kept = np.flatnonzero(admitted).astype(np.int32)
            gradients.append(change.values if admitted.all() else gather(change.values, kept))
        pool.copy_in(np.concatenate(new_rows), upload(join_rows(vectors), self._device), None)
        pool.apply(np.concatenate(rows), join_rows(gradients), rates)


def _batches(updates: list[Update], dim: int) -> Iterator[list[Update]]:
    """The updates, cut and packed into slices. Rows are independent, so no bit changes."""
    batch: list[Update] = []
    filled = 0
    for rows, change, slots, fresh in updates:
        for part in _slices(slots.size, dim):
            size = 4 * dim * slots[part].size
            if batch and filled + size > SLICE_BYTES:
                yield batch
                batch, filled = [], 0
            batch.append(Update(rows, change[part], slots[part], fresh[part]))
            filled += size
    if batch:
        yield batch


def take_trial_step(device: str) -> None:
    """Launches FBGEMM's kernels once, on one row."""
    backend = DeviceBackend(device, "fbgemm", None)
    rows, ids, slots = (
        backend.rows_for(Table("t", 4), 0),
        np.zeros(1, np.int64),
        np.zeros(1, np.int32),
    )
    rows.reserve(1)
    change = Change(ids, backend.stage(np.ones((1, 4), np.float32)), lr=1.0)
    backend.apply([Update(rows, change, slots, np.ones(1, np.uint8))], 1)
    if not (rows.copy_out(slots, with_state=False)[0] < -0.5).all():
        raise RuntimeError("its optimizer did not move a row")


def _pooled(rows: TableRows) -> PooledRows:
    assert isinstance(rows, PooledRows)
    return rows
