"""What `zch.freeze` puts in each module's place. They take the same arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zch.core.routing import BUCKETS
from zch.nn.bags import names_among
from zch.nn.frozen import formulas
from zch.nn.frozen.features import FrozenFeatures, as_int64
from zch.nn.frozen.index import FrozenIndex, sorted_keys
from zch.nn.keyed_jagged import check_is_full_batch
from zch.nn.nested import is_nested, unnested
from zch.nn.one_by_one import Given, as_dense, given_of, is_jagged


class FrozenEmbedding(torch.nn.Module):
    def __init__(self, features: FrozenFeatures) -> None:
        super().__init__()
        self.features, self.embedding_dim = features, features.dims[0]

    def forward(self, input: Any, count: bool = True) -> Tensor:
        return _read(self.features, {0: Given(input)}, ["the input"])[0]


class FrozenEmbeddingBag(torch.nn.Module):
    def __init__(self, features: FrozenFeatures, include_last_offset: bool) -> None:
        super().__init__()
        self.features, self.embedding_dim = features, features.dims[0]
        self._include_last_offset = bool(include_last_offset)

    def forward(
        self,
        input: Any,
        offsets: Any = None,
        per_sample_weights: Tensor | None = None,
        count: bool = True,
    ) -> Tensor:
        given = Given(input, offsets, per_sample_weights, self._include_last_offset)
        return _read(self.features, {0: given}, ["the input"])[0]


class FrozenCollection(torch.nn.Module):
    def __init__(self, names: Sequence[str], features: FrozenFeatures) -> None:
        super().__init__()
        self.features = features
        self._places = {name: place for place, name in enumerate(names)}
        self._labels = [f"feature {name!r}" for name in names]

    def forward(self, inputs: Any, count: bool = True) -> dict[str, Tensor]:
        if not isinstance(inputs, Mapping):
            check_is_full_batch(inputs)
        keys = list(inputs.keys())
        places = {name: self._places[name] for name in names_among(keys, self._places)}
        if isinstance(inputs, Mapping):
            given = {f: self._given(f, inputs[name]) for name, f in places.items()}
            outputs = _read(self.features, given, self._labels)
        else:
            outputs = self.features.keyed({f: keys.index(n) for n, f in places.items()}, inputs)
        return {name: outputs[f] for name, f in places.items()}

    def prefetch(self, inputs: Any) -> Any:
        return inputs

    def _given(self, place: int, value: Any) -> Given:
        given = given_of(self._labels[place], feature := self.features.declared[place], value)
        # A KeyedJaggedTensor has weights for all its features or for none.
        has_ones = is_jagged(value) and feature.pooling != "sum"
        return given._replace(weights=None) if has_ones else given


class FrozenHash(torch.nn.Module):
    """A `ManagedCollisionHash` in eval mode."""

    slots: Tensor  # By place in the index.

    def __init__(self, ids: Tensor, slots: Tensor, num_slots: int) -> None:
        super().__init__()
        keys, order = sorted_keys(ids)
        self.num_slots, self.index = num_slots, FrozenIndex([keys])
        self.register_buffer("slots", torch.cat([slots[order], slots.new_zeros(1)]))

    def forward(self, ids: Any) -> Tensor:
        if is_nested(ids):
            values, nesting = unnested("IDs", ids)
            return nesting.around(self.forward(values))
        ids = as_int64("IDs", ids)
        keys = formulas.mix(ids.flatten())
        places = self.index(keys, torch.zeros_like(keys))
        last_slots = (formulas.bucket_of_mixed(keys) + 1) * (self.num_slots // BUCKETS) - 1
        return torch.where(places < self.index.size, self.slots[places], last_slots).view(ids.shape)

    def evicted(self) -> Tensor:
        return self.slots.new_empty(0)


def _read(
    features: FrozenFeatures, given: dict[int, Given], labels: Sequence[str]
) -> dict[int, Tensor]:
    nestings = {}
    for f in [f for f, one in given.items() if is_nested(one.values)]:
        given[f], nestings[f] = as_dense(labels[f], features.declared[f], given[f])
    outputs = features.one_by_one(given, labels)
    return outputs | {f: own.around(outputs[f]) for f, own in nestings.items() if own is not None}
