"""The training loop: a model, its two optimizers, and its place in the data."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from zch.core.native import Int64s
from zch.nn.optimizer import StoreOptimizer
from zch.shard.interface import TrainerRank
from zch.store import Store
from zch.tools.logs.events import Events
from zch.tools.metrics import Scores
from zch.tools.train.dataset import Dataset, squashed, taken
from zch.tools.train.models import Recommender
from zch.tools.train.settings import Settings

_TEST_BATCH = 8192
# Maps a column's IDs to those that the tables see.
Rename = Callable[[str, Int64s], Int64s]


class Quality(NamedTuple):
    auc: float
    log_loss: float


class Trainer:
    """Several trainers each take their share of the same batches, and make the same calls."""

    def __init__(
        self,
        store: Store,
        data: Dataset,
        settings: Settings,
        place: TrainerRank = TrainerRank(),  # noqa: B008 - immutable
        rename: Rename = lambda column, ids: ids,
    ) -> None:
        self.store, self.epoch = store, 0
        self._data, self._settings, self._seat, self._rename = data, settings, place, rename
        moments = (torch.from_numpy(m).float() for m in (data.dense_mean, data.dense_spread))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            self.model = Recommender(settings.model, store, data.columns, *moments)
        self._forward: torch.nn.Module = self.model
        if place.trainers > 1:
            self._forward = torch.nn.parallel.DistributedDataParallel(self.model)
        chosen = settings.dense_optimizer()
        self._dense_options = vars(chosen)
        kind = getattr(torch.optim, type(chosen).__name__)
        self._dense: torch.optim.Optimizer = kind(self.model.head.parameters(), **vars(chosen))
        self._sparse: StoreOptimizer | None = None

    def fit_epoch(self, stepped: Callable[[float], None]) -> None:
        """`stepped` is told each step's loss."""
        sparse = self._sparse = self._sparse or self._store_optimizer()
        for batch in self._data.training(self.epoch, self._settings.batch_size):
            logits, labels = self._scored(self._forward, batch)
            total = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, labels, reduction="sum"
            )
            # Trainers' gradients are averaged, so this gives those of the whole batch's mean.
            loss = total * (self._seat.trainers / len(batch))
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

    def quality(self) -> Quality:
        scores = Scores()
        with torch.no_grad():
            for batch in self._data.test(_TEST_BATCH):
                scores.add(*self._scored(self.model, batch))
        for tally in (scores.counts, scores.loss) if self._seat.trainers > 1 else ():
            dist.all_reduce(tally)
        return Quality(scores.auc(), scores.log_loss())

    def _scored(self, model: torch.nn.Module, batch: Events) -> tuple[torch.Tensor, torch.Tensor]:
        if self._seat.trainers > 1:
            batch = taken(batch, np.arange(self._seat.rank, len(batch), self._seat.trainers))
        ids = {
            column: (
                torch.from_numpy(self._rename(column, values)),
                torch.from_numpy(np.cumsum(lengths) - lengths),
            )
            for column, (values, lengths) in batch.ids.items()
        }
        return model(ids, torch.from_numpy(squashed(batch.dense))), torch.from_numpy(batch.labels)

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
