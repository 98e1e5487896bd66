"""Trains a model to predict a log's labels."""

from collections.abc import Iterator
from typing import Any

import torch

from zch.tools.logs.events import Events
from zch.tools.metrics import Scores
from zch.tools.train.dataset import Dataset
from zch.tools.train.models import Recommender
from zch.tools.train.trainer import Trainer

_TEST_BATCH = 8192


class LabelTrainer(Trainer[Dataset]):
    headline = "auc", "Test AUC"

    def _new_model(self) -> torch.nn.Module:
        data = self._data
        moments = (torch.from_numpy(m).float() for m in (data.dense_mean, data.dense_spread))
        return Recommender(self._settings.model, self.store, data.columns, *moments)

    def steps(self, epoch: int) -> int:
        return self._data.steps(epoch, self._settings.batch_size)

    def _losses(self) -> Iterator[torch.Tensor]:
        for batch in self._data.training(self.epoch, self._settings.batch_size):
            logits, labels = self._scored(self._forward, batch)
            total = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, labels, reduction="sum"
            )
            yield total * (self._place.trainers / len(batch))

    def quality(self) -> dict[str, Any]:
        scores = Scores()
        with torch.no_grad():
            for batch in self._data.test(_TEST_BATCH):
                scores.add(*self._scored(self.model, batch))
        self._added_up(scores.counts, scores.loss)
        return {"auc": scores.auc(), "log_loss": scores.log_loss()}

    def _scored(self, model: torch.nn.Module, batch: Events) -> tuple[torch.Tensor, torch.Tensor]:
        own = self._own_share(batch)
        return model(*self._inputs(own)), torch.from_numpy(own.labels)
