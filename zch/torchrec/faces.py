"""What TorchRec's models ask of a collection, whether it is on a store or frozen."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec.modules import embedding_modules
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedTensor

from zch.errors import InvalidInput
from zch.torchrec import batches
from zch.torchrec.configs import outputs_of


class _Face(torch.nn.Module):
    def _name_outputs(self, configs: list[Any]) -> None:
        outputs = outputs_of(configs)
        self._configs = configs
        self._names = [output.name for output in outputs]
        self._keys = [output.key for output in outputs]
        self._dims = [output.config.embedding_dim for output in outputs]

    @property
    def device(self) -> torch.device:
        return next(itertools.chain(self.parameters(), self.buffers())).device


class BagsFace(_Face):
    def _describe(self, configs: list[Any], is_weighted: bool) -> None:
        self._name_outputs(configs)
        self._is_weighted = is_weighted

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def _checked(self, inputs: Any) -> tuple[Any, Tensor | None]:
        """The batch, and each output's inverse indices, if it has those."""
        jagged = batches.keyed_jagged(inputs)
        if self._is_weighted and jagged.weights_or_none() is None:
            raise InvalidInput(
                "the collection is weighted, but the KeyedJaggedTensor has no weights; pass some, "
                "or leave is_weighted out"
            )
        return jagged, batches.inverse_indices(jagged, self._keys)

    def _keyed(self, values: Tensor) -> Any:
        return KeyedTensor(self._names, self._dims, values)


class SequencesFace(_Face):
    def _describe(self, configs: list[Any], need_indices: bool) -> None:
        self._name_outputs(configs)
        self._need_indices = need_indices

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_dim(self) -> int:
        return int(self._dims[0])

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_names_by_table(self) -> list[list[str]]:
        names = iter(self._names)
        return [[next(names) for _ in config.feature_names] for config in self._configs]

    def _jagged(self, jagged: Any, rows: Sequence[Tensor]) -> dict[str, Any]:
        lengths = jagged.lengths().split(jagged.stride_per_key())
        ids = [None] * len(lengths)
        if self._need_indices:
            ids = jagged.values().split(jagged.length_per_key())
        places = batches.places_of(self._keys, jagged.keys())
        return {
            name: JaggedTensor(own, ids[key], lengths[key])
            for name, own, key in zip(self._names, rows, places, strict=True)
        }


# For `isinstance`, in models that check.
embedding_modules.EmbeddingBagCollectionInterface.register(BagsFace)
embedding_modules.EmbeddingCollectionInterface.register(SequencesFace)
