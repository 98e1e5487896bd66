"""Loads the C++ core, and applies ZCH_SIMD and ZCH_THREADS to it."""

import functools
import importlib.util
import os
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from zch import checks
from zch.errors import OutOfMemory

if importlib.util.find_spec("zch._native") is None:
    raise ImportError(
        f"zch was imported from {Path(__file__).parents[1]}, which lacks its compiled core. If "
        "that is a clone, run Python in another directory, or install it with `pip install -e .`"
    )

from zch import _native as core

__all__ = [
    "AllocationFailed",
    "Bools",
    "Counts",
    "Float64s",
    "Floats",
    "Int32s",
    "Int64s",
    "configure",
    "core",
    "empty_rows",
]

Int64s: TypeAlias = NDArray[np.int64]
Int32s: TypeAlias = NDArray[np.int32]
Counts: TypeAlias = NDArray[np.uint32]
Floats: TypeAlias = NDArray[np.float32]
Float64s: TypeAlias = NDArray[np.float64]
Bools: TypeAlias = NDArray[np.bool_]

# The kernels are bound by memory long before they use a large machine's cores.
_MOST_DEFAULT_THREADS = 8
_RECYCLE_FROM_FLOATS = 2**16


class AllocationFailed(OutOfMemory, MemoryError):
    """What the core raises. It is handled like NumPy's, and a caller who gets it can name it."""


core.set_memory_error(AllocationFailed)


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def configure() -> None:
    """Runs at first use rather than on import, so that commands can report a bad value."""
    if level := os.environ.get("ZCH_SIMD", "").strip():
        level = level.lower().replace("-", "")
        core.set_simd(checks.one_of("ZCH_SIMD on this CPU", level, core.simd_names()))
    default = min(usable_cpus(), _MOST_DEFAULT_THREADS)
    threads = os.environ.get("ZCH_THREADS", "").strip() or str(default)
    core.set_thread_count(
        checks.integer("ZCH_THREADS", int(threads) if threads.isdecimal() else threads, 1, 1024)
    )


def empty_rows(rows: int, dim: int) -> Floats:
    if rows * dim < _RECYCLE_FROM_FLOATS:
        return np.empty((rows, dim), np.float32)
    return core.recycled_floats(rows, dim)
