"""`EmbeddingCollection` on a `KeyedJaggedTensor`, beside fused tables that do no hashing."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchrec import EmbeddingBagConfig

import zch
from zch.tools.bench.jagged import Jagged
from zch.tools.bench.pooled import features_of
from zch.tools.bench.results import Comparison
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import HostedSide, Probe, Rival, compared
from zch.tools.bench.suite.modules import MODEL_ROUNDING, StoreTables
from zch.tools.bench.traffic import Positions
from zch.torchrec.collections import EmbeddingBagCollection


class JaggedTables(Jagged, StoreTables):  # type: ignore[misc]  # `Jagged` decides what a batch is.
    def module(self) -> zch.EmbeddingCollection:
        return zch.EmbeddingCollection(self.store, features_of(self.options))


class KeyedTables(JaggedTables):
    """TorchRec's form of the same: one tensor out, and one gradient back."""

    def module(self) -> Any:
        configs = [EmbeddingBagConfig(1, self.options.dim, name) for name in self.options.names]
        return EmbeddingBagCollection(configs, self.store)

    def __init__(self, options: Options, model: str | None) -> None:
        super().__init__(options, model)
        self._joint = torch.empty(0)  # One for all batches, as the other side has.

    def batch(self, positions: Positions) -> tuple[Any, Tensor]:
        """With the other side's very gradients, side by side."""
        bags, dense = super().batch(positions)
        parts = self.gradients[: self.options.tables * len(dense)].split(len(dense))
        return bags, torch.cat(parts, 1, out=self._joint)

    def work(self, batch: Any) -> list[Tensor]:
        values = self._features(batch[0]).values()
        values.backward(batch[1])
        self.step_tables()
        return [values]

    def probe(self, positions: Positions) -> Probe:
        (values,), changes = super().probe(positions)
        return Probe(list(values.split(self.options.dim, 1)), changes)


def keyed(options: Options) -> Iterator[Comparison]:
    with JaggedTables(options, None) as theirs, KeyedTables(options, None) as ours:
        ours.count_cpu_time()
        theirs.count_cpu_time()
        work = f"zch.torchrec.EmbeddingBagCollection step, {_shape(options)}"
        yield from compared(work, ours, {"zch.EmbeddingCollection": Rival(theirs, tolerance=0)})


def step(options: Options) -> Iterator[Comparison]:
    with (
        HostedSide("peer.fused:FusedOpOnBags", options) as theirs,
        JaggedTables(options, None) as ours,
    ):
        ours.count_cpu_time()
        theirs.call("count_cpu_time")
        rivals = {"FBGEMM on ready row numbers": Rival(theirs)}
        yield from compared(f"EmbeddingCollection step, {_shape(options)}", ours, rivals)


def dlrm(options: Options) -> Iterator[Comparison]:
    with (
        HostedSide("peer.torchrec_tables:FusedTables", options, "dlrm") as theirs,
        JaggedTables(options, "dlrm") as ours,
    ):
        ours.count_cpu_time()
        theirs.call("count_cpu_time")
        rivals = {"fused TorchRec, no hashing": Rival(theirs, tolerance=MODEL_ROUNDING)}
        yield from compared(f"DLRM step, {_shape(options)}", ours, rivals)


def _shape(options: Options) -> str:
    sizes = "/".join(map(str, options.pooling_factors))
    return f"{options.tables:,} tables, bags of {sizes}"
