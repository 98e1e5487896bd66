"""A side of a comparison: how it is fed, checked against another, and timed."""

import abc
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from zch.errors import ZchError
from zch.tools.bench import processes
from zch.tools.bench.clocks import CpuClock
from zch.tools.bench.results import Comparison, Timing
from zch.tools.bench.settings import Options, Traffic
from zch.tools.bench.timing import BATCHES_PER_ROUND, race, seconds_on
from zch.tools.bench.traffic import Positions, Sampler, population, seeded_normal

# Sides may sum in different orders, and Adagrad turns a sum near zero into a whole stride.
ROUNDING = 0.01
_ROUNDING_OF_A_WEIGHT = 1e-7


def require(holds: object, what: str) -> None:
    if not holds:
        raise ZchError(f"the benchmark is not valid: {what}")


class Probe(NamedTuple):
    """What a side's work gave, and how far it moved the rows. Both are by table."""

    outputs: list[Tensor]
    changes: list[Tensor]


def require_agreement(ours: Probe, theirs: Probe, beside: str, tolerance: float) -> None:
    """`tolerance` is relative, over all values. With 0, their bits must be equal."""
    for what, *both in zip(Probe._fields, ours, theirs, strict=True):
        a, b = (torch.cat([t.flatten() for t in parts or [torch.empty(0)]]) for parts in both)
        same = torch.equal(a, b)
        if not same and tolerance and a.shape == b.shape:
            allowed = tolerance * a.norm() + _ROUNDING_OF_A_WEIGHT * len(a) ** 0.5
            same = bool((a - b).norm() <= allowed)
        require(same, f"zch's {what} differ from those of: {beside}")


class Contender(Protocol):
    def probe(self, positions: Positions) -> Probe: ...

    def round(self, traffic: Traffic, number: int) -> Timing: ...


class Side(abc.ABC):
    """Holds the population, with its known rows. Only `work` is timed."""

    def __init__(self, options: Options) -> None:
        self.options, self.ids = options, population(options)
        self.device = torch.device(options.device)
        self._samplers: dict[str, Sampler] = {}
        self._cpu_clock: CpuClock | None = None

    def count_cpu_time(self, worker_pids: Sequence[int] = (), own: bool = True) -> None:
        """Times later rounds by the CPU of this process and its workers, not by the wall clock."""
        self._cpu_clock = CpuClock(worker_pids, own)

    @functools.cached_property
    def gradients(self) -> Tensor:
        rows = seeded_normal(max(self.options.batch_sizes), self.options.dim)
        return (0.01 * rows).to(self.device)

    def counts(self, batch_size: int) -> list[int]:
        """The IDs of a batch, by table."""
        return [batch_size // self.options.tables] * self.options.tables

    def draw(self, traffic: Traffic, seed: int) -> Positions:
        if traffic.distribution not in self._samplers:
            self._samplers[traffic.distribution] = Sampler(self.options, traffic.distribution)
        return self._samplers[traffic.distribution](self.counts(traffic.batch_size), seed)

    def batch(self, positions: Positions) -> Any:
        """What `work` takes. By default `{table: (ids, gradients)}`."""
        counts = [len(part) for part in positions]
        gradients = self.gradients[: sum(counts)].split(counts)
        pairs = zip(self.ids_at(positions), gradients, strict=True)
        return dict(zip(self.options.names, pairs, strict=True))

    def ids_at(self, positions: Positions) -> list[Tensor]:
        return [self.ids[part].to(self.device) for part in positions]

    @abc.abstractmethod
    def work(self, batch: Any) -> Sequence[Tensor]: ...

    def rows(self, positions: Positions) -> list[Tensor]:
        """Copies of the present weights, if `work` changes any."""
        return []

    def probe(self, positions: Positions) -> Probe:
        """Two unlike steps, since the first alone would not show the optimizer's state."""
        before = self.rows(positions)
        outputs = [part.detach().to("cpu", copy=True) for part in self.work(self.batch(positions))]
        self.gradients = self.gradients.roll(1, 1)
        self.work(self.batch(positions))
        pairs = zip(self.rows(positions), before, strict=True)
        return Probe(outputs, [(new - old).cpu() for new, old in pairs])

    def round(self, traffic: Traffic, number: int) -> Timing:
        seeds = range(number * BATCHES_PER_ROUND, (number + 1) * BATCHES_PER_ROUND)
        batches = [self.batch(self.draw(traffic, seed)) for seed in seeds]
        clock = self._cpu_clock or time.perf_counter
        seconds = [seconds_on(clock, self._finish, batch) for batch in batches]
        ids = sum(self.counts(traffic.batch_size))
        return Timing([seconds], ids, cpu_time=self._cpu_clock is not None)

    def _finish(self, batch: Any) -> None:
        self.work(batch)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def close(self) -> None:  # noqa: B027 - most have nothing to close
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class HostedSide:
    """A side in a process of its own, named as "module:class" within this package."""

    def __init__(self, side: str, options: Options, *args: Any) -> None:
        self.process = processes.Hosted(
            f"{__package__}.{side}",
            options,
            *args,
            threads=options.threads,
            peer=side.startswith("peer."),
        )

    def call(self, method: str, *args: Any) -> Any:
        self.process.begin(method, *args)
        return self.process.finish()

    def probe(self, positions: Positions) -> Probe:
        probe: Probe = self.call("probe", positions)
        return probe

    def round(self, traffic: Traffic, number: int) -> Timing:
        timing: Timing = self.call("round", traffic, number)
        return timing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.__exit__()


class Rival(NamedTuple):
    side: Contender
    tolerance: float = ROUNDING


def check(ours: Contender, rivals: Mapping[str, Rival], positions: Positions) -> None:
    expected = ours.probe(positions)
    for beside, rival in rivals.items():
        require_agreement(expected, rival.side.probe(positions), beside, rival.tolerance)


def timed(
    work: str, options: Options, ours: Contender, rivals: Mapping[str, Rival]
) -> Iterator[Comparison]:
    sides = [ours, *(rival.side for rival in rivals.values())]
    for traffic in options.traffic:
        own, *others = race(options.rounds, [functools.partial(s.round, traffic) for s in sides])
        for beside, theirs in zip(rivals, others, strict=True):
            yield Comparison(work, beside, own, theirs, traffic)


def compared(work: str, ours: Side, rivals: Mapping[str, Rival]) -> Iterator[Comparison]:
    check(ours, rivals, sample(ours))
    yield from timed(work, ours.options, ours, rivals)


def sample(side: Side) -> Positions:
    """The batch for a check. The last distribution is the one with most repeats, by default."""
    return side.draw(side.options.traffic[-1], seed=0)


class Remapping(Side):
    """A side whose work gives each ID a slot."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._mark = 0

    @abc.abstractmethod
    def slots(self, ids: Tensor) -> Tensor: ...

    def mark_ids(self, bits: int) -> None:
        """Sets these bits in the IDs of later batches."""
        self._mark = bits

    def batch(self, positions: Positions) -> Tensor:
        return self.ids[positions[0]] | self._mark

    def work(self, batch: Tensor) -> list[Tensor]:
        return [self.slots(batch)]

    def probe(self, positions: Positions) -> Probe:
        """Sides number their slots differently, so each slot is named by the ID that owns it."""
        slots = self.slots(self.ids)
        require(len(slots.unique()) == len(slots), f"IDs share a slot in {type(self).__name__}")
        (found,) = self.work(self.batch(positions))
        owners = torch.full((int(torch.cat([slots, found]).max()) + 1,), -1)
        owners[slots] = self.ids
        return Probe([owners[found]], [])
