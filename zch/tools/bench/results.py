"""What the cases measure, and the arithmetic on it."""

import math
import statistics
from dataclasses import dataclass
from typing import TypeAlias

from zch.tools.bench.settings import Traffic


@dataclass(frozen=True)
class Timing:
    """The seconds of each batch, by round. `ids` are those of a batch; None for other work."""

    rounds: list[list[float]]
    ids: int | None = None
    cpu_time: bool = False  # Otherwise they are of the wall clock.

    @property
    def means(self) -> list[float]:
        """Within a round, the mean counts the rare slow batches, such as those that evict."""
        return [statistics.fmean(seconds) for seconds in self.rounds]

    @property
    def median(self) -> float:
        return statistics.median(self.means)

    @property
    def p99(self) -> float:
        """By nearest rank, so the slowest of fewer than 100 batches."""
        ordered = sorted(seconds for batches in self.rounds for seconds in batches)
        return ordered[math.ceil(99 * len(ordered) / 100) - 1]

    @property
    def rate(self) -> float:
        return (self.ids or 1) / self.median


@dataclass(frozen=True)
class Comparison:
    work: str
    beside: str
    ours: Timing
    theirs: Timing
    traffic: Traffic | None = None

    @property
    def ratio(self) -> float:
        return self.ours.rate / self.theirs.rate


@dataclass(frozen=True)
class Figure:
    work: str
    value: float
    unit: str
    detail: str = ""
    traffic: Traffic | None = None


Result: TypeAlias = Comparison | Figure
