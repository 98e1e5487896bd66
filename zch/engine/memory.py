"""What an engine would take to hold tables that do not exist yet. `Placement` picks the model.

The core is asked for all that a table of two records can tell. What shows only at scale is a
constant here, which names the code that it follows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zch.core.native import core
from zch.core.records import Size
from zch.core.routing import BUCKETS, buckets_of
from zch.core.schema import Schema, number_of
from zch.engine.tensor import sizes
from zch.tables import Table

# IdMap: 9.6 IDs to a group. Maps grow by halves, so on average they are 0.5 / ln 1.5 times as large
# as they need be, and GroupArena lets an eighth more lie retired.
_GROUP_BYTES = 64
_MAP_BYTES = _GROUP_BYTES / 9.6 * 0.5 / math.log(1.5) * 9 / 8
# VictimQueue: 24-byte entries for 32 to 63 of every 256 records, and for up to 16 more a bucket.
_QUEUE_ENTRY_BYTES, _QUEUE_SHARE, _QUEUE_LEAST, _QUEUE_BUCKET_BYTES = 24, 47.5 / 256, 16, 74
# RemovalLog: 16-byte entries for a quarter of the records, and for 64 more a bucket.
_LOG_BYTES, _LOG_BUCKET_BYTES = 16 / 4, 16 * 64 + 34
# Pages: an array of this size is on huge pages, and half of the last is unused on average.
_HUGE_FROM, _HALF_HUGE_PAGE = 4 * 2**20, 2**20
# PagePool: smaller arrays, from this size on, share huge pages, and leave holes there as they grow.
_POOL_FROM, _POOL_SLACK = 16 * 2**10, 0.2
# RecordSet: IDs and Usages lie in two arrays, and what else a record has in a third.
_ID_BYTES, _USAGE_BYTES = 8, 12

_CANDIDATES = np.arange(16 * BUCKETS, dtype=np.int64)
_TWO_IDS_OF_BUCKET_0 = _CANDIDATES[buckets_of(_CANDIDATES) == 0][:2]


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


class _UnitBytes(NamedTuple):
    """The core's figures for one table on one shard."""

    weights: int
    state: int
    table: int
    record_set: int  # Live or pending, once it is used, without its records and groups.
    record: int
    counters: int


def of_host_engine(
    tables: Sequence[ExpectedTable], buckets: int, serve_dtype: str | None
) -> EngineMemory:
    row_format, parts = core.RowFormat[serve_dtype or "training"], []
    for expected in _written(tables):
        unit = _unit_bytes(expected.table, buckets, row_format)
        rows = _resident(expected.size.rows * unit.weights, expected.size.rows * unit.state)
        parts.append(_of_index(expected, buckets, unit)._replace(rows=rows))
    return _total(parts)


def of_tensor_engine(
    tables: Sequence[ExpectedTable], buckets: int, step_bytes: int, max_memory: int
) -> EngineMemory:
    parts = []
    for expected in _written(tables):
        unit = _unit_bytes(expected.table, buckets, core.RowFormat.training)
        pages = math.ceil(expected.size.rows / sizes.PAGE_ROWS)
        rows = pages * sizes.PAGE_ROWS * (unit.weights + unit.state)
        parts.append(_of_index(expected, buckets, unit)._replace(rows=rows))
    total = _total(parts)
    # A pool's last segment is up to an eighth empty, and is there twice while it grows.
    growth = min(total.rows, sizes.segment_bytes(max_memory)) * 9 // 8
    # The gradients, and the rows that were read for them.
    return total._replace(workspace=growth + 2 * step_bytes + sizes.workspace_bytes(step_bytes))


def _written(tables: Sequence[ExpectedTable]) -> list[ExpectedTable]:
    """A table costs nothing until its first write."""
    return [expected for expected in tables if any(expected.size)]


def _total(parts: Sequence[EngineMemory]) -> EngineMemory:
    return EngineMemory(*map(sum, zip(*parts, strict=True)))


def _unit_bytes(table: Table, buckets: int, row_format: core.RowFormat) -> _UnitBytes:
    shard = core.ShardIndex(0, buckets, row_format)
    shard.declare(Schema({table.name: table}, 0).native)
    opened = shard.open(number_of(table.name))
    # A table with a TTL is taken to be given a clock, so that a record's differs from its step.
    usage = np.array([[1, 1, 1 if table.ttl is None else 2]], np.int64)
    seen = [opened.footprint().index]
    for ids in _TWO_IDS_OF_BUCKET_0.reshape(2, 1):
        opened.index.load(False, ids, usage, np.empty(1, np.int32))
        seen.append(opened.footprint().index)
    opened.index.set_counters(np.array([[0, 1, 0, 0]], np.int64))
    empty, with_one, with_two = seen
    state, record = 4 * opened.rows.state_dim, with_two - with_one
    return _UnitBytes(
        weights=opened.growth(1, 0).rows - state,
        state=state,
        table=empty,
        record_set=with_one - empty - record - _GROUP_BYTES,
        record=record,
        counters=opened.footprint().index - with_two,
    )


def _of_index(expected: ExpectedTable, buckets: int, unit: _UnitBytes) -> EngineMemory:
    table, (rows, pending) = expected.table, expected.size
    expires = table.ttl is not None
    # Expiry and LRU share the queue by age.
    orders = {"lru" if expires else None, table.eviction if expected.overflows else None} - {None}
    drops_pending = expires or expected.pending_overflows
    eviction = len(orders) * _queue(rows, buckets) + drops_pending * _queue(pending, buckets)
    if orders or drops_pending:
        eviction += (rows + pending) * _LOG_BYTES + buckets * _LOG_BUCKET_BYTES
    counters = unit.counters if expires or expected.overflows else 0
    return EngineMemory(
        # A step makes room for a row for every new ID, before it knows which are admitted.
        index=unit.table + counters + _record_set(rows, rows + pending, buckets, unit),
        eviction=round(eviction),
        pending=_record_set(pending, pending, buckets, unit),
    )


def _record_set(records: int, arrivals: int, buckets: int, unit: _UnitBytes) -> int:
    """Each bucket that one of `arrivals` IDs falls in has a group."""
    if not arrivals:
        return 0
    occupied = buckets * (1 - (1 - 1 / buckets) ** arrivals)
    groups = round(max(records * _MAP_BYTES, occupied * _GROUP_BYTES))
    widths = _ID_BYTES, _USAGE_BYTES, unit.record - _ID_BYTES - _USAGE_BYTES
    return unit.record_set + _resident(groups, *(records * width for width in widths))


def _queue(records: int, buckets: int) -> float:
    entries = min(records, records * _QUEUE_SHARE + buckets * _QUEUE_LEAST)
    return entries * _QUEUE_ENTRY_BYTES + (buckets * _QUEUE_BUCKET_BYTES if records else 0)


def _resident(*arrays: int) -> int:
    return sum(size + _slack(size) for size in arrays)


def _slack(size: int) -> int:
    if size >= _HUGE_FROM:
        return _HALF_HUGE_PAGE
    return round(size * _POOL_SLACK) if size >= _POOL_FROM else 0
