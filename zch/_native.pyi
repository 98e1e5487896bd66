"""The C++ core. Arrays are C-contiguous, and one that is written to has its exact size.

A wrong size or index raises ValueError, and a failed allocation a MemoryError. Calls on batches
release the GIL. csrc/host/*.hpp say what each does, and which calls may overlap.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

_Int64s = NDArray[np.int64]
_Int32s = NDArray[np.int32]
_Counts = NDArray[np.uint32]
_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]
_Doubles = NDArray[np.float64]
_Numbers = NDArray[np.uint64]
_Data = bytes | memoryview

def simd_name() -> str: ...
def simd_names() -> list[str]: ...
def set_simd(name: str, /) -> None: ...
def thread_count() -> int: ...
def set_thread_count(count: int, /) -> None: ...
def set_memory_error(error: type[MemoryError], /) -> None: ...
def resident_bytes(used: int, /) -> int: ...
def keep_freed_memory() -> None: ...
def recycled_floats(rows: int, dim: int, /) -> _Floats: ...
def mix(value: int, /) -> int: ...
def buckets_of(ids: _Int64s, out: _Int64s, /) -> None: ...
def to_bfloat16(values: _Floats, out: NDArray[np.uint16], /) -> None: ...
def from_bfloat16(halves: NDArray[np.uint16], out: _Floats, /) -> None: ...
def all_finite(values: _Floats, /) -> bool: ...
def divide(values: _Floats, divisor: float, /) -> None: ...
def state_rows(rule: Rule, /) -> int: ...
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
    rowwise_adam = 6
    ftrl = 7
    custom = 8

class Eviction(enum.Enum):
    none = 0
    lru = 1
    lfu = 2

class Initializer:
    def __init__(
        self, distribution: Distribution, key: int, shift: float, scale: float, is_bfloat16: bool, /
    ) -> None: ...

class RowFormat(enum.Enum):
    training = 0
    float32 = 1
    float16 = 2
    bfloat16 = 3
    int8 = 4

class RowHome(enum.Enum):
    host = 0
    pages = 1
    extents = 2
    pinned = 3
    spilled = 4

PAGE_ROWS: int

class _Flat(Protocol):
    def flat(self) -> _Floats: ...

class Share:
    """One shard's IDs of several tables. `slots` are those that the last read or find gave."""

    def __init__(
        self, tables: _Numbers, dims: _Int32s, sizes: _Int64s, ids: _Int64s, /
    ) -> None: ...
    tables: _Numbers
    dims: _Int32s
    sizes: _Int64s
    ids: _Int64s
    slots: _Int32s
    size: int
    floats: int
    def same_as(self, other: Share, /) -> bool: ...
    def find_stray(self, first: int, last: int, /) -> int | None: ...
    def find_repeat(self) -> int | None: ...
    def whole_rows(self, done: int, most: int, /) -> int: ...
    def tally(self, found: NDArray[np.bool_], totals: _Int64s, /) -> None:
        """Adds each table's IDs, and those that were not found, to its line of `totals`."""
    def squares(self, values: _Floats, order: _Int32s, first: int, last: int, /) -> _Doubles: ...

class Batch:
    def __init__(
        self,
        tables: _Numbers,
        dims: _Int32s,
        table_of_feature: _Int64s,
        world_size: int,
        ids: _Int64s,
        starts: _Int64s,
        stops: _Int64s,
        pooled: _Int64s | None,
        offsets: _Int64s | None,
        first_offsets: _Int64s | None,
        stop_offsets: _Int64s | None,
        side_by_side: bool,
        /,
    ) -> None: ...
    ids: _Int64s
    counts: _Counts
    inverse: _Int32s
    positions: _Int32s
    starts: _Int32s
    sizes: _Int64s
    sources: _Int32s
    bag_starts: _Int32s
    feature_order: _Int32s
    floats: int
    bag_floats: int
    max_floats: int
    has_bags_of_one: bool
    def shares(self) -> list[Share]: ...
    def outputs(self) -> _Int64s:
        """Flat lines of (bags, dim), by the caller's features."""
    def weight_gradients(
        self, feature: int, first_id: int, stop_id: int, rows: _Floats, gradients: _Floats, /
    ) -> _Floats: ...
    def total_counts(self, counts: _Counts, /) -> _Counts: ...
    def counts_in(self, features: NDArray[np.bool_], /) -> _Counts: ...
    def pool(
        self, rows: list[Any], weights: _Floats | None, winners: _Int32s, /
    ) -> list[_Floats]: ...

