"""Operations on float32 rows wherever they are: a NumPy array on the host, or a tensor on a GPU.

Only a tensor leads here to an import of torch, which a native worker must do without.
"""

import importlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from zch.native import Floats, Int32s, core, empty_rows

Rows: TypeAlias = Any


def _tensors() -> Any:
    return importlib.import_module("zch.tensors")


def on_host(rows: Rows) -> Floats:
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
    if len(parts) == 1:
        return parts[0]
    if not all(isinstance(part, np.ndarray) for part in parts):
        return _tensors().join(parts)
    return np.concatenate(parts, out=empty_rows(sum(map(len, parts)), parts[0].shape[1]))


def all_finite(rows: Rows) -> bool:
    return core.all_finite(rows) if isinstance(rows, np.ndarray) else bool(rows.isfinite().all())


def divide(rows: Rows, divisor: float) -> None:
    if isinstance(rows, np.ndarray):
        core.divide(rows, divisor)
    else:
        rows.div_(divisor)
