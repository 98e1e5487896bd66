"""A store on workers, over loopback."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from zch.tools.bench.results import Comparison
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import HostedSide, Rival, check, compared, require, sample, timed
from zch.tools.bench.stores import Batch, Served, Training, team, workers_for
from zch.tools.bench.suite.embedded import beside_one_table
from zch.tools.bench.traffic import Positions, seeded_normal
from zch.transport.grpc import handover

_WORK = "Lookup + update over gRPC"
_HIDDEN = 256
# bfloat16 keeps 8 bits of a row, and a step's change is a part of that row.
BFLOAT16_ROUNDING = 0.05


class Reading(Served):
    def work(self, batch: Batch) -> list[Tensor]:
        return list(self.store.lookup({name: ids for name, (ids, _) in batch.items()}).values())

    def rows(self, positions: Positions) -> list[Tensor]:
        return []


def lookup(options: Options) -> Iterator[Comparison]:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        servers = [
            enter(HostedSide("peer.bare_grpc:Server", options)) for _ in range(options.world_size)
        ]
        ours = enter(Reading(options, enter(workers_for(options)).addresses))
        addresses = [server.call("address") for server in servers]
        theirs = enter(HostedSide("peer.bare_grpc:Client", options, addresses))
        rivals = {"bare grpcio": Rival(theirs, tolerance=0)}
        # The rows that the servers have ready.
        parts = torch.arange(max(options.batch_sizes)).tensor_split(options.world_size)
        check(ours, rivals, [torch.cat([torch.arange(len(part)) for part in parts])])
        yield from timed("Lookup over gRPC", options, ours, rivals)


def parameter_server(options: Options) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        enter, place = stack.enter_context, Path(directory, "ranks")
        for rank in range(options.world_size):
            enter(HostedSide("peer.parameter_server:Server", options, rank, place))
        theirs = enter(HostedSide("peer.parameter_server:Client", options, place))
        ours = enter(Served(options, enter(workers_for(options, shared_memory=True)).addresses))
        yield from compared(_WORK, ours, {"torch.distributed.rpc server": Rival(theirs)})


def shared_memory(options: Options) -> Iterator[Comparison]:
    with (
        workers_for(options, shared_memory=True) as workers,
        Served(options, workers.addresses) as ours,
        Training(options) as embedded,
    ):
        require(handover.is_enabled(), "shared memory is off; unset ZCH_SHARED_MEMORY")
        rivals = {"zch, embedded": Rival(embedded, tolerance=0)}
        yield from compared(f"{_WORK}, shared memory", ours, rivals)


def fleet(options: Options) -> Iterator[Comparison]:
    with team(options) as ours, team(replace(options, world_size=1, trainers=1)) as lone:
        rivals = {"zch, 1 worker, 1 trainer": Rival(lone)}
        check(ours, rivals, sample(ours.first))
        work = f"{_WORK}, world size {options.world_size}, trainers {options.trainers}"
        yield from timed(work, options, ours, rivals)


def many_tables(options: Options) -> Iterator[Comparison]:
    with _with_workers_cpu(options) as ours, _with_workers_cpu(replace(options, tables=1)) as one:
        work = f"{_WORK}, {options.tables:,} tables, {options.world_size} workers"
        yield from beside_one_table(work, ours, one)


@contextlib.contextmanager
def _with_workers_cpu(options: Options) -> Iterator[Served]:
    with workers_for(options) as workers, Served(options, workers.addresses) as side:
        side.count_cpu_time([process.pid for process in workers.processes])
        yield side


def wire(options: Options) -> Iterator[Comparison]:
    with team(options, "bfloat16") as ours, team(options) as exact:
        rivals = {"zch, float32": Rival(exact, tolerance=BFLOAT16_ROUNDING)}
        check(ours, rivals, sample(ours.first))
        yield from timed(f"{_WORK}, bfloat16", options, ours, rivals)


class Computing(Served):
    """Lookup, dense compute, update.

    The gradients are given rather than derived, so that stale rows must lead to the same store.
    """

    def __init__(self, options: Options, addresses: list[str]) -> None:
        super().__init__(options, addresses)
        self._layer = seeded_normal(options.dim, _HIDDEN).to(self.device)

    def work(self, batch: Batch) -> list[Tensor]:
        rows = self.store.lookup({name: ids for name, (ids, _) in batch.items()})
        self.learn(batch, rows)
        return list(rows.values())

    def learn(self, batch: Batch, rows: dict[str, Tensor]) -> None:
        for table in rows.values():
            for part in table.split(4096):  # Activations that stay in the cache.
                (part @ self._layer).relu_() @ self._layer.T
        self.store.update(batch)


class Prefetching(Computing):
    """Each call learns from the batch before, while its own rows arrive."""

    _waiting: tuple[Batch, dict[str, Tensor]] | None = None

    def work(self, batch: Batch) -> list[Tensor]:
        future = self.store.prefetch({name: ids for name, (ids, _) in batch.items()})
        self._catch_up()
        self._waiting = batch, future.result()
        return list(self._waiting[1].values())

    def rows(self, positions: Positions) -> list[Tensor]:
        self._catch_up()
        return super().rows(positions)

    def _catch_up(self) -> None:
        if self._waiting is not None:
            self.learn(*self._waiting)
        self._waiting = None


def prefetch(options: Options) -> Iterator[Comparison]:
    with (
        workers_for(options) as first,
        workers_for(options) as second,
        Prefetching(options, first.addresses) as ours,
        Computing(options, second.addresses) as plain,
    ):
        work = "Lookup, compute and update over gRPC, prefetch"
        yield from compared(work, ours, {"zch, no prefetch": Rival(plain, tolerance=1e-4)})
