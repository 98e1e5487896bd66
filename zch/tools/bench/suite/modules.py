"""zch's torch modules beside `torch.nn.EmbeddingBag` on hashed IDs: alone, and within a model."""

from collections.abc import Iterator

import torch
from torch import Tensor

import zch
from zch.tools.bench.pooled import Bags, Pooled, features_of
from zch.tools.bench.results import Comparison
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import HostedSide, Rival, compared
from zch.tools.bench.stores import Training

_PEER, _BESIDE = "peer.torch_tables:HashedTables", "torch EmbeddingBag, sparse, hashed IDs"
MODEL_ROUNDING = 0.05  # A ReLU that rounding tips over changes a whole gradient.


class _OneBag(torch.nn.Module):
    def __init__(self, store: zch.Store, feature: zch.Feature) -> None:
        super().__init__()
        self.bag = zch.EmbeddingBag(store, feature.table, mode=feature.pooling or "sum")

    def forward(self, bags: Bags) -> dict[str, Tensor]:
        return {name: self.bag(*bag) for name, bag in bags.items()}


class StoreTables(Pooled, Training):  # type: ignore[misc]  # `Pooled` decides what a batch is.
    def __init__(self, options: Options, model: str | None) -> None:
        super().__init__(options)
        self.attach(self.module(), model)
        self._optimizer = zch.StoreOptimizer(self.store)

    def module(self) -> torch.nn.Module:
        features = features_of(self.options)
        if len(features) == 1:
            return _OneBag(self.store, *features.values())
        return zch.EmbeddingCollection(self.store, features)

    def step_tables(self) -> None:
        self._optimizer.step()


def bag(options: Options) -> Iterator[Comparison]:
    module = "EmbeddingBag" if len(features_of(options)) == 1 else "EmbeddingCollection"
    with HostedSide(_PEER, options, None) as theirs, StoreTables(options, None) as ours:
        yield from compared(f"{module} step", ours, {_BESIDE: Rival(theirs)})


def model(options: Options) -> Iterator[Comparison]:
    for kind in options.models:
        with HostedSide(_PEER, options, kind) as theirs, StoreTables(options, kind) as ours:
            rival = Rival(theirs, tolerance=MODEL_ROUNDING)
            yield from compared(f"Training step, {kind}", ours, {_BESIDE: rival})
