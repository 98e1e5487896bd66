"""Rows in bfloat16, which NumPy lacks, as 16-bit integers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from zch.core.native import Floats, core, empty_rows


def to_bfloat16(rows: Floats) -> NDArray[np.uint16]:
    """Rounds to nearest, ties to even, and never up to infinity. NaN stays NaN."""
    halves = np.empty(rows.shape, np.uint16)
    core.to_bfloat16(np.ascontiguousarray(rows), halves)
    return halves


def from_bfloat16(halves: NDArray[np.uint16]) -> Floats:
    rows = empty_rows(halves.size, 1).reshape(halves.shape)
    core.from_bfloat16(np.require(halves, requirements=("C", "A")), rows)
    return rows


def as_floats(weights: NDArray[Any]) -> Floats:
    """Of a chunk's weights, in either dtype."""
    return from_bfloat16(weights) if weights.dtype == np.uint16 else weights
