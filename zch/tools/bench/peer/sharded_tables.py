"""TorchRec's `DistributedModelParallel` on CPUs, with the fused kernel and its optimizer."""

from typing import Any

import torch
from torch import Tensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from zch.tools.bench.jagged import keyed
from zch.tools.bench.peer.torchrec_tables import optimizer_of
from zch.tools.bench.ranks import RankSide, own_part
from zch.tools.bench.settings import Options
from zch.tools.bench.timing import BATCHES_PER_ROUND
from zch.tools.bench.traffic import STRANGER_BIT, Positions, known_rows

_META = torch.device("meta")


class _Sharded(RankSide):
    def bags_of(self, rows: int) -> Any:
        options = self.options
        configs = [
            EmbeddingBagConfig(rows, options.dim, name, feature_names=[name])
            for name in options.names
        ]
        bags, (kind, settings) = (
            EmbeddingBagCollection(configs, device=_META),
            optimizer_of(options),
        )
        apply_optimizer_in_backward(kind, bags.parameters(), settings)
        return bags

    def shard(self, module: Any, sharder: Any, sharding: str) -> None:
        size, names = self.options.world_size, self.options.names
        ways = {
            name: sharding_plan.row_wise()
            if sharding == "row_wise"
            else sharding_plan.table_wise(
                rank=number * size // len(names)
            )  # In the outputs' order.
            for number, name in enumerate(names)
        }
        plan = sharding_plan.construct_module_sharding_plan(
            module, ways, sharder, size, size, "cpu"
        )
        for table in plan.values():
            table.compute_kernel = "fused"
        self.model = DistributedModelParallel(
            module, device=self.device, plan=ShardingPlan({"": plan}), sharders=[sharder]
        )

    def set_known_rows(self, row_numbers: list[Tensor]) -> None:
        """`row_numbers` has one for each ID of each table."""
        state, stretches = self.model.state_dict(), self.stretches()
        for name, numbers, stretch in zip(self.options.names, row_numbers, stretches, strict=True):
            (weight,) = (v for key, v in state.items() if key.endswith(f"bags.{name}.weight"))
            for shard in weight.local_shards():
                own = numbers - shard.metadata.shard_offsets[0]
                here = (own >= 0) & (own < len(shard.tensor))
                shard.tensor.data[own[here]] = known_rows(stretch[here], self.options.dim)

    def stretches(self) -> Positions:
        return list(torch.arange(len(self.ids)).chunk(self.options.tables))

    def pooled(self, features: Any) -> Any:
        return self.model(features).wait()

    def batch(self, positions: Positions) -> tuple[Any, Tensor]:
        features, dense = super().batch(positions)
        by_table = self.gradients[: len(positions) * len(dense)].unflatten(0, (len(positions), -1))
        return features, by_table.transpose(0, 1).flatten(1)

    def work(self, batch: tuple[Any, Tensor]) -> list[Tensor]:
        features, gradients = batch
        rows: Tensor = self.pooled(features).values()
        rows.backward(gradients)
        return list(rows.detach().chunk(self.options.tables, 1))

    def read(self, features: Any) -> list[Tensor]:
        rows: Tensor = self.pooled(features).values()
        return list(rows.chunk(self.options.tables, 1))

    def step_tables(self) -> None:
        """The backward pass has done it."""


class Unhashed(_Sharded):
    """On ready row numbers."""

    def __init__(self, options: Options, sharding: str) -> None:
        super().__init__(options)
        self.shard(self.bags_of(options.rows_per_table), EmbeddingBagCollectionSharder(), sharding)
        self.set_known_rows(self.ids_at(self.stretches()))

    def ids_at(self, positions: Positions) -> list[Tensor]:
        return [part % self.options.rows_per_table for part in positions]


class WithMch(_Sharded):
    """It evicts once a round, and has room to spare on each rank."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        size = options.world_size * (options.rows_per_table * 11 // 10 // options.world_size + 64)
        bags, policy = self.bags_of(size), mc_modules.LRU_EvictionPolicy()
        modules = {
            name: mc_modules.MCHManagedCollisionModule(
                size, _META, policy, BATCHES_PER_ROUND, input_hash_size=STRANGER_BIT
            )
            for name in options.names
        }
        collisions = mc_modules.ManagedCollisionCollection(modules, bags.embedding_bag_configs())
        module = ManagedCollisionEmbeddingBagCollection(bags, collisions, True)
        self.shard(module, ManagedCollisionEmbeddingBagCollectionSharder(), "row_wise")
        # FBGEMM cannot reset rows on a CPU. Only the first IDs need it, and those are set below.
        self.model.module._evict = lambda evictions: None
        self._admit_all()
        ids = self.ids_at(self.stretches())
        with torch.no_grad():
            slots = self.model.eval()(keyed(options.names, ids, len(ids[0])))[1].wait()
        self.set_known_rows([slots[name].values() for name in options.names])
        self.model.train()
        self.model.module._return_remapped_features = False  # That would be another all-to-all.

    def _admit_all(self) -> None:
        """It admits at the end of an interval, and its first batch sets how much it remembers."""
        options, ids = self.options, list(map(own_part, self.ids_at(self.stretches())))
        usual = max(self.counts(max(options.batch_sizes))) // options.world_size
        size = max(
            usual, 2 * options.rows_per_table // options.world_size // BATCHES_PER_ROUND + 64
        )
        for batch in torch.arange(size * BATCHES_PER_ROUND).split(size):
            with torch.no_grad():
                self.pooled(keyed(options.names, [own[batch % len(own)] for own in ids], size))

    def pooled(self, features: Any) -> Any:
        return self.model(features)[0].wait()
