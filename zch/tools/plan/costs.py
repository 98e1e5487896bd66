"""Bytes in memory, on disk and on the wire. Each constant names the code that it follows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from zch.checkpoint.layout import Layout
from zch.core.declarations import row_bytes, state_dim
from zch.core.records import Size
from zch.core.routing import BUCKETS, buckets_of_rank
from zch.tools.plan.demand import Demand

MIB = 2**20

# RecordSet: an ID, its Usage, and its clock. Tables with a TTL are taken to be given one.
_ID_BYTES, _USAGE_BYTES, _CLOCK_BYTES = 8, 12, 8
# IdMap: 9.6 IDs to a 64-byte group. Maps grow by halves, so on average they are 0.5 / ln 1.5 times
# as large as they need be, and GroupArena lets an eighth more lie retired.
_MAP_BYTES = 64 / 9.6 * 0.5 / math.log(1.5) * 9 / 8
_BUCKET_BYTES = 128  # Its two IdMaps, its counters and its first group.
# VictimQueue: 24-byte entries for 32 to 63 of every 256 records, and 16 more.
_QUEUE_BYTES, _QUEUE_BUCKET_BYTES = 24 * 47.5 / 256, 24 * 16
# RemovalLog: 16-byte entries for a quarter of the records, and 64 more.
_LOG_BYTES, _LOG_BUCKET_BYTES = 16 / 4, 16 * 64
# Pages: an array of this size is on huge pages, and half of the last is unused on average.
_HUGE_FROM, _HALF_HUGE_PAGE = 4 * MIB, MIB

# Measured: Python, NumPy and gRPC, with their threads running.
_PROCESS_BYTES = 62 * MIB
# gRPC, protobuf and NumPy copy a message about three times. Below the mmap threshold of
# keep_freed_memory, the event loop and each of four threads keep such copies in their own heap.
_COPIES, _HEAPS, _MMAP_THRESHOLD = 3, 5, 32 * MIB
# Measured: what the heaps keep beside larger copies, which go back to the system.
_KEPT_OF_ONE_STREAM, _KEPT_AT_MOST = 160 * MIB, 448 * MIB

# Assumed, not measured: torch with CUDA's libraries on the host, and CUDA's context on the device.
_CUDA_PROCESS_BYTES, _CUDA_CONTEXT_BYTES = 2048 * MIB, 1024 * MIB
# Those of row_pool and device_backend, which import torch.
SEGMENT_BYTES, SLICE_BYTES, COPIES_PER_SLICE = 2048 * MIB, 32 * MIB, 16

# Measured: headers and framing of a lookup, a prepare and a commit, and of a table within them.
_CALLS_BYTES, _TABLE_FRAMING_BYTES = 650, 120


class Memory(NamedTuple):
    """One worker's bytes in one place, by purpose."""

    rows: int = 0
    index: int = 0  # type: ignore[assignment]  # It hides tuple.index.
    eviction: int = 0
    pending: int = 0
    buffers: int = 0
    process: int = 0

    @property
    def of_tables(self) -> int:
        """What counts against --max-memory."""
        return self.rows + self.index + self.eviction + self.pending


def fullest_share(count: int, world_size: int) -> int:
    """The most that a worker is likely to get: the mean, and √(2 ln W) standard deviations."""
    mean = count / world_size
    return min(count, math.ceil(mean + math.sqrt(2 * mean * math.log(world_size))))


