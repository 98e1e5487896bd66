"""What an engine would take to hold tables that do not exist yet. `Placement` picks the model.

The constants name the code that they follow. tests/engine/test_memory_estimates.py compares the
results with what an engine counts.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from zch.core.native import core
from zch.core.records import Size
from zch.core.schema import Schema, number_of
from zch.engine.tensor import sizes
from zch.tables import Table

# IdMap: 9.6 IDs to a group. Maps grow by halves, so on average they are 0.5 / ln 1.5 times as large
# as they need be, and GroupArena lets an eighth more lie retired.
_GROUP_BYTES = 64
_MAP_BYTES = _GROUP_BYTES / 9.6 * 0.5 / math.log(1.5) * 9 / 8
# VictimQueue: 24-byte entries for up to a quarter of the records, and for 16 more a bucket.
_QUEUE_ENTRY_BYTES, _QUEUE_SHARE, _QUEUE_LEAST, _QUEUE_BUCKET_BYTES = 24, 1 / 4, 16, 74
# RemovalLog: 16-byte entries for a quarter of the records, and for 64 more a bucket.
_LOG_BYTES, _LOG_BUCKET_BYTES = 16 / 4, 16 * 64 + 34
# RecordSet: IDs, Usages and clocks lie in three arrays. A set in use has an extent and a size for
# each bucket, and loses some bytes to alignment.
_ID_BYTES, _USAGE_BYTES, _CLOCK_BYTES, _SET_BUCKET_BYTES, _SET_BYTES = 8, 12, 8, 12, 5 * 128
# Per bucket: TableIndex's counters, and a set's OldestClocks.
_COUNTER_BYTES, _OLDEST_CLOCK_BYTES = 24, 16


class ExpectedTable(NamedTuple):
    """What one shard will hold of a table, in the long run."""

    table: Table
    size: Size
    overflows: bool  # More IDs earn a row than its capacity allows.
    pending_overflows: bool  # More IDs are below `min_count` than it keeps.


class EngineMemory(NamedTuple):
    """Bytes. The rows and the workspace are on the engine's device, and the rest on the host."""

    rows: int = 0
    index: int = 0  # type: ignore[assignment]  # It hides tuple.index.
    eviction: int = 0
    pending: int = 0
    workspace: int = 0
    spilled: int = 0  # The rows, where they spill. Their cache takes what a limit leaves.


def of_host_engine(
    tables: Sequence[ExpectedTable], buckets: int, serve_dtype: str | None, spills: bool
) -> EngineMemory:
    home = core.RowHome.spilled if spills else core.RowHome.host
    return _of_tables(tables, buckets, core.RowFormat[serve_dtype or "training"], home)


def of_tensor_engine(
    tables: Sequence[ExpectedTable], buckets: int, step_bytes: int, max_memory: int
) -> EngineMemory:
    total = _of_tables(tables, buckets, core.RowFormat.training, core.RowHome.pages)
    # A pool's last segment is up to an eighth empty, and is there twice while it grows.
    growth = min(total.rows, sizes.segment_bytes(max_memory)) * 9 // 8
    # The gradients, and the rows that were read for them.
    return total._replace(workspace=growth + 2 * step_bytes + sizes.workspace_bytes(step_bytes))


def of_cuda_engine(
    tables: Sequence[ExpectedTable], buckets: int, step_bytes: int, spills: bool
) -> EngineMemory:
    home = core.RowHome.pinned if spills else core.RowHome.extents
    total = _of_tables(tables, buckets, core.RowFormat.training, home)
    # The gradients, and the rows that were read for them.
    return total._replace(workspace=2 * step_bytes)


def _of_tables(
    tables: Sequence[ExpectedTable], buckets: int, row_format: core.RowFormat, home: core.RowHome
) -> EngineMemory:
    parts = []
    for expected in tables:
        if not any(expected.size):  # A table costs nothing until its first write.
            continue
        shard = core.ShardIndex(0, buckets, row_format, home)
        shard.declare(Schema({expected.table.name: expected.table}, 0).native)
        empty = shard.open(number_of(expected.table.name))
        index = _of_index(expected, buckets, empty.footprint().index)
        growth = empty.growth(expected.size.rows, 0)
        parts.append(index._replace(rows=growth.rows, spilled=growth.spilled))
    return EngineMemory(*map(sum, zip(*parts, strict=True)))


def _of_index(expected: ExpectedTable, buckets: int, empty_bytes: int) -> EngineMemory:
    table, (rows, pending) = expected.table, expected.size
    expires = table.ttl is not None
    # Expiry and LRU share the queue by age.
    orders = {"lru" if expires else None, table.eviction if expected.overflows else None} - {None}
    drops_pending = expires or expected.pending_overflows
    eviction = len(orders) * _queue(rows, buckets) + drops_pending * _queue(pending, buckets)
    if orders or drops_pending:
        eviction += (rows + pending) * _LOG_BYTES + buckets * _LOG_BUCKET_BYTES
    counters = buckets * _COUNTER_BYTES if expires or expected.overflows else 0
    return EngineMemory(
        # A step makes room for a row for every new ID, before it knows which are admitted.
        index=empty_bytes + counters + _record_set(rows, rows + pending, buckets, expires),
        eviction=round(eviction),
        pending=_record_set(pending, pending, buckets, expires),
    )


def _record_set(records: int, arrivals: int, buckets: int, expires: bool) -> int:
    """Each bucket that one of `arrivals` IDs falls in has a group."""
    if not arrivals:
        return 0
    occupied = buckets * (1 - (1 - 1 / buckets) ** arrivals)
    groups = round(max(records * _MAP_BYTES, occupied * _GROUP_BYTES))
    # A table with a TTL is taken to be given a clock, so that a record's differs from its step.
    arrays = groups, records * _ID_BYTES, records * _USAGE_BYTES, records * _CLOCK_BYTES * expires
    per_bucket = _SET_BUCKET_BYTES + _OLDEST_CLOCK_BYTES * expires
    return _SET_BYTES + buckets * per_bucket + sum(map(core.resident_bytes, arrays))


def _queue(records: int, buckets: int) -> float:
    entries = min(records, records * _QUEUE_SHARE + buckets * _QUEUE_LEAST)
    return entries * _QUEUE_ENTRY_BYTES + (buckets * _QUEUE_BUCKET_BYTES if records else 0)
