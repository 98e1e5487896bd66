"""A store on a process group, beside TorchRec's `DistributedModelParallel`."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

import zch
from zch.tools.bench.pooled import features_of
from zch.tools.bench.ranks import RankSide, hosted, own_part
from zch.tools.bench.results import Figure, Result
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import Rival, check, timed
from zch.tools.bench.stores import tables_of
from zch.tools.bench.traffic import Sampler, known_rows

_PEERS = {
    "TorchRec with MCH, row-wise": ("peer.sharded_tables:WithMch",),
    "TorchRec, no hashing, table-wise": ("peer.sharded_tables:Unhashed", "table_wise"),
    "TorchRec, no hashing, row-wise": ("peer.sharded_tables:Unhashed", "row_wise"),
}


class GroupTables(RankSide):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._store = zch.Store(tables_of(options), backend=options.backend, group=dist.group.WORLD)
        stretches = torch.arange(len(self.ids)).chunk(options.tables)
        for name, own in zip(options.names, map(own_part, stretches), strict=True):
            self._store.assign(name, self.ids[own], known_rows(own, options.dim))
        self.attach(zch.EmbeddingCollection(self._store, features_of(options)), None)
        self._optimizer = zch.StoreOptimizer(self._store)

    def step_tables(self) -> None:
        self._optimizer.step()

    def close(self) -> None:
        self._store.close()


def step(options: Options) -> Iterator[Result]:
    sizes = "/".join(map(str, options.pooling_factors))
    work = f"Step on {options.world_size} ranks, {options.tables:,} tables, bags of {sizes}"
    with (
        hosted(options, {"zch": ("suite.group:GroupTables",)}, peer=False) as own,
        hosted(options, _PEERS, peer=True) as peers,
    ):
        ours, rivals = own["zch"], {name: Rival(side) for name, side in peers.items()}
        last, size = options.traffic[-1], options.world_size
        counts = [size * count for count in options.ids_in_bags(last.batch_size // size)]
        check(ours, rivals, Sampler(options, last.distribution)(counts, seed=0))
        yield from timed(work, options, ours, rivals)
        for traffic in options.traffic:
            theirs = (f"{n}: {side.bytes_sent(traffic) / 1e6:,.1f} MB" for n, side in peers.items())
            sent = ours.bytes_sent(traffic) / 1e6
            yield Figure(f"{work}: sent by all ranks", sent, "MB", "; ".join(theirs), traffic)
