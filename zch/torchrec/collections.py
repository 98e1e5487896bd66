"""Stand-ins for TorchRec's `EmbeddingBagCollection` and `EmbeddingCollection`, on a store."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torchrec
from torch import Tensor

from zch.errors import InvalidInput
from zch.nn.bags import Feature, Features, Inputs
from zch.nn.collection import Collection
from zch.nn.frozen.freezer import Freezer
from zch.nn.keyed_jagged import read_keyed_jagged
from zch.store import Store, client_of
from zch.tables import Optimizer
from zch.torchrec import batches, configs
from zch.torchrec.faces import BagsFace, SequencesFace
from zch.torchrec.frozen import FrozenBags, FrozenSequences

R = TypeVar("R")

_FLOATS_PER_ASSIGN = 2**24


class _OnConfigs(Collection[R]):
    def __init__(
        self,
        features: Mapping[str, Feature],
        tables: Sequence[Any],
        store: Store | None,
        optimizer: Optimizer | None,
        device: Any,
    ) -> None:
        place = configs.device_for(device)
        super().__init__(configs.store_for(tables, store, optimizer, place), features)
        self._all = Features(features)
        if device is not None:
            self.to(place)

    @property
    def store(self) -> Store:
        """It holds the rows. Pass it to `zch.Optimizer` or `zch.StoreOptimizer`, and save it."""
        return self._pending.store

    def _read_keys(self, jagged: Any, keys: list[str], inverse: Tensor | None) -> Inputs:
        places = batches.places_of(keys, jagged.keys())
        if inverse is not None or len(set(places)) < len(places):
            jagged = batches.spelled_out(jagged, self._all.names, places, inverse)
            places = list(range(len(places)))
        return read_keyed_jagged(self._all, np.array(places, np.int64), jagged)

    def _take_weights(self, tables: torch.nn.ModuleDict) -> None:
        """With several trainers, those of the first, as DDP takes."""
        is_first = client_of(self.store).team.trainer.rank == 0
        for name, table in tables.items():
            weight = table.get_parameter("weight").detach()
            most = max(1, _FLOATS_PER_ASSIGN // weight.shape[1])
            for first in range(0, len(weight), most):
                rows = weight[first : first + most * is_first]
                self.store.assign(name, torch.arange(first, first + len(rows)), rows)


class EmbeddingBagCollection(BagsFace, _OnConfigs[Any]):
    """Takes a `KeyedJaggedTensor` of raw IDs, and gives a `KeyedTensor`, as TorchRec's does.

    Args:
        tables: `EmbeddingBagConfig`s. Their `num_embeddings` limits neither IDs nor rows.
        store: One with tables of those names. By default it makes one, which is sharded over the
            ranks if `torch.distributed` has several.
        is_weighted: Each ID's row is multiplied by its weight in the batch.
        optimizer: That of the tables which it makes, such as `zch.optim.Adagrad(lr=0.1)`.
        device: Where those tables live.
    """

    def __init__(
        self,
        tables: Sequence[Any],
        store: Store | None = None,
        is_weighted: bool = False,
        *,
        optimizer: Optimizer | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        tables = configs.checked_configs(tables, torchrec.EmbeddingBagConfig)
        features = {
            name: Feature(c.name, _pooling(c, is_weighted), weighted=bool(is_weighted))
            for name, _, c in configs.outputs_of(tables)
        }
        super().__init__(features, tables, store, optimizer, device)
        self._describe(tables, bool(is_weighted))

    @classmethod
    def from_torchrec(
        cls, module: Any, store: Store | None = None, *, optimizer: Optimizer | None = None
    ) -> Self:
        """With the configs and weights of TorchRec's collection. Its row n becomes ID n."""
        device = _device_of(module, torchrec.EmbeddingBagCollection)
        tables, is_weighted = module.embedding_bag_configs(), module.is_weighted()
        made = cls(tables, store, is_weighted, optimizer=optimizer, device=device)
        made._take_weights(module.embedding_bags)
        return made

    def _read(self, inputs: Any) -> Inputs:
        jagged, inverse = self._checked(inputs)
        read = self._read_keys(jagged, self._keys, inverse)
        if len(set(read.shapes)) > 1:
            raise InvalidInput(
                "the KeyedJaggedTensor's keys have different numbers of bags; pass its "
                "inverse_indices, which say which of them each sample has"
            )
        return read if read.learned else read.side_by_side()

    def _result(self, inputs: Any, read: Inputs, outputs: list[Tensor]) -> Any:
        return self._keyed(outputs[0] if read.bags.side_by_side else torch.cat(outputs, 1))

    def _frozen(self, freezer: Freezer) -> torch.nn.Module:
        features = freezer.features(self.store, self._all.declared)
        return FrozenBags(features, self._configs, self._is_weighted)