class Outputs:
    """What `Batch.pool` would give for bags of one, filled piece by piece."""

    def __init__(self, batch: Batch, /) -> None: ...
    def place(self, rank: int, first_float: int, rows: _Floats, /) -> None: ...
    def take(self) -> list[_Floats]: ...

def read_share(tables: _Data, dims: _Data, sizes: _Data, ids: _Data, /) -> Share:
    """From the fields of a `Batch` message, which it copies before it checks them."""

def write_tables(share: Share, /) -> tuple[bytes, bytes, bytes]:
    """The first three of those fields."""

class RowReader:
    def __init__(self, rows: _Flat, share: Share, as_bfloat16: bool, /) -> None: ...
    floats_left: int
    def fitting(self, most_floats: int, /) -> int: ...
    def read_into(self, out: memoryview, /) -> None: ...
    def read_between(self, before: bytes, size: int, after: bytes, /) -> bytes: ...

class RowCollector:
    def __init__(self, floats: int, from_bfloat16: bool, /) -> None: ...
    floats_left: int
    are_finite: bool
    def add(self, piece: _Data, /) -> None: ...
    def flat(self) -> _Floats: ...

class UpdateMerger:
    disputed: int | None
    def add(
        self, share: Share, gradients: _Flat, counts: _Counts, lr: _Doubles, momentum: _Doubles, /
    ) -> None: ...
    def averaged(self) -> tuple[Share, _Floats, _Counts, _Doubles, _Doubles, int | None]:
        """The fields of `MergedUpdate`."""

class GradientSums:
    def __init__(
        self,
        batch: Batch,
        arrays: Sequence[_Floats],
        where: _Int64s | None,
        weights: _Floats | None,
        winners: _Int32s,
        copy: bool,
        /,
    ) -> None: ...
    def divide(self, divisor: float, /) -> None: ...
    def are_moderate(self) -> bool: ...
    def add_up(self) -> tuple[_Floats, bool]: ...
    def part(self, rank: int, /) -> _Flat: ...

class TableSpec:
    def __init__(
        self,
        number: int,
        dim: int,
        policy: Policy,
        initializer: Initializer,
        rule: Rule,
        weight_decay: float,
        eps: float,
        beta2: float,
        l1: float,
        l2: float,
        custom_state_dim: int,
        /,
    ) -> None: ...

class Schema:
    def __init__(self, specs: Sequence[TableSpec], /) -> None: ...
    def find_unknown(self, share: Share, /) -> int | None: ...

class Footprint:
    def __init__(self, index: int, rows: int, /) -> None: ...
    index: int
    rows: int
    spilled: int

def set_spill_error(error: type[Exception], /) -> None: ...
def claim_buckets(directory: int, first: int, count: int, /) -> bool: ...
def spilled_size(rows: int, row_bytes: int, sector: int, /) -> int:
    """What so many rows take in a spill file."""

class DiskQueue:
    def run(self, descriptor: int, offsets: _Int64s, buffer: _Bytes, writes: bool, /) -> int:
        """Moves an equal part of `buffer` at each offset. Returns 0 or an errno."""

class CacheFigures:
    cached_bytes: int
    spilled_bytes: int
    hits: int
    misses: int

class SpillCache:
    def __init__(self, descriptor: int, directory: str, limit: int, /) -> None: ...
    def close(self) -> None: ...
    def lend(self, size: int, /) -> None: ...
    def reserve_file(self) -> None: ...
    def used_bytes(self) -> int: ...

