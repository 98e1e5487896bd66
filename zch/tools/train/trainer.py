"""The training loop: a model, its two optimizers, and its place in the data."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch

from zch.core.ids import hash_text
from zch.core.native import Int64s
from zch.nn.optimizer import StoreOptimizer
from zch.shard.interface import TrainerRank
from zch.store import Store
from zch.tools.logs.events import Events
from zch.tools.train.dataset import squashed, taken
from zch.tools.train.settings import Settings

# Maps a column's IDs to those that the tables see.
Rename = Callable[[str, Int64s], Int64s]
# By column, the IDs and their offsets.
Bags = dict[str, tuple[torch.Tensor, torch.Tensor]]


class Data(Protocol):
    """A log that is split into training and test rows."""

    columns: list[str]  # Of IDs.
    filled: list[bool]  # For each ID column and then each dense one: whether training sees a value.
    fingerprint: str  # Of the rows and their split.
    split: dict[str, str]

    def sizes(self) -> dict[str, int]:
        """For the report."""

    def training(self, epoch: int, batch_size: int) -> Iterator[Events]: ...


D = TypeVar("D", bound=Data)


class Trainer(abc.ABC, Generic[D]):
    """Several trainers each take their share of the same batches, and make the same calls."""

    # The entry of `quality` that a chart follows, and its title there.
    headline: tuple[str, str]
    trains_all_ids = True  # Of the training rows.

    @staticmethod
    def tables_for(columns: list[str]) -> list[str]:
        """Those of a log's ID columns that get a table."""
        return columns

    def __init__(
        self,
        store: Store,
        data: D,
        settings: Settings,
        place: TrainerRank = TrainerRank(),  # noqa: B008 - immutable
        rename: Rename = lambda column, ids: ids,
    ) -> None:
        self.store, self.epoch = store, 0
        self._data, self._settings, self._place, self._rename = data, settings, place, rename
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            self.model = self._new_model()
        self._forward = self.model
        if place.trainers > 1:
            self._forward = torch.nn.parallel.DistributedDataParallel(self.model)
        chosen = settings.dense_optimizer()
        self._dense_options = vars(chosen)
        kind = getattr(torch.optim, type(chosen).__name__)
        dense = self.model.get_submodule("head").parameters()
        self._dense: torch.optim.Optimizer = kind(dense, **vars(chosen))
        self._sparse: StoreOptimizer | None = None

    @abc.abstractmethod
    def _new_model(self) -> torch.nn.Module:
        """Its `head` has all dense parameters."""

    @abc.abstractmethod
    def _losses(self) -> Iterator[torch.Tensor]:
        """Of this epoch's batches. The trainers' losses average to the mean over a whole batch."""

    @abc.abstractmethod
    def steps(self, epoch: int) -> int: ...

    @abc.abstractmethod
    def quality(self) -> dict[str, Any]:
        """On the rows that are held out."""

    def baselines(self) -> dict[str, Any]:
        """By name, the quality of what needs no model."""
        return {}

    def fit_epoch(self, stepped: Callable[[float], None]) -> None:
        """`stepped` is told each step's loss."""
        sparse = self._sparse = self._sparse or self._store_optimizer()
        with torch.random.fork_rng(devices=[]):
            # For dropout. A run is resumed between epochs, so each needs a seed of its own.
            torch.manual_seed(hash_text(f"{self._settings.seed} {self.epoch} {self._place.rank}"))
            for loss in self._losses():
                self.model.zero_grad()
                loss.backward()
                sparse.step()
                self._dense.step()
                stepped(loss.item())
        self.epoch += 1

    def _store_optimizer(self) -> StoreOptimizer:
        sparse = StoreOptimizer(self.store)
        for group in sparse.param_groups:
            if group["table"] in self._data.columns:
                group["lr"] = self._settings.table(group["table"]).optimizer.lr
        return sparse

    def _added_up(self, *tallies: torch.Tensor) -> None:
        """Over the trainers, in place."""
        for tally in tallies if self._place.trainers > 1 else ():
            torch.distributed.all_reduce(tally)

    def _own_share(self, batch: Events) -> Events:
        if self._place.trainers == 1:
            return batch
        return taken(batch, np.arange(self._place.rank, len(batch), self._place.trainers))

    def _inputs(self, events: Events) -> tuple[Bags, torch.Tensor]:
        """The IDs and the dense values, as the models take them."""
        bags = {
            column: (
                torch.from_numpy(self._rename(column, values)),
                torch.from_numpy(lengths.cumsum() - lengths),
            )
            for column, (values, lengths) in events.ids.items()
        }
        return bags, torch.from_numpy(squashed(events.dense))

    def state(self) -> dict[str, Any]:
        return {
            "settings": dataclasses.asdict(self._settings),
            "data": self._data.fingerprint,
            "split": self._data.split,
            "epoch": self.epoch,
            "model": self.model.state_dict(),
            "dense": self._dense.state_dict(),
        }

    def resume(self, state: Mapping[str, Any]) -> None:
        """The store is restored already. On other data, the epochs begin again."""
        self.model.load_state_dict(state["model"])
        self._dense.load_state_dict(state["dense"])
        for group in self._dense.param_groups:
            group.update(self._dense_options)
        self.epoch = state["epoch"] if state["data"] == self._data.fingerprint else 0
