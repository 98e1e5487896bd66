"""Weights alone, for replicas, in fewer bits if asked. docs/serving.md gives the formulas."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zch.core.arrays import Rows
from zch.core.floats import from_bfloat16, to_bfloat16
from zch.core.native import Floats, Int32s, core, empty_rows
from zch.shard.backend import Read, TableRows
from zch.shard.native_backend import NativeBackend, initializer_of
from zch.tables import Table

SERVE_DTYPES = ("float32", "float16", "bfloat16", "int8")
_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}
_FLOAT16_MAX, _INT8_MAX = 65504, np.float32(127)
# The largest that still gives a finite value at level 127.
_MOST_SCALE = np.nextafter(np.finfo(np.float32).max / _INT8_MAX, np.float32(0))


def served_row_bytes(dim: int, dtype: str) -> int:
    """Whole 32-bit words. An int8 row ends on its scale."""
    return 4 * (-(-dim * _ITEM_BYTES[dtype] // 4) + (dtype == "int8"))


class PackedRows:
    """The native rows only ever copy their floats, so they can hold any bits."""

    def __init__(self, table: Table, seed: int, dtype: str) -> None:
        self.row_bytes = served_row_bytes(table.dim, dtype)
        self._dim, self._words, self._dtype = table.dim, self.row_bytes // 4, dtype
        initializer = initializer_of(table, seed)
        self._packed = core.Rows(self._words, core.Rule.sgd, initializer)
        self._initial = core.Rows(table.dim, core.Rule.sgd, initializer)

    def reserve(self, slots: int) -> None:
        self._packed.reserve(slots)

    def copy_in(self, slots: Int32s, weights: Rows, state: Rows | None) -> None:
        self._packed.copy_in(slots, self._pack(weights), None)

    def copy_out(self, slots: Int32s, with_state: bool) -> tuple[Floats, Floats]:
        packed = empty_rows(slots.size, self._words)
        self._packed.copy_out(slots, packed, None)
        return self._unpack(packed), empty_rows(0, 0)

    def read(self, read: Read, zero_missing: bool) -> Floats:
        """An ID with no row reads its initial vector exactly."""
        exact = self._dtype == "float32"
        packed = empty_rows(read.ids.size, self._words)
        self._packed.read(read.ids, read.slots, zero_missing or not exact, packed)
        rows = self._unpack(packed)
        if not (exact or zero_missing) and (unknown := np.flatnonzero(read.slots < 0)).size:
            initial = empty_rows(unknown.size, self._dim)
            self._initial.read(read.ids[unknown], read.slots[unknown], False, initial)
            rows[unknown] = initial
        return rows

    def _pack(self, weights: Floats) -> Floats:
        if self._dtype == "float32":
            return weights
        packed = np.zeros((len(weights), self._words), np.float32)
        with np.errstate(all="ignore"):  # A run that diverged may have saved NaN.
            if self._dtype == "float16":
                self._items(packed, np.float16)[:] = weights.clip(-_FLOAT16_MAX, _FLOAT16_MAX)
            elif self._dtype == "bfloat16":
                self._items(packed, np.uint16)[:] = to_bfloat16(weights)
            else:
                peaks = np.abs(weights).max(axis=1, keepdims=True)
                scales = packed[:, -1:] = np.minimum(peaks / _INT8_MAX, _MOST_SCALE)
                levels = np.rint(weights / np.where(scales > 0, scales, np.float32(1)))
                self._items(packed, np.int8)[:] = levels.clip(-_INT8_MAX, _INT8_MAX)
        return packed

    def _unpack(self, packed: Floats) -> Floats:
        if self._dtype == "float32":
            return packed
        if self._dtype == "bfloat16":
            return from_bfloat16(self._items(packed, np.uint16))
        rows = empty_rows(len(packed), self._dim)
        if self._dtype == "float16":
            rows[:] = self._items(packed, np.float16)
        else:
            with np.errstate(all="ignore"):
                np.multiply(self._items(packed, np.int8), packed[:, -1:], out=rows)
        return rows

    def _items(self, packed: Floats, dtype: Any) -> Any:
        return packed.view(dtype)[:, : self._dim]


class ServingBackend(NativeBackend):
    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def name_for(self, table: Table) -> str:
        return f"replica-{self._dtype}"

    def rows_for(self, table: Table, seed: int) -> TableRows:
        return PackedRows(table, seed, self._dtype)

    def read(self, reads: Sequence[Read], zero_missing: bool) -> list[Rows]:
        outputs = []
        for read in reads:
            assert isinstance(read.rows, PackedRows)
            outputs.append(read.rows.read(read, zero_missing))
        return outputs
