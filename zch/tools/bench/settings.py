"""What a case is run with."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from zch.tables import Table
from zch.tools.logs.events import LogSpec
from zch.tools.train.settings import LABEL_MODELS, Descent, Settings

T = TypeVar("T")

# Each with its name in a report. Only cases ask for "distinct".
DISTRIBUTIONS = {"uniform": "uniform", "zipf": "Zipf", "log": "the log", "distinct": "distinct"}
POOLINGS = ("sum", "mean")  # torch has no sparse gradient for "max".


class Traffic(NamedTuple):
    distribution: str
    batch_size: int


@dataclass(frozen=True)
class Options:
    """Each field is a flag. `rows` and a batch size count IDs over all tables and trainers."""

    tables: int = 1
    rows: int = 1_260_000
    dim: int = 64
    batch_sizes: tuple[int, ...] = (65_536,)
    pooling_factors: tuple[int, ...] = (20,)
    poolings: tuple[tuple[str, ...], ...] = (("sum",),)
    distributions: tuple[str, ...] = ("uniform", "zipf")
    log: LogSpec | None = None
    optimizer: str = "rowwise-adagrad"
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    models: tuple[str, ...] = LABEL_MODELS
    backend: str | None = None
    device: str = "cpu"
    threads: int = 1
    world_size: int = 1
    trainers: int = 1
    rounds: int = 9
    seconds: float = 600.0
    gbits: float = 1.0
    round_trip_ms: float = 1.0

    @property
    def names(self) -> list[str]:
        return [f"t{number}" for number in range(self.tables)]

    @property
    def rows_per_table(self) -> int:
        return self.rows // self.tables

    @property
    def traffic(self) -> list[Traffic]:
        return [Traffic(kind, size) for size in self.batch_sizes for kind in self.distributions]

    def table(self, name: str = "t0") -> Table:
        descent = Descent(self.optimizer, self.lr, self.momentum, self.weight_decay)
        return Settings(dim=self.dim, tables=descent).table(name)

    def per_table(self, values: Sequence[T]) -> list[T]:
        return list(itertools.islice(itertools.cycle(values), self.tables))

    def ids_per_sample(self) -> list[int]:
        """By table, where a sample has a bag for each of the table's poolings."""
        pairs = zip(
            self.per_table(self.pooling_factors), self.per_table(self.poolings), strict=True
        )
        return [factor * len(poolings) for factor, poolings in pairs]

    def ids_in_bags(self, batch_size: int) -> list[int]:
        """By table, in as many whole samples as fit in the batch."""
        per_sample = self.ids_per_sample()
        return [batch_size // sum(per_sample) * count for count in per_sample]


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")
