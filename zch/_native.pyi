"""The C++ core. Arrays are C-contiguous; the caller allocates outputs at their exact size.

A wrong size or index raises ValueError, and a failed allocation MemoryError. Calls on batches
release the GIL. csrc/*.hpp say what each does, and which calls may overlap.
"""

import enum
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_Int64s = NDArray[np.int64]
_Int32s = NDArray[np.int32]
_Counts = NDArray[np.uint32]
_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]

def simd_name() -> str: ...
def simd_names() -> list[str]: ...
def set_simd(name: str, /) -> None: ...
def thread_count() -> int: ...
def set_thread_count(count: int, /) -> None: ...
def keep_freed_memory() -> None: ...
def recycled_floats(rows: int, dim: int, /) -> _Floats: ...
def mix(value: int, /) -> int: ...
def buckets_of(ids: _Int64s, out: _Int64s, /) -> None: ...
def deduplicate(
    ids: _Int64s,
    distinct: _Int64s,
    counts: _Counts,
    inverse: _Int32s,
    positions: _Int32s,
    starts: _Int32s,
    bucket_starts: _Int32s,
    /,
) -> int: ...
def same_ids(a: _Int64s, b: _Int64s, /) -> bool: ...
def to_bfloat16(values: _Floats, out: NDArray[np.uint16], /) -> None: ...
def from_bfloat16(halves: NDArray[np.uint16], out: _Floats, /) -> None: ...
def all_moderate(values: _Floats, /) -> bool: ...
def all_finite(values: _Floats, /) -> bool: ...
def divide(values: _Floats, divisor: float, /) -> None: ...
def gather_rows(rows: _Floats, index: _Int32s, out: _Floats, /) -> None: ...
def sum_segments(
    rows: _Floats, index: _Int32s, starts: _Int32s, weights: _Floats | None, out: _Floats, /
) -> bool: ...
def sum_squares(
    rows: _Floats, index: _Int32s, starts: _Int32s, out: NDArray[np.float64], /
) -> None: ...
def state_width(rule: Rule, dim: int, /) -> int: ...

class Distribution(enum.Enum):
    zeros = 0
    uniform = 1
    normal = 2

class Rule(enum.Enum):
    sgd = 0
    momentum = 1
    adagrad = 2
    rowwise_adagrad = 3
    adam = 4
    adamw = 5

class Eviction(enum.Enum):
    none = 0
    lru = 1
    lfu = 2

class Initializer:
    def __init__(
        self, distribution: Distribution, key: int, shift: float, scale: float, /
    ) -> None: ...

class Hyperparameters:
    def __init__(
        self, lr: float, weight_decay: float, eps: float, beta1: float, beta2: float, step: int, /
    ) -> None: ...

class Rows:
    def __init__(self, dim: int, rule: Rule, initializer: Initializer, /) -> None: ...
    def reserve(self, slots: int, /) -> None: ...
    def read(self, ids: _Int64s, slots: _Int32s, zero_missing: bool, out: _Floats, /) -> None: ...
    def read_bags(
        self,
        ids: _Int64s,
        slots: _Int32s,
        inverse: _Int32s,
        starts: _Int32s,
        zero_missing: bool,
        out: _Floats,
        /,
    ) -> None: ...
    def apply(
        self, ids: _Int64s, slots: _Int32s, fresh: _Bytes, grads: _Floats, h: Hyperparameters, /
    ) -> None: ...
    def apply_sums(
        self,
        ids: _Int64s,
        slots: _Int32s,
        fresh: _Bytes,
        terms: _Floats,
        index: _Int32s,
        starts: _Int32s,
        weights: _Floats | None,
        h: Hyperparameters,
        /,
    ) -> None: ...
    def copy_out(self, slots: _Int32s, weights: _Floats, state: _Floats | None, /) -> None: ...
    def copy_in(self, slots: _Int32s, weights: _Floats, state: _Floats | None, /) -> None: ...

class Policy:
    def __init__(
        self,
        quota: int | None,
        eviction: Eviction,
        ttl: int | None,
        min_count: int,
        aligned_slots: bool,
        /,
    ) -> None: ...

class Plan:
    slot_end: int
    pending_slot_end: int
    clock_bytes: int
    overflow: int | None

