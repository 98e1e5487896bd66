"""What `zch.freeze` puts in the place of the collections."""

from typing import Any

import torch

from zch.nn.frozen.features import FrozenFeatures
from zch.torchrec import batches
from zch.torchrec.faces import BagsFace, SequencesFace


class FrozenBags(BagsFace):
    def __init__(self, features: FrozenFeatures, configs: list[Any], is_weighted: bool) -> None:
        super().__init__()
        self.features = features
        self._describe(configs, is_weighted)

    def forward(self, inputs: Any, count: bool = True) -> Any:
        jagged, inverse = self._checked(inputs)
        outputs = _rows(self.features, self._keys, jagged)
        if inverse is not None:
            outputs = [r.index_select(0, bags) for r, bags in zip(outputs, inverse, strict=True)]
        return self._keyed(torch.cat(outputs, 1))

    def prefetch(self, inputs: Any) -> Any:
        return inputs


class FrozenSequences(SequencesFace):
    def __init__(self, features: FrozenFeatures, configs: list[Any], need_indices: bool) -> None:
        super().__init__()
        self.features = features
        self._describe(configs, need_indices)

    def forward(self, inputs: Any, count: bool = True) -> dict[str, Any]:
        jagged = batches.keyed_jagged(inputs)
        return self._jagged(jagged, _rows(self.features, self._keys, jagged))

    def prefetch(self, inputs: Any) -> Any:
        return inputs


def _rows(features: FrozenFeatures, keys: list[str], jagged: Any) -> list[torch.Tensor]:
    outputs = features.keyed(dict(enumerate(batches.places_of(keys, jagged.keys()))), jagged)
    return [outputs[feature] for feature in range(len(keys))]
