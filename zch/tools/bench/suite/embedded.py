"""Lookup + update on an embedded store: beside FBGEMM, and beside itself in other shapes."""

import importlib.util
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from zch.tables import Eviction
from zch.tools.bench.results import Comparison
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import (
    HostedSide,
    Rival,
    check,
    compared,
    require,
    require_agreement,
    sample,
    timed,
)
from zch.tools.bench.stores import Batch, Training, embedded_store, fill_steps
from zch.tools.bench.traffic import Positions

_WORK = "Lookup + update"
_NEW_ONE_IN = 10


def train(options: Options) -> Iterator[Comparison]:
    with (
        HostedSide("peer.collision_modules:MchThenFusedOp", options) as with_mch,
        HostedSide("peer.fused:FusedOp", options) as alone,
        Training(options) as ours,
    ):
        rivals = {
            "TorchRec MCH, then FBGEMM": Rival(with_mch),
            "FBGEMM on ready row numbers": Rival(alone),
        }
        yield from compared(_WORK, ours, rivals)


def threads(options: Options) -> Iterator[Comparison]:
    with (
        HostedSide("stores:Training", replace(options, threads=1)) as one,
        Training(options) as ours,
    ):
        rival = Rival(one, _rounding_of_backend(options))
        yield from compared(f"{_WORK}, {options.threads} threads", ours, {"zch, 1 thread": rival})


def scale(options: Options) -> Iterator[Comparison]:
    with Training(replace(options, rows=options.rows // 10)) as small, Training(options) as ours:
        rivals = {f"zch, {len(small.ids):,} live IDs": Rival(small)}
        check(ours, rivals, sample(small))
        yield from timed(f"{_WORK}, {options.rows:,} live IDs", options, ours, rivals)


def tables(options: Options) -> Iterator[Comparison]:
    with Training(options) as ours, Training(replace(options, tables=1)) as one:
        yield from beside_one_table(f"{_WORK}, {options.tables} tables", ours, one)


def many_tables(options: Options) -> Iterator[Comparison]:
    with Training(options) as ours, Training(replace(options, tables=1)) as one:
        ours.count_cpu_time()
        one.count_cpu_time()
        yield from beside_one_table(f"{_WORK}, {options.tables:,} tables", ours, one)


def beside_one_table(work: str, ours: Training, one: Training) -> Iterator[Comparison]:
    while one.store.step < ours.store.step:  # For Adam's bias correction.
        one.store.update({})
    beside, positions = "zch, 1 table", sample(ours)
    require_agreement(ours.probe(positions), one.probe([torch.cat(positions)]), beside, 1e-4)
    yield from timed(work, ours.options, ours, {beside: Rival(one)})


def shards(options: Options) -> Iterator[Comparison]:
    with Training(options) as ours, Training(replace(options, world_size=1)) as one:
        ours.count_cpu_time()
        one.count_cpu_time()
        work = f"{_WORK}, {options.tables:,} tables, world size {options.world_size}"
        rival = Rival(one, _rounding_of_backend(options))
        yield from compared(work, ours, {"zch, world size 1": rival})


def _rounding_of_backend(options: Options) -> float:
    """Only the native backend promises the same bits."""
    return 0 if options.backend in (None, "native") else 1e-4


def backends(options: Options) -> Iterator[Comparison]:
    """IDs and gradients start on the options' device, and looked-up rows end there."""
    for backend in [options.backend] if options.backend else _other_backends(options):
        native_store = embedded_store(replace(options, device="cpu", backend="native"))
        with (
            Training(options, native_store) as native,
            Training(replace(options, backend=backend)) as ours,
        ):
            work = f"{_WORK}, {backend} on {options.device}"
            rival = Rival(native, 0) if backend == "native" else Rival(native)
            yield from compared(work, ours, {"zch, native backend": rival})


def _other_backends(options: Options) -> list[str]:
    others = ["torch"] if options.device == "cpu" else ["native", "torch"]
    if not importlib.util.find_spec("fbgemm_gpu"):
        return others
    from zch.engine.tensor.fbgemm_segment import obstacle

    return others if obstacle(options.table()) else [*others, "fbgemm"]


class Churning(Training):
    """Half the rows are in steady use, and a tenth of each batch goes to the other half.

    With an eviction policy the table is full, and that tenth is of IDs never seen before.
    """

    def __init__(self, options: Options, eviction: Eviction) -> None:
        self._evicts, self._numbers = eviction is not None, itertools.count(1)
        table = options.table()
        if eviction is not None:
            table = replace(table, capacity=options.rows, eviction=eviction)
        super().__init__(options, embedded_store(options, [table]))

    def fill(self) -> None:
        (name,), half = self.options.names, len(self.ids) // 2
        room = self.store.stats()[name].max_rows
        others = self._unseen(2 * room) if room else self.ids[half:]
        for ids in (others, self.ids[:half], self.ids[:half]):
            for part in ids.tensor_split(fill_steps(self.options)):
                self.store.update({name: (part, torch.zeros(len(part), self.options.dim))})

    def _unseen(self, count: int) -> Tensor:
        return -(next(self._numbers) << 32) - torch.arange(count)  # The population is not negative.

    def batch(self, positions: Positions) -> Batch:
        (drawn,), half = positions, len(self.ids) // 2
        new, mixed = len(drawn) // _NEW_ONE_IN, drawn % half
        mixed[:new] += half
        batch: Batch = super().batch([mixed])
        if self._evicts:
            batch[self.options.names[0]][0][:new] = self._unseen(new)
        return batch

    def evicted(self) -> int:
        return self.store.stats()[self.options.names[0]].evicted


def evict(options: Options) -> Iterator[Comparison]:
    policies: tuple[Eviction, ...] = ("lru", "lfu")
    for eviction in policies:
        with Churning(options, eviction) as full, Churning(options, None) as roomy:
            rivals = {"zch, no eviction and no new IDs": Rival(roomy)}
            # Too few IDs for a new one, which only one of the sides would get.
            check(full, rivals, [sample(full)[0][: _NEW_ONE_IN - 1] % (options.rows // 2)])
            evicted, step = full.evicted(), full.store.step
            work = f"{_WORK}, full table of {options.rows:,}, {eviction}"
            results = list(timed(work, options, full, rivals))
            per_step = (full.evicted() - evicted) / (full.store.step - step)
        new = sum(size // _NEW_ONE_IN for size in options.batch_sizes) / len(options.batch_sizes)
        require(0.9 * new <= per_step <= 1.2 * new, f"{per_step:.0f} evictions a step, not {new:g}")
        yield from results
