"""Which world sizes fit the memory at hand, by the rules by which workers refuse a step."""

from collections.abc import Sequence
from dataclasses import dataclass

from zch import limits
from zch.core.declarations import row_bytes
from zch.core.routing import WORLD_SIZES
from zch.engine.placement import Placement
from zch.engine.spill import HOST
from zch.tools.plan import costs
from zch.tools.plan.demand import Demand
from zch.tools.plan.spilling import LEAST_CACHED_SHARE, Spill, spill_of
from zch.tools.plan.step_time import USUAL_NETWORK, Network, StepTime, step_time

# A worker's defaults, which lie in a layer above this. Tests hold the two together.
HOST_SHARE, GPU_SHARE = 0.7, 0.8
LEAST_REPLY_BYTES, LEAST_STEP_BYTES = 2**24, 2**28
# The keys are in the JSON, so they are public; the words may change.
OBSTACLES = {
    "memory": "over --memory",
    "max_memory": "tables over --max-memory",
    "host_memory": "over --host-memory",
    "rows": "too many rows for a shard",
    "step": "step too large",
    "cache": "under a tenth of the rows in memory",
}


@dataclass(frozen=True)
class Setup:
    memory: int  # Of one worker, on the device that holds its rows.
    device: str = "cpu"
    host_memory: int | None = None  # Of one worker beside a GPU. None sets no limit.
    trainers: int = 1
    network: Network = USUAL_NETWORK
    backend: str | None = None
    spills: bool = False

    @property
    def placement(self) -> Placement:
        """This machine need not have the device."""
        backend = self.backend or ("auto" if self.device == "cuda" else "native")
        spill = HOST if self.device == "cuda" else "any directory"
        return Placement(self.device, backend, spill=spill if self.spills else None)

    @property
    def max_memory(self) -> int:
        return int(self.memory * (GPU_SHARE if self.device == "cuda" else HOST_SHARE))

    @property
    def request_budget(self) -> int:
        host = self.host_memory if self.device == "cuda" else self.memory
        return (
            self.max_memory if host is None else min(self.max_memory, int(host * HOST_SHARE) // 4)
        )


@dataclass(frozen=True)
class Estimate:
    """Memory is the fullest worker's; the checkpoint and the traffic are of all together."""

    world_size: int
    host: costs.Memory
    device: costs.Memory | None
    checkpoint: int
    traffic: int
    step: StepTime
    obstacle: str | None  # Why it does not fit: a key of OBSTACLES.
    spill: Spill | None = None


def estimates(demands: Sequence[Demand], setup: Setup) -> list[Estimate]:
    return [estimate(demands, setup, world_size) for world_size in WORLD_SIZES]


def estimate(demands: Sequence[Demand], setup: Setup, world_size: int) -> Estimate:
    host, device = costs.worker_memory(
        demands, setup.placement, world_size, setup.trainers, setup.max_memory
    )
    obstacle = _lack_of_memory(setup, host, device) or _passed_limit(demands, setup, world_size)
    spill = None
    if setup.spills:
        home = host if device is None else device
        room = min(setup.max_memory - home.of_tables, setup.memory - sum(home))
        spill = spill_of(demands, world_size, setup.trainers, room, to_disk=device is None)
        obstacle = obstacle or _lack_of_cache(demands, setup, world_size, room, spill)
        rows = sum(costs.fullest_size(d, world_size).rows * row_bytes(d.table) for d in demands)
        home = home._replace(rows=home.rows + round(spill.cached_share * rows))
        host, device = (home, None) if device is None else (host, home)
    return Estimate(
        world_size,
        host,
        device,
        costs.checkpoint_bytes(demands, world_size),
        costs.traffic_bytes(demands, world_size, setup.trainers),
        step_time(demands, world_size, setup.trainers, setup.network),
        obstacle,
        spill,
    )


def _lack_of_cache(
    demands: Sequence[Demand], setup: Setup, world_size: int, room: int, spill: Spill
) -> str | None:
    ids = [costs.fullest_share(setup.trainers * d.ids_per_step, world_size) for d in demands]
    step = sum(count * row_bytes(d.table) for count, d in zip(ids, demands, strict=True))
    if setup.device == "cpu" and step > room:
        return "step"
    return "cache" if spill.cached_share < LEAST_CACHED_SHARE else None


def _lack_of_memory(setup: Setup, host: costs.Memory, device: costs.Memory | None) -> str | None:
    home = host if device is None else device
    if sum(home) > setup.memory:
        return "memory"
    if home.of_tables > setup.max_memory:
        return "max_memory"
    if setup.host_memory is not None and sum(host) > setup.host_memory:
        return "host_memory"
    return None


def _passed_limit(demands: Sequence[Demand], setup: Setup, world_size: int) -> str | None:
    if any(costs.fullest_size(demand, world_size).rows > limits.MAX_SLOTS for demand in demands):
        return "rows"
    # A lookup's reply is a little smaller than the part, and its request much smaller.
    part, budget = costs.part_bytes(demands, world_size), setup.request_budget
    ids = sum(costs.fullest_share(demand.ids_per_step, world_size) for demand in demands)
    if (
        part > min(max(budget, LEAST_REPLY_BYTES), limits.MAX_REPLY_BYTES)
        or part * setup.trainers > max(budget, LEAST_STEP_BYTES)
        or 8 * ids > limits.MAX_REQUEST_BYTES
    ):
        return "step"
    return None
