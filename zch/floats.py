"""bfloat16, which NumPy lacks: the upper half of a float32."""

import numpy as np
from numpy.typing import NDArray

from zch.native import Floats

_BFLOAT16_MAX = np.uint32(0x7F7F_0000).view(np.float32)


def to_bfloat16(values: Floats) -> NDArray[np.uint16]:
    """Rounds to nearest, ties to even, and never up to infinity. NaN stays NaN."""
    bits = values.clip(-_BFLOAT16_MAX, _BFLOAT16_MAX).view(np.uint32)
    halves: NDArray[np.uint16] = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    halves[np.isnan(values)] = 0x7FC0
    return halves


def from_bfloat16(halves: NDArray[np.uint16], out: Floats) -> None:
    np.left_shift(halves, 16, out=out.view(np.uint32), dtype=np.uint32)
