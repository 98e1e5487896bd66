"""Work on bags of IDs, written once for zch's tables and for torch's."""

import abc
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import zch
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import Side
from zch.tools.bench.stores import tables_of
from zch.tools.bench.traffic import Positions, seeded_normal
from zch.tools.train.models import Recommender
from zch.tools.train.settings import Settings

Bags = Mapping[str, tuple[Tensor, Tensor]]  # IDs and offsets, by feature.

_DENSE_VALUES = 13  # As in Criteo's logs.


def features_of(options: Options) -> dict[str, zch.Feature]:
    """A table's first feature has the table's name, as `Recommender` expects."""
    poolings: list[tuple[Any, ...]] = options.per_table(options.poolings)
    return {
        f"{table}-{number}" if number else table: zch.Feature(table, pooling=pooling)
        for table, own in zip(options.names, poolings, strict=True)
        for number, pooling in enumerate(own)
    }


class Pooled(Side):
    """Forward, backward and step: of the bags alone, or of a whole model over them."""

    @abc.abstractmethod
    def step_tables(self) -> None: ...

    def attach(self, features: torch.nn.Module, model: str | None) -> None:
        """`features` takes `Bags`, and gives a tensor for each."""
        self._features, self._model = features, None
        if model is None:
            return
        moments = torch.zeros(_DENSE_VALUES), torch.ones(_DENSE_VALUES)
        with torch.random.fork_rng(devices=[]), zch.Store(tables_of(self.options)) as empty:
            torch.manual_seed(0)
            self._model = Recommender(model, empty, self.options.names, *moments)
        self._model.add_module("features", features)
        self._model.to(self.device)
        chosen = Settings().dense_optimizer()
        kind = getattr(torch.optim, type(chosen).__name__)
        self._dense: torch.optim.Optimizer = kind(self._model.head.parameters(), **vars(chosen))

    def counts(self, batch_size: int) -> list[int]:
        return self.options.ids_in_bags(batch_size)

    def batch(self, positions: Positions) -> tuple[Bags, Tensor]:
        options, bags = self.options, []
        samples = len(positions[0]) // options.ids_per_sample()[0]
        factors = options.per_table(options.pooling_factors)
        for ids, factor in zip(self.ids_at(positions), factors, strict=True):
            offsets = torch.arange(samples, device=self.device) * factor
            bags += [(part, offsets) for part in ids.split(samples * factor)]
        dense = seeded_normal(samples, _DENSE_VALUES + 1).to(self.device)
        return dict(zip(features_of(options), bags, strict=True)), dense

    def work(self, batch: tuple[Bags, Tensor]) -> list[Tensor]:
        bags, dense = batch
        if self._model is None:
            outputs = list(self._features(bags).values())
            gradients = self.gradients[: len(outputs) * len(dense)].split(len(dense))
            torch.autograd.backward(outputs, gradients)
        else:
            outputs, labels = [self._model(bags, dense[:, 1:])], (dense[:, 0] > 0).float()
            self._dense.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(outputs[0], labels).backward()
            self._dense.step()
        self.step_tables()
        return outputs