def fullest_size(demand: Demand, world_size: int) -> Size:
    rows, pending = (fullest_share(count, world_size) for count in demand.size)
    return Size(
        min(rows, demand.max_rows // world_size) if demand.max_rows else rows,
        min(pending, math.ceil(demand.most_pending / world_size)),
    )


def part_bytes(demands: Sequence[Demand], world_size: int) -> int:
    """One trainer's part of a step at one worker: an ID, its count and its gradient each."""
    return sum(fullest_share(d.ids_per_step, world_size) * (12 + 4 * d.table.dim) for d in demands)


def host_memory(demands: Sequence[Demand], world_size: int, trainers: int, cuda: bool) -> Memory:
    tables = Memory(*map(sum, zip(*(_of_table(d, world_size) for d in demands), strict=True)))
    buffers = _request_buffers(part_bytes(demands, world_size), trainers)
    if cuda:
        return tables._replace(rows=0, buffers=buffers, process=_CUDA_PROCESS_BYTES)
    return tables._replace(buffers=buffers, process=_PROCESS_BYTES)


def device_memory(
    demands: Sequence[Demand], world_size: int, trainers: int, max_memory: int
) -> Memory:
    rows = sum(fullest_size(d, world_size).rows * row_bytes(d.table) for d in demands)
    # A pool's last segment is up to an eighth empty, and is there twice while it grows.
    growth = min(rows, SEGMENT_BYTES, max_memory // 8) * 9 // 8
    step = trainers * part_bytes(demands, world_size)
    # The gradients, and the rows that were read for them.
    buffers = growth + 2 * step + COPIES_PER_SLICE * min(step, SLICE_BYTES)
    return Memory(rows=rows, buffers=buffers, process=_CUDA_CONTEXT_BYTES)


def checkpoint_bytes(demands: Sequence[Demand], world_size: int) -> int:
    """Of a full save's shard files."""
    held = [demand for demand in demands if any(demand.size)]
    tables = {demand.table.name: demand.table for demand in held}
    whole = Layout(tables, buckets_of_rank(0, world_size), {d.table.name: d.size for d in held})
    return whole.file_bytes + (world_size - 1) * whole.head_bytes


def traffic_bytes(demands: Sequence[Demand], world_size: int, trainers: int) -> int:
    """Of one lookup and one update by every trainer, in both directions, over all workers."""
    total = world_size * _CALLS_BYTES
    for demand in demands:
        # Out go the ID twice, its count and its gradient; back come its row and a flag.
        total += demand.ids_per_step * (21 + 8 * demand.table.dim)
        total += min(world_size, demand.ids_per_step) * _TABLE_FRAMING_BYTES
    return trainers * total


def _request_buffers(part: int, trainers: int) -> int:
    step = trainers * part
    if trainers == 1 and part >= _MMAP_THRESHOLD:
        return _COPIES * step + _KEPT_OF_ONE_STREAM
    # Half of the copies are of a part as it passes, and half of the whole step.
    return min(_HEAPS * _COPIES * (part + step) // 2, _COPIES * step + _KEPT_AT_MOST)


def _of_table(demand: Demand, world_size: int) -> Memory:
    table, buckets = demand.table, BUCKETS // world_size
    rows, pending = fullest_size(demand, world_size)

    def queue(records: int) -> float:
        return records * _QUEUE_BYTES + min(records, buckets) * _QUEUE_BUCKET_BYTES

    # Expiry and LRU share the queue by age.
    orders = {"lru" if table.ttl else None, table.eviction if demand.evicts else None} - {None}
    eviction = len(orders) * queue(rows)
    drops_pending = table.ttl is not None or demand.size.pending == demand.most_pending
    if drops_pending:
        eviction += queue(pending)
    if orders or drops_pending:
        eviction += (rows + pending) * _LOG_BYTES + buckets * _LOG_BUCKET_BYTES
    widths = _ID_BYTES, _USAGE_BYTES, _CLOCK_BYTES if table.ttl else 0, _MAP_BYTES
    return Memory(
        rows=_arrays(rows, 4 * table.dim, 4 * state_dim(table)),
        index=_arrays(rows, *widths) + buckets * _BUCKET_BYTES,
        eviction=round(eviction),
        pending=_arrays(pending, *widths),
    )


def _arrays(count: int, *widths: float) -> int:
    sizes = (round(count * width) for width in widths)
    return sum(size + _HALF_HUGE_PAGE * (size >= _HUGE_FROM) for size in sizes)