class EmbeddingCollection(SequencesFace, _OnConfigs[dict[str, Any]]):
    """Takes a `KeyedJaggedTensor` of raw IDs, and gives a `JaggedTensor` of rows per feature.

    Args:
        tables: `EmbeddingConfig`s of one dim.
        need_indices: Each result has its IDs as its weights.
        store, optimizer, device: As for `EmbeddingBagCollection`.
    """

    def __init__(
        self,
        tables: Sequence[Any],
        store: Store | None = None,
        need_indices: bool = False,
        *,
        optimizer: Optimizer | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        tables = configs.checked_configs(tables, torchrec.EmbeddingConfig)
        if len(dims := sorted({config.embedding_dim for config in tables})) > 1:
            raise InvalidInput(f"the tables have the dims {dims}; use a collection for each")
        outputs = configs.outputs_of(tables)
        features = {name: Feature(config.name, weighted=False) for name, _, config in outputs}
        super().__init__(features, tables, store, optimizer, device)
        self._describe(tables, bool(need_indices))

    @classmethod
    def from_torchrec(
        cls, module: Any, store: Store | None = None, *, optimizer: Optimizer | None = None
    ) -> Self:
        """With the configs and weights of TorchRec's collection. Its row n becomes ID n."""
        device = _device_of(module, torchrec.EmbeddingCollection)
        tables, need_indices = module.embedding_configs(), module.need_indices()
        made = cls(tables, store, need_indices, optimizer=optimizer, device=device)
        made._take_weights(module.embeddings)
        return made

    def _read(self, inputs: Any) -> Inputs:
        return self._read_keys(batches.keyed_jagged(inputs), self._keys, None)

    def _result(self, inputs: Any, read: Inputs, outputs: list[Tensor]) -> dict[str, Any]:
        return self._jagged(batches.keyed_jagged(inputs), outputs)

    def _frozen(self, freezer: Freezer) -> torch.nn.Module:
        features = freezer.features(self.store, self._all.declared)
        return FrozenSequences(features, self._configs, self._need_indices)


def _pooling(config: Any, is_weighted: bool) -> Any:
    pooling = config.pooling.value.lower()
    if pooling != "sum" and (is_weighted or pooling != "mean"):
        allowed = "SUM, as the collection is weighted" if is_weighted else "SUM or MEAN"
        raise InvalidInput(f"table {config.name!r} has pooling {pooling.upper()}; use {allowed}")
    return pooling


def _device_of(module: Any, kind: type) -> torch.device:
    if not isinstance(module, kind):
        raise InvalidInput(
            f"from_torchrec takes TorchRec's {kind.__name__}, not {type(module).__name__}. Save a "
            "sharded one, or one with collision modules, and use zch import-torchrec"
        )
    device: torch.device = next(module.parameters()).device  # type: ignore[attr-defined]
    if device.type == "meta":
        raise InvalidInput(
            "the module is on the meta device, so it has no weights; pass its configs to "
            f"zch.torchrec.{kind.__name__} instead"
        )
    return device
