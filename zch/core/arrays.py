"""Operations on float32 rows wherever they are: a NumPy array on the host, or a tensor on a GPU.

Only a tensor leads here to an import of torch, which a native worker must do without.
"""

import importlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from zch.core.native import Floats, Int32s, core, empty_rows

Rows: TypeAlias = Any


def _tensors() -> Any:
    return importlib.import_module("zch.tensors")


class Sums:
    """The rows that `sum_segments` would give on the host, not yet added up. They are finite.

    The native optimizer sums each as it applies it, which spares a round trip through memory.
    `settled`, `on_host` and `join_rows` take them too.
    """

    __slots__ = ("index", "shape", "starts", "terms", "weights")

    def __init__(
        self, terms: Floats, index: Int32s, starts: Int32s, weights: Floats | None
    ) -> None:
        self.terms, self.index, self.starts, self.weights = terms, index, starts, weights
        self.shape = starts.size - 1, terms.shape[1]

    def __getitem__(self, part: slice) -> "Sums":
        return Sums(self.terms, self.index, self.starts[part.start : part.stop + 1], self.weights)


def settled(rows: Rows) -> Rows:
    if isinstance(rows, Sums):
        return sum_segments(rows.terms, rows.index, rows.starts, rows.weights)[0]
    return rows


def on_host(rows: Rows) -> Floats:
    rows = settled(rows)
    host: Floats = rows if isinstance(rows, np.ndarray) else _tensors().download(rows)
    return host


def placed(rows: Rows, device: Any) -> Rows:
    """`device` is a torch.device, or None for the host."""
    return on_host(rows) if device is None else _tensors().placed(rows, device)


def gather(rows: Rows, index: Int32s) -> Rows:
    if not isinstance(rows, np.ndarray):
        return _tensors().gather(rows, index)
    if rows.ndim == 1:
        return rows.take(index)
    out = empty_rows(index.size, rows.shape[1])
    core.gather_rows(rows, index, out)
    return out


def sum_segments(
    rows: Rows, index: Int32s, starts: Int32s, weights: Rows | None
) -> tuple[Rows, bool | None]:
    """Sums `weights[k] * rows[index[k]]` over each segment of k, left to right.

    It also says whether the sums are finite, where that costs nothing.
    """
    if not isinstance(rows, np.ndarray):
        return _tensors().sum_segments(rows, index, starts, weights), None
    out = empty_rows(starts.size - 1, rows.shape[1])
    weights = None if weights is None else on_host(weights)
    return out, core.sum_segments(rows, index, starts, weights, out)


def join_rows(parts: Sequence[Rows]) -> Rows:
    parts = [settled(part) for part in parts]
    if len(parts) == 1:
        return parts[0]
    if not all(isinstance(part, np.ndarray) for part in parts):
        return _tensors().join(parts)
    return np.concatenate(parts, out=empty_rows(sum(map(len, parts)), parts[0].shape[1]))


def all_finite(rows: Rows) -> bool:
    return core.all_finite(rows) if isinstance(rows, np.ndarray) else bool(rows.isfinite().all())


def divided(rows: Rows, divisor: float) -> Rows:
    """In place, where it can be."""
    if isinstance(rows := settled(rows), np.ndarray):
        core.divide(rows, divisor)
        return rows
    return rows.div_(divisor)
