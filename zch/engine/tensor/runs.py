"""Tensor operations want matrices, so they take a batch one dim at a time."""

import itertools
from typing import NamedTuple

import numpy as np

from zch.core.native import Int32s, Int64s


class Run(NamedTuple):
    """Consecutive segments with one dim: where they are among the segments, rows and floats."""

    dim: int
    segments: slice
    rows: slice
    floats: slice


def runs_of(dims: Int32s | Int64s, sizes: Int64s) -> list[Run]:
    edges = [0, *(np.flatnonzero(np.diff(dims)) + 1).tolist(), len(dims)] if len(dims) else []
    rows = np.append(0, sizes.cumsum())[edges].tolist()
    floats = np.append(0, (sizes * dims).cumsum())[edges].tolist()
    slices = (itertools.starmap(slice, itertools.pairwise(ends)) for ends in (edges, rows, floats))
    return [Run(int(dims[parts[0].start]), *parts) for parts in zip(*slices, strict=True)]
