"""Sides whose work is collective: a process for each rank of a Gloo group, and what they share."""

import contextlib
import functools
import os
import pkgutil
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zch.tools.bench import processes
from zch.tools.bench.jagged import Jagged, keyed
from zch.tools.bench.results import Timing
from zch.tools.bench.settings import Options, Traffic
from zch.tools.bench.sides import Probe
from zch.tools.bench.traffic import Positions, seeded_normal


class RankSide(Jagged):
    """One rank's part of a side. It draws all ranks' samples, and takes its own."""

    def counts(self, batch_size: int) -> list[int]:
        size = self.options.world_size
        return [size * count for count in self.options.ids_in_bags(batch_size // size)]

    @functools.cached_property
    def gradients(self) -> Tensor:
        bags = max(self.options.batch_sizes) // min(self.options.pooling_factors)
        return 0.01 * seeded_normal(bags // self.options.world_size, self.options.dim)

    def batch(self, positions: Positions) -> tuple[Any, Tensor]:
        batch = super().batch([own_part(drawn) for drawn in positions])
        dist.barrier()  # Or the first timed step would wait for a rank that is still drawing.
        return batch

    def rows(self, positions: Positions) -> list[Tensor]:
        """Of the first few IDs, as bags of one."""
        count = min(1000, *map(len, positions))
        ids = self.ids_at([drawn[:count] for drawn in positions])
        with torch.no_grad():
            return self.read(keyed(self.options.names, ids, count))

    def read(self, features: Any) -> list[Tensor]:
        return list(self._features(features).values())

    def bytes_sent(self, traffic: Traffic) -> int:
        """In one step, as the kernel counts this process's writes. Gloo's sends are such."""
        batch, before = self.batch(self.draw(traffic, seed=0)), _bytes_written()
        self.work(batch)
        dist.barrier()
        return _bytes_written() - before


def own_part(values: Tensor) -> Tensor:
    return values.tensor_split(dist.get_world_size())[dist.get_rank()]


def _bytes_written() -> int:
    (count,) = re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())
    return int(count)


class Rank:
    """A process of the group, which may host several sides."""

    def __init__(self, options: Options, rank: int, path: str, sides: Mapping[str, Any]) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=options.world_size)
        self._sides = {
            name: pkgutil.resolve_name(f"{__package__}.{factory}")(options, *arguments)
            for name, (factory, *arguments) in sides.items()
        }

    def call(self, side: str, method: str, *arguments: Any) -> Any:
        return getattr(self._sides[side], method)(*arguments)

    def close(self) -> None:
        for side in self._sides.values():
            side.close()


class GroupSide:
    """All ranks as one side. They step together, so the first one's times are everyone's."""

    def __init__(self, name: str, ranks: list[processes.Hosted]) -> None:
        self._name, self._ranks = name, ranks

    def probe(self, positions: Positions) -> Probe:
        probes = self._on_all("probe", positions)
        return Probe([rows for probe in probes for rows in probe.outputs], probes[0].changes)

    def round(self, traffic: Traffic, number: int) -> Timing:
        timing: Timing = self._on_all("round", traffic, number)[0]
        return timing

    def bytes_sent(self, traffic: Traffic) -> int:
        return sum(self._on_all("bytes_sent", traffic))

    def _on_all(self, method: str, *arguments: Any) -> list[Any]:
        for rank in self._ranks:
            rank.begin("call", self._name, method, *arguments)
        return [rank.finish() for rank in self._ranks]


@contextlib.contextmanager
def hosted(
    options: Options, sides: Mapping[str, Any], peer: bool
) -> Iterator[dict[str, GroupSide]]:
    """`sides` has a name for each, and its "module:class" with any further arguments."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        start = functools.partial(processes.Hosted, threads=options.threads, peer=peer)
        ranks = [
            stack.enter_context(start(f"{__name__}:Rank", options, rank, f"{folder}/group", sides))
            for rank in range(options.world_size)
        ]
        yield {name: GroupSide(name, ranks) for name in sides}
