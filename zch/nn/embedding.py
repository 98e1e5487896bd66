"""Stand-ins for `torch.nn.Embedding` and `torch.nn.EmbeddingBag` that take raw IDs."""

from typing import Any, Literal

import torch

from zch import checks
from zch.nn.bags import POOLINGS, Feature, Features
from zch.nn.frozen.freezer import Freezer
from zch.nn.frozen.modules import FrozenEmbedding, FrozenEmbeddingBag
from zch.nn.module import StoreModule
from zch.nn.one_by_one import Given, read_features
from zch.nn.torch_internals import eager, refuse_transforms
from zch.store import Store


class _OneFeature(StoreModule):
    def __init__(self, store: Store, feature: Feature) -> None:
        super().__init__(store, [feature.table])
        self._feature = feature
        self._features = Features({"": feature}, [f"table {feature.table!r}"])
        self.embedding_dim = store.tables[feature.table].dim

    # A compiled graph would drop our backward, whose only result is a side effect.
    @eager
    def _read(self, *arguments: Any, count: bool) -> torch.Tensor:
        refuse_transforms(arguments[0])
        request = self._request(lambda: read_features(self._features, [Given(*arguments)]))
        return self._outputs(request, request.fetch(), count)[0]

    def extra_repr(self) -> str:
        return f"{self._feature}, dim={self.embedding_dim}"


class Embedding(_OneFeature):
    """A row per ID, of shape `input.shape + (dim,)`. `zch.StoreOptimizer` trains the rows.

    Args:
        padding_idx: An ID that reads zeros and never gets a row.
    """

    def __init__(self, store: Store, table: str, *, padding_idx: int | None = None) -> None:
        super().__init__(store, Feature(table, None, padding_idx))

    def forward(self, input: Any, count: bool = True) -> torch.Tensor:
        """`count=False` is for sampled negatives, as in `zch.Feature`."""
        rows: torch.Tensor = self._read(input, count=count)
        return rows

    def _frozen(self, freezer: Freezer) -> torch.nn.Module:
        return FrozenEmbedding(freezer.features(self._pending.store, [self._feature]))


class EmbeddingBag(_OneFeature):
    """A row per bag of IDs: 2-D input, or 1-D input with offsets. An empty bag gives zeros.

    The input may also be a nested tensor of the jagged layout, with a bag in each of its lists.

    Args:
        include_last_offset: The offsets end with the number of IDs.
        padding_idx: An ID that counts for nothing in a bag.
    """

    def __init__(
        self,
        store: Store,
        table: str,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(store, Feature(table, checks.one_of("mode", mode, POOLINGS), padding_idx))
        self._include_last_offset = include_last_offset

    def forward(
        self,
        input: Any,
        offsets: Any = None,
        per_sample_weights: torch.Tensor | None = None,
        count: bool = True,
    ) -> torch.Tensor:
        """`count=False` is for sampled negatives, as in `zch.Feature`."""
        rows: torch.Tensor = self._read(
            input, offsets, per_sample_weights, self._include_last_offset, count=count
        )
        return rows

    def _frozen(self, freezer: Freezer) -> torch.nn.Module:
        features = freezer.features(self._pending.store, [self._feature])
        return FrozenEmbeddingBag(features, self._include_last_offset)