class FrameOwners:
    def resize(self, table: int, frames: int, /) -> None: ...
    def uses(self, table: int, /) -> tuple[int, int]:
        """Hits and misses."""
    def admit(self, plan: StepPlan, takes: _Bytes, /) -> None: ...

class Rows:
    state_dim: int
    def cache_figures(self) -> CacheFigures: ...
    def reserve(self, slots: int, /) -> None: ...
    def shrink(self, slots: int, /) -> None: ...
    def move(self, sources: _Int32s, targets: _Int32s, /) -> None: ...
    def copy_out(self, slots: _Int32s, weights: _Floats, state: _Floats | None, /) -> None: ...
    def copy_in(self, slots: _Int32s, weights: _Floats, state: _Floats | None, /) -> None: ...

class OpenTable:
    number: int
    ordinal: int
    last_change: int
    index: TableIndex
    rows: Rows
    def is_sparse(self) -> bool: ...
    def footprint(self) -> Footprint: ...
    def growth(self, rows: int, pending: int, /) -> Footprint: ...

class StepPlan:
    growth: Footprint
    working_set: int
    overflow: int | None
    too_large: int | None
    changed: list[int]
    slots: _Int32s
    outcomes: _Bytes
    def slot_ends(self) -> _Int64s: ...
    def release_rows(self) -> None:
        """After the commit: its rows may leave a SpillCache again."""
    def rejected(self) -> list[tuple[int, int]]:
        """(table number, new IDs that found no room), for the tables that had any."""

class ShardIndex:
    def __init__(
        self, first_bucket: int, buckets: int, format: RowFormat, home: RowHome, /
    ) -> None: ...
    footprint: Footprint
    wants_compaction: bool
    open_count: int
    def declare(self, schema: Schema, /) -> None: ...
    def at(self, ordinal: int, /) -> OpenTable: ...
    def open(self, number: int, /) -> OpenTable: ...
    def recount(self, table: OpenTable, /) -> None: ...
    def compactable(self, all_tables: bool, /) -> list[int]: ...
    def shed(self, step: int, /) -> None: ...
    def ordinals(self, share: Share, /) -> _Int64s:
        """Of the share's tables; -1 for one that is not open."""
    def dithers(self, share: Share, step: int, /) -> _Int64s:
        """The word of each ID's `Dither`."""
    def find(self, share: Share, /) -> None: ...
    def initial_vectors(self, share: Share, positions: _Int32s, /) -> _Floats: ...
    def fill_initial(self, share: Share, positions: _Int32s, out: _Floats, /) -> None: ...
    def plan(
        self, share: Share, kind: int, step: int, clock: int, counts: _Counts | None, /
    ) -> StepPlan: ...
    def reserve(self, plan: StepPlan, /) -> None: ...
    def commit(self, plan: StepPlan, counts: _Counts | None, watched: int | None, /) -> None: ...

