"""zch's sides: a filled store, embedded or on workers, and one or several trainers on it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

import zch
from zch.serving.launch import Workers, local_workers
from zch.tools.bench.results import Timing
from zch.tools.bench.settings import Options, Traffic
from zch.tools.bench.sides import HostedSide, Probe, Side
from zch.tools.bench.traffic import Positions, known_rows

_FILL_STEPS = 32

Batch = dict[str, tuple[Tensor, Tensor]]
WireDtype = Literal["float32", "bfloat16"]


def tables_of(options: Options) -> list[zch.Table]:
    return [options.table(name) for name in options.names]


def embedded_store(options: Options, tables: Sequence[zch.Table] | None = None) -> zch.Store:
    return zch.Store(
        tables or tables_of(options),
        world_size=options.world_size,
        device=options.device,
        backend=options.backend,
    )


def workers_for(
    options: Options, *flags: str, shared_memory: bool = False
) -> contextlib.AbstractContextManager[Workers]:
    backend = [f"--backend={options.backend}"] if options.backend else []
    return local_workers(
        options.world_size,
        flags=[f"--device={options.device}", *backend, *flags],
        variables={} if shared_memory else {"ZCH_SHARED_MEMORY": "0"},
    )


class Training(Side):
    """Lookup + update, on a store that it fills and closes. By default an embedded one."""

    def __init__(self, options: Options, store: zch.Store | None = None) -> None:
        super().__init__(options)
        self.store = embedded_store(options) if store is None else store
        try:
            self.fill()
        except BaseException:
            self.store.close()
            raise

    def fill(self) -> None:
        options = self.options
        stretches = torch.arange(len(self.ids)).chunk(options.tables)
        for name, stretch in zip(options.names, stretches, strict=True):
            for part in stretch.tensor_split(fill_steps(options) // options.tables):
                mine = self.share(part)
                self.store.assign(name, self.ids[mine], known_rows(mine, options.dim))

    def share(self, values: Tensor) -> Tensor:
        """This trainer's part."""
        return values

    def work(self, batch: Batch) -> list[Tensor]:
        rows = self.store.lookup({name: ids for name, (ids, _) in batch.items()})
        self.store.update(batch)
        return list(rows.values())

    def rows(self, positions: Positions) -> list[Tensor]:
        ids = dict(zip(self.options.names, self.ids_at(positions), strict=True))
        return list(self.store.lookup(ids).values())

    def close(self) -> None:
        self.store.close()


def fill_steps(options: Options) -> int:
    """The same for any number of rows, since Adam's bias correction follows the store's step."""
    return -(-_FILL_STEPS // options.tables) * options.tables


class Served(Training):
    """One of the trainers on some workers. Together they do what a lone one would."""

    def __init__(
        self,
        options: Options,
        addresses: list[str],
        rank: int = 0,
        wire_dtype: WireDtype = "float32",
    ) -> None:
        self._rank, trainers = rank, options.trainers
        store = zch.connect(
            addresses, tables_of(options), rank=rank, trainers=trainers, wire_dtype=wire_dtype
        )
        super().__init__(options, store)
        self.gradients *= trainers  # The workers divide by it.

    def share(self, values: Tensor) -> Tensor:
        return values.tensor_split(self.options.trainers)[self._rank]

    def batch(self, positions: Positions) -> Batch:
        whole: Batch = super().batch(positions)
        return {name: (self.share(ids), self.share(grads)) for name, (ids, grads) in whole.items()}


class Team:
    """All trainers as one side. They step together, so the first one's times are everyone's."""

    def __init__(self, first: Served, others: Sequence[HostedSide]) -> None:
        self.first, self._others = first, [other.process for other in others]

    def probe(self, positions: Positions) -> Probe:
        probes = self._on_all("probe", positions)
        shares = zip(*(probe.outputs for probe in probes), strict=True)
        return Probe([torch.cat(table) for table in shares], probes[0].changes)

    def round(self, traffic: Traffic, number: int) -> Timing:
        timing: Timing = self._on_all("round", traffic, number)[0]
        return timing

    def _on_all(self, method: str, *args: Any) -> list[Any]:
        for other in self._others:
            other.begin(method, *args)
        return [getattr(self.first, method)(*args), *(other.finish() for other in self._others)]


@contextlib.contextmanager
def team(options: Options, wire_dtype: WireDtype = "float32") -> Iterator[Team]:
    with workers_for(options) as workers, contextlib.ExitStack() as stack:
        others = [
            stack.enter_context(
                HostedSide("stores:Served", options, workers.addresses, rank, wire_dtype)
            )
            for rank in range(1, options.trainers)
        ]
        yield Team(stack.enter_context(Served(options, workers.addresses, 0, wire_dtype)), others)
