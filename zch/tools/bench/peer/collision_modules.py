"""TorchRec's two collision modules, filled with the population and given room to spare."""

from typing import Any

import torch
from torch import Tensor
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule
from torchrec.sparse.jagged_tensor import JaggedTensor

from zch.core.routing import BUCKETS
from zch.tools.bench.peer.fused import Batch, FusedOp
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import Remapping
from zch.tools.bench.timing import BATCHES_PER_ROUND
from zch.tools.bench.traffic import population

_CPU = torch.device("cpu")


def _slots(module: Any, ids: Tensor) -> Tensor:
    feature = JaggedTensor(values=ids, lengths=torch.tensor([len(ids)]))
    slots: Tensor = module({"f": feature})["f"].values()
    return slots


def _mch_size(options: Options) -> int:
    return options.rows_per_table * 11 // 10 + 2  # The last slot is for unknown IDs.


def _filled_mch(options: Options, ids: Tensor) -> Any:
    """In training mode. It admits IDs at the end of an interval, and its first batch sets how
    many it can remember until then."""
    module = MCHManagedCollisionModule(
        _mch_size(options), _CPU, LRU_EvictionPolicy(), BATCHES_PER_ROUND
    )
    size = max(max(options.batch_sizes) // options.tables, -(-len(ids) // BATCHES_PER_ROUND))
    for batch in ids[torch.arange(size * BATCHES_PER_ROUND) % len(ids)].split(size):
        _slots(module, batch)
    return module


class HashModule(Remapping):
    """Half full, in eval mode. Its CPU op cannot insert, so we probe for it."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        ids, per_bucket = self.ids, 2 * len(self.ids) // BUCKETS + 16
        self._module = HashZchManagedCollisionModule(per_bucket * BUCKETS, _CPU, BUCKETS).eval()
        owners = self._module._hash_zch_identities.data.view(-1)
        slots = self.slots(ids)  # In an empty table, each ID falls back to where probing starts.
        while len(ids):
            free = owners[slots] == -1
            owners[slots[free]] = ids[free]
            unplaced = owners[slots] != ids
            ids, slots = ids[unplaced], slots[unplaced]
            slots = slots - slots % per_bucket + (slots + 1) % per_bucket

    def slots(self, ids: Tensor) -> Tensor:
        return _slots(self._module, ids)


class Mch(Remapping):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._module = _filled_mch(options, self.ids)

    def slots(self, ids: Tensor) -> Tensor:
        return _slots(self._module, ids)


class MchThenFusedOp(FusedOp):
    def __init__(self, options: Options) -> None:
        stretches = population(options).chunk(options.tables)
        self._modules = [_filled_mch(options, ids) for ids in stretches]
        super().__init__(options, _mch_size(options))

    def row_numbers(self, table: int, positions: Tensor) -> Tensor:
        module = self._modules[table]
        slots = _slots(module.eval(), self.ids[positions])
        module.train()
        return slots

    def keys(self, positions: Tensor) -> Tensor:
        return self.ids[positions]

    def work(self, batch: Batch) -> tuple[Tensor, ...]:
        ids, offsets, gradients = batch
        slots = list(map(_slots, self._modules, ids.chunk(self.options.tables)))
        return super().work((torch.cat(slots) if slots[1:] else slots[0], offsets, gradients))