class HostEngine:
    def __init__(
        self, first_bucket: int, buckets: int, format: RowFormat, cache: SpillCache = ..., /
    ) -> None: ...
    index: ShardIndex
    def read(self, share: Share, zero_missing: bool, /) -> _Flat: ...
    def reserve(self, plan: StepPlan, /) -> None: ...
    def commit(
        self,
        plan: StepPlan,
        values: _Flat | None,
        counts: _Counts | None,
        lr: _Doubles | None,
        momentum: _Doubles | None,
        state: _Floats | None,
        state_dims: _Int32s | None,
        watched: int | None,
        before_rows: Callable[[StepPlan], object] | None,
        /,
    ) -> None: ...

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
    def next_expiry(self) -> int:
        """Before this clock, `expire` does nothing."""
    def expire(self, step: int, clock: int, /) -> int: ...
    def remove(self, ids: _Int64s, step: int | None, /) -> None: ...
    def touched_after(self, pending: bool, steps: _Int64s, /) -> _Int32s: ...
    def count_touched_after(self, pending: bool, steps: _Int64s, out: _Int64s, /) -> None: ...
    def removed_since(self, first: int, last: int, step: int, /) -> _Int64s: ...
    def tracks_since(self, step: int, out: NDArray[np.bool_], /) -> None: ...
    def list_changed_slots(self) -> None: ...
    def watch(self, step: int | None, /) -> None: ...
    def take_displaced(self, pending: bool, /) -> _Int64s:
        """Flat lines of (id, count, last step, last clock, slot, last change)."""
    def last_changes(self, pending: bool, slots: _Int32s, /) -> _Int64s: ...
    def size(self, pending: bool, /) -> int: ...
    def for_moves(self, most: int, move: Callable[[_Int32s, _Int32s], None], /) -> None:
        """Calls `move(sources, targets)` on the slots that `compact` moves, `most` at a time."""
    def compact(self) -> None: ...
    def slot_end(self) -> int: ...
    def bytes(self) -> int: ...
    def growth_bound(self, rows: int, pending: int, /) -> int:
        """An upper estimate of what so many more records add to `bytes`."""
    def rejected(self) -> int: ...
    def counters(self) -> _Int64s:
        """Flat lines of (evicted, expired, rejected) per bucket. It is empty if all are zero."""
    def set_counters(self, lines: _Int64s, /) -> None:
        """From lines of (bucket, evicted, expired, rejected)."""
    def bucket_sizes(self, pending: bool, out: _Int64s, /) -> None: ...
    def sorted_slots(self, pending: bool, first: int, last: int, out: _Int32s, /) -> None: ...
    def read(self, pending: bool, slots: _Int32s, ids: _Int64s, usage: _Int64s, /) -> None: ...
    def load(self, pending: bool, ids: _Int64s, usage: _Int64s, slots: _Int32s, /) -> None: ...
    def load_aligned(self, ids: _Int64s, usage: _Int64s, /) -> None: ...
    def trim(self, step: int, clock: int, /) -> int: ...

SLOT_ID_BYTES: int
CELLS_PER_SLOT: int
MAP_BYTES_PER_SLOT: int

def extent_ends() -> _Int64s:
    """Of every extent that a table can have, the slot after its last."""

def initializers(index: ShardIndex, share: Share, /) -> _Bytes:
    """An `Initializer` struct for each of the share's tables."""

def row_updates(
    index: ShardIndex, share: Share, lr: _Doubles, momentum: _Doubles, step: int, /
) -> _Bytes:
    """A `RowUpdate` struct for each."""

def slot_ends(index: ShardIndex | TableIndex, ordinals: _Int64s, /) -> _Int64s: ...
def changed_slots(index: ShardIndex | TableIndex, /) -> int: ...
def take_changed_slots(index: ShardIndex | TableIndex, out: _Int64s, /) -> int:
    """Writes lines of (ordinal, slot, ID, whether it is in use), and returns how many."""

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
    metadata: str,
    tables: list[tuple[str, int, int, int, int, bool]],
    buckets: int,
    summary_width: int,
    /,
) -> tuple[bytes, _Int64s, _Int64s, int, int]:
    """A table is (key, rows, pending, dim, state_dim, is_bfloat16). Returns a layout's fields."""

class MappedRecords:
    """A checkpoint's files. `damaged(file, table, bucket)` must raise."""

    def __init__(
        self,
        schema: Schema,
        checksum: Callable[[memoryview], int],
        damaged: Callable[[int, int, int], object],
        /,
    ) -> None: ...
    def add_file(
        self,
        descriptor: int,
        size: int,
        layer: int,
        first_bucket: int,
        buckets: int,
        tables: list[tuple[int, int, int, int, int, int, int]],
        /,
    ) -> None:
        """A table is (number, rows, pending lines), and where four tensors begin.

        Those are its summary, IDs, pending lines and weights.
        """

    def lookup(self, tables: _Numbers, ids: list[_Int64s], zero_missing: bool, /) -> list[_Floats]:
        """Flat rows for each table's IDs."""

    def contains(self, table: int, ids: _Int64s, out: NDArray[np.bool_], /) -> None: ...
    def candidates(self, table: int, first_bucket: int, stop_bucket: int, /) -> _Int64s:
        """The IDs that have a row in any layer. They may repeat."""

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
