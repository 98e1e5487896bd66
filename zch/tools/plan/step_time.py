"""How long one lookup and one update take over a network, from measured costs of calls and bytes.

Each trainer and each worker has a machine, or at least a core and a link, to itself. A step is
three rounds of calls. In each, the bytes pass a trainer, the link and a worker, in pieces.
"""

from collections.abc import Sequence
from typing import NamedTuple

from zch.limits import PIECE_BYTES
from zch.tools.plan import costs
from zch.tools.plan.demand import Demand

# The keys are in the JSON, so they are public; the words may change.
LIMITS = {
    "calls": "the CPU time of its calls",
    "bytes": "the CPU time of its rows",
    "bandwidth": "the bandwidth",
    "delay": "the round trips",
}

# Seconds of one core, measured on the machine of docs/performance.md. docs/world-size.md has how.
_TRAINER_CALL, _WORKER_CALL = 0.45e-3, 0.65e-3
_TRAINER_BYTE, _WORKER_BYTE = 0.85e-9, 0.85e-9
# What no transfer overlaps: to deduplicate IDs, to find and check them, and to apply gradients.
_TRAINER_ID, _WORKER_ID, _APPLIED_BYTE = 45e-9, 40e-9, 0.27e-9


class Network(NamedTuple):
    gbits: float  # Of each machine's link, in each direction.
    round_trip_ms: float


USUAL_NETWORK = Network(gbits=25, round_trip_ms=0.2)


class StepTime(NamedTuple):
    seconds: float
    limit: str  # What takes the most of them: a key of LIMITS.


def step_time(
    demands: Sequence[Demand], world_size: int, trainers: int, network: Network
) -> StepTime:
    ids = sum(demand.ids_per_step for demand in demands)
    rows = sum(4 * demand.table.dim * demand.ids_per_step for demand in demands)
    # A worker's load, for each ID or byte of one trainer.
    load = trainers * costs.fullest_share(ids, world_size) / max(ids, 1)
    spent = dict.fromkeys(LIMITS, 0.0)
    spent["bytes"] += ids * _TRAINER_ID + load * (ids * _WORKER_ID + rows * _APPLIED_BYTE)
    lookup, prepare, commit = costs.lookup_bytes(demands) + 9 * ids, rows + 12 * ids, 0
    for size in (lookup, prepare, commit) if world_size > 1 else (lookup, prepare):
        stages = [
            {"calls": world_size * _TRAINER_CALL, "bytes": size * _TRAINER_BYTE},
            {"bandwidth": max(1, load) * size / (network.gbits * 1e9 / 8)},
            {"calls": trainers * _WORKER_CALL, "bytes": load * size * _WORKER_BYTE},
        ]
        slowest = max(stages, key=lambda stage: sum(stage.values()))
        pieces = max(world_size, trainers, size // PIECE_BYTES)
        # As in any pipeline, the other stages add only the time of one piece.
        for stage in stages:
            for cause, seconds in stage.items():
                spent[cause] += seconds if stage is slowest else seconds / pieces
        spent["delay"] += network.round_trip_ms / 1e3
    return StepTime(sum(spent.values()), max(spent, key=spent.__getitem__))