class TableIndex:
    """`usage` has a line of (count, last step, last clock) per ID. Buckets count from the first."""

    def __init__(self, first_bucket: int, buckets: int, policy: Policy, /) -> None: ...
    def find(self, pending: bool, ids: _Int64s, slots: _Int32s, /) -> None: ...
    def find_aligned(self, ids: _Int64s, slots: _Int64s, /) -> int: ...
    def plan(
        self, ids: _Int64s, step: int, clock: int, forced: bool, found: _Int32s | None, /
    ) -> Plan: ...
    def generation(self) -> int: ...
    def reserve(self, plan: Plan, /) -> None: ...
    def commit(
        self, plan: Plan, counts: _Counts | None, slots: _Int32s, outcomes: _Bytes, /
    ) -> None: ...
    def expire(self, step: int, clock: int, /) -> int: ...
    def remove(self, ids: _Int64s, step: int | None, /) -> None: ...
    def touched_after(self, pending: bool, steps: _Int64s, /) -> _Int32s: ...
    def removed_since(self, first: int, last: int, step: int, /) -> _Int64s: ...
    def tracks_since(self, step: int, out: NDArray[np.bool_], /) -> None: ...
    def watch(self, step: int | None, /) -> None: ...
    def take_displaced(self, pending: bool, /) -> _Int64s:
        """Flat lines of (id, count, last step, last clock, slot)."""
    def size(self, pending: bool, /) -> int: ...
    def slot_end(self) -> int: ...
    def bytes(self) -> int: ...
    def rejected(self) -> int: ...
    def counters(self) -> _Int64s:
        """A writable view: (evicted, expired, rejected) per bucket."""
    def bucket_sizes(self, pending: bool, out: _Int64s, /) -> None: ...
    def sorted_slots(self, pending: bool, first: int, last: int, out: _Int32s, /) -> None: ...
    def read(self, pending: bool, slots: _Int32s, ids: _Int64s, usage: _Int64s, /) -> None: ...
    def load(self, pending: bool, ids: _Int64s, usage: _Int64s, slots: _Int32s, /) -> None: ...
    def load_aligned(self, ids: _Int64s, usage: _Int64s, /) -> None: ...
    def trim(self, step: int, clock: int, /) -> int: ...

class BucketHasher:
    """Writes sizes and checksums into `summary`, which it keeps."""

    def __init__(
        self,
        first_bucket: int,
        summary: _Int64s,
        hash: Callable[[memoryview], int],
        new_hasher: Callable[[], object],
        /,
    ) -> None: ...
    def add(self, pending: bool, count: int, columns: tuple[NDArray[np.generic], ...], /) -> int:
        """Returns the line after the last record's. Records out of order raise ValueError."""

def decode_summary(
    stored: _Int64s, width: int, out: _Int64s, /
) -> tuple[list[int], list[int], int, bool, bool]:
    """The offsets before and after; the largest counter; any whole bucket; any field but 0."""

def encode_summary(
    lines: _Int64s, first: int, share: int, ends: list[int], width: int, stored: _Int64s, /
) -> list[int]: ...
def first_difference(a: _Int64s, b: _Int64s, /) -> int: ...
def check_records(
    ids: _Int64s,
    usage: _Int64s,
    pending: _Int64s,
    counters: _Int64s,
    whole: _Int64s,
    start: int,
    stop: int,
    most: tuple[int, int, int, int],
    removals: bool,
    /,
) -> None:
    """`most` is the largest count, step, clock and counter."""

def last_versions(
    layers: list[tuple[_Int64s, _Int64s]],
    first_bucket: int,
    first_layers: _Int64s,
    keep_removals: bool,
    /,
) -> tuple[_Int64s, _Int64s]: ...
def gather_lines(
    arrays: list[NDArray[np.generic]], positions: _Int64s, out: NDArray[np.generic], /
) -> None: ...
def lay_out(
    metadata: str, tables: list[tuple[str, int, int, int, int]], buckets: int, summary_width: int, /
) -> tuple[bytes, _Int64s, _Int64s, int, int]:
    """A table is (key, rows, pending, dim, state_dim). Returns the fields of a layout."""

class TensorWriter:
    """Calls `write(data, offset)`. Views are of bytes."""

    def __init__(
        self,
        starts: _Int64s,
        stops: _Int64s,
        most_waiting: int,
        write: Callable[[bytes | memoryview, int], None],
        /,
    ) -> None: ...
    def append(
        self, table: int, first: int, views: list[memoryview], lines: int, start: int, stop: int, /
    ) -> bool: ...
    def flush(self) -> None: ...
    def first_short(self) -> int: ...
