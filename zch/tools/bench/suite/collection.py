"""`EmbeddingCollection` on a `KeyedJaggedTensor`, beside fused tables that do no hashing."""

from collections.abc import Iterator

import zch
from zch.tools.bench.jagged import Jagged
from zch.tools.bench.pooled import features_of
from zch.tools.bench.results import Comparison
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import HostedSide, Rival, compared
from zch.tools.bench.suite.modules import MODEL_ROUNDING, StoreTables


class JaggedTables(Jagged, StoreTables):  # type: ignore[misc]  # `Jagged` decides what a batch is.
    def module(self) -> zch.EmbeddingCollection:
        return zch.EmbeddingCollection(self.store, features_of(self.options))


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
