"""Times contenders in turns, so that the machine's drift falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from zch.errors import ZchError


def require(holds: object, what: str) -> None:
    if not holds:
        raise ZchError(f"the benchmark is not valid: {what}")


@dataclass(frozen=True)
class Workload:
    live_ids: int = 1_260_000
    batch: int = 65_536
    dim: int = 64
    rounds: int = 9
    # A round is one eviction interval of TorchRec's MCH, so that each pays for one eviction.
    batches_per_round: int = 10
    device: str = "cpu"

    def population(self, count: int | None = None, seed: int = 0) -> torch.Tensor:
        """Distinct IDs in random order; not negative, as TorchRec reserves -1."""
        generator = torch.Generator().manual_seed(seed)
        size = count or self.live_ids
        high_bits = torch.randint(2**30, (size,), generator=generator)
        return high_bits << 32 | torch.randperm(size, generator=generator)

    def batches(self, population: torch.Tensor, zipf: bool = False) -> Callable[[], torch.Tensor]:
        """Draws batches: evenly, or by Zipf's law with exponent 1.05."""
        generator = torch.Generator().manual_seed(1)
        ranks = torch.arange(1, len(population) + 1, dtype=torch.float64)
        cumulative = (ranks ** (-1.05 if zipf else 0)).cumsum(0)
        # Popular IDs must not be neighbours in anyone's memory just because they came first.
        shuffled = population[torch.randperm(len(population), generator=generator)]

        def draw() -> torch.Tensor:
            points = torch.rand(self.batch, dtype=torch.float64, generator=generator)
            return shuffled[torch.searchsorted(cumulative, points * cumulative[-1])]

        return draw


@dataclass(frozen=True)
class Rate:
    """Millions of IDs a second, over the rounds."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.1f} ({self.low:.1f}-{self.high:.1f})"


Contender = tuple[Callable[[], Any], Callable[[Any], object]]


def race(workload: Workload, contenders: Mapping[str, Contender]) -> list[Rate]:
    """Each contender is (make a batch, work on it). Only the work is timed, after a warm-up."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(workload.rounds + 1):
        for name, (draw, work) in contenders.items():
            batches = [draw() for _ in range(workload.batches_per_round)]
            start = time.perf_counter()
            for batch in batches:
                work(batch)
            rates[name].append(workload.batch * len(batches) / (time.perf_counter() - start) / 1e6)
    return [Rate(statistics.median(r[1:]), min(r[1:]), max(r[1:])) for r in rates.values()]
