"""Bytes in a worker, on disk and on the wire. What its engine takes, the engine says."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from zch.checkpoint.layout import Layout
from zch.core.declarations import is_bfloat16
from zch.core.records import Size
from zch.core.routing import BUCKETS, buckets_of_rank
from zch.engine.memory import ExpectedTable
from zch.engine.placement import Placement
from zch.tools.plan.demand import Demand

MIB = 2**20

# Measured: Python, NumPy and gRPC, with their threads running.
_PROCESS_BYTES = 62 * MIB
# Fitted: the heaps keep the messages of some steps, or else some of a step's pieces.
_STEPS_OF_MESSAGES, _MOST_MESSAGE_BYTES = 6, 24 * MIB
# Several trainers' step is there as parts, as sums and merged. Fitted: what is kept for reuse.
_MERGE_COPIES, _KEPT_STEPS, _KEPT_AT_MOST = 3, 2, 448 * MIB
# Fitted: what a busy worker holds beside those copies, whatever the size of its steps.
_BUSY_BYTES = 12 * MIB

# Assumed, not measured: torch with CUDA's libraries on the host, and CUDA's context on the device.
_CUDA_PROCESS_BYTES, _CUDA_CONTEXT_BYTES = 2048 * MIB, 1024 * MIB

# Measured: the headers and framing of a lookup, a prepare and a commit.
_CALLS_BYTES = 725
# A table's number, dim and size in a lookup; in a step, those and its two rates.
_TABLE_FRAMING_BYTES = 16 + 32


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


def worker_memory(
    demands: Sequence[Demand], placement: Placement, world_size: int, trainers: int, max_memory: int
) -> tuple[Memory, Memory | None]:
    """The fullest worker's on the host, and on its GPU if it has one. Without a cache of rows."""
    tables = [
        ExpectedTable(
            d.table, fullest_size(d, world_size), d.overflows, d.size.pending == d.most_pending
        )
        for d in demands
    ]
    part = part_bytes(demands, world_size)
    engine = placement.estimate_memory(tables, BUCKETS // world_size, trainers * part, max_memory)
    requests = _BUSY_BYTES + _request_buffers(part, trainers)
    host = Memory(index=engine.index, eviction=engine.eviction, pending=engine.pending)
    if placement.device == "cpu":
        buffers = requests + engine.workspace + trainers * part * placement.spills_to_disk
        return host._replace(rows=engine.rows, buffers=buffers, process=_PROCESS_BYTES), None
    device = Memory(rows=engine.rows, buffers=engine.workspace, process=_CUDA_CONTEXT_BYTES)
    return host._replace(rows=engine.spilled, buffers=requests, process=_CUDA_PROCESS_BYTES), device


def checkpoint_bytes(demands: Sequence[Demand], world_size: int) -> int:
    """Of a full save's shard files."""
    held = [demand for demand in demands if any(demand.size)]
    tables = {demand.table.name: demand.table for demand in held}
    whole = Layout(tables, buckets_of_rank(0, world_size), {d.table.name: d.size for d in held})
    return whole.file_bytes + (world_size - 1) * whole.head_bytes


def traffic_bytes(demands: Sequence[Demand], world_size: int, trainers: int) -> int:
    """Of one lookup and one update by every trainer, in both directions, over all workers."""
    named = [demand for demand in demands if demand.ids_per_step]
    # Each worker is told of every table of the call, even of those where it owns no ID.
    framing = world_size * (_CALLS_BYTES + len(named) * _TABLE_FRAMING_BYTES)
    # Out go the ID twice, its count and its gradient; back come its row and a flag.
    arrays = sum(d.ids_per_step * (21 + 4 * d.table.dim) for d in named) + lookup_bytes(demands)
    return trainers * (framing + arrays)


def lookup_bytes(demands: Sequence[Demand]) -> int:
    """Of the rows that one trainer gets for a step."""
    named = [demand for demand in demands if demand.ids_per_step]
    width = 2 if all(is_bfloat16(demand.table) for demand in named) else 4
    return width * sum(demand.ids_per_step * demand.table.dim for demand in named)


def _request_buffers(part: int, trainers: int) -> int:
    step = trainers * part
    messages = min(_STEPS_OF_MESSAGES * step, _MOST_MESSAGE_BYTES)
    if trainers == 1:
        return messages + step + step // 4  # The worker's own copy, with room to be reused.
    return messages + _MERGE_COPIES * step + min(_KEPT_STEPS * step, _KEPT_AT_MOST)
