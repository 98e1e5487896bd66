"""Trains a model to find a user's next item among all, and ranks the items that were held out."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from zch.core.native import Int64s
from zch.tools.logs.events import spans
from zch.tools.metrics import Ranks
from zch.tools.train.histories import Histories
from zch.tools.train.retrievers import SASRec, TwoTowers
from zch.tools.train.trainer import Trainer

_SCORES_AT_ONCE = 2**23
_MOST_USERS_AT_ONCE = 512

# Given some users and an event of each, a line of scores over the catalogue for each.
Scorer = Callable[[Int64s, Int64s], torch.Tensor]


class Catalogue(NamedTuple):
    """A line for each item of the log."""

    ids: Int64s
    events: Int64s  # That it was trained on.
    has_row: torch.Tensor
    vectors: torch.Tensor


class RetrievalTrainer(Trainer[Histories]):
    headline = "ndcg@10", "Test NDCG@10"

    @abc.abstractmethod
    def _queries(self, users: Int64s, events: Int64s) -> torch.Tensor:
        """The vectors for those events, which know nothing of their items."""

    def catalogue(self) -> Catalogue:
        """On a group, all trainers call it together."""
        data, column = self._data, self._data.item_column
        has_row = self.store.contains(column, self._rename(column, data.catalogue))
        return Catalogue(data.catalogue, data.train_counts, has_row, self._item_vectors())

    def _item_vectors(self) -> torch.Tensor:
        column = self._data.item_column
        ids = self._rename(column, self._data.catalogue)
        parts = np.array_split(ids, 1 + ids.size * self._settings.dim // _SCORES_AT_ONCE)
        return torch.cat([self.store.lookup({column: part})[column] for part in parts])

    def quality(self) -> dict[str, Any]:
        items = self._item_vectors()
        self.model.eval()
        with torch.no_grad():
            quality = self._ranked(lambda users, events: self._queries(users, events) @ items.T)
        self.model.train()
        return quality

    def baselines(self) -> dict[str, Any]:
        scores = torch.from_numpy(self._data.train_counts).float()
        return {"popularity": self._ranked(lambda users, _: scores.repeat(len(users), 1))}

    def _ranked(self, score: Scorer) -> dict[str, Any]:
        return self._ranks(score, later=1) | {"validation": self._ranks(score, later=0)}

    def _ranks(self, score: Scorer, later: int) -> dict[str, Any]:
        """Of the events that come so many after each tested user's first that is held out."""
        data, place, ranks = self._data, self._place, Ranks()
        size = place.trainers * min(_MOST_USERS_AT_ONCE, 1 + _SCORES_AT_ONCE // data.catalogue.size)
        for start in range(0, data.tested.size, size):
            users = data.tested[start : start + size][place.rank :: place.trainers]
            events = data.train_ends[users] + later
            firsts = data.starts[users] if data.skips_seen else events
            seen = np.arange(users.size).repeat(events - firsts), data.items[spans(firsts, events)]
            ranks.add(score(users, events), torch.from_numpy(data.items[events]), seen)
        self._added_up(ranks.counts)
        return {"hr@10": ranks.hit_rate(), "ndcg@10": ranks.ndcg()}


class TwoTowerTrainer(RetrievalTrainer):
    model: TwoTowers

    def _new_model(self) -> torch.nn.Module:
        data = self._data
        moments = (torch.from_numpy(m).float() for m in (data.dense_mean, data.dense_spread))
        return TwoTowers(self.store, data.columns, self._settings.negatives, *moments)

    def steps(self, epoch: int) -> int:
        return -(-self._data.train_events.size // self._settings.batch_size)

    def _losses(self) -> Iterator[torch.Tensor]:
        for batch in self._data.training(self.epoch, self._settings.batch_size):
            total = self._forward(*self._inputs(self._own_share(batch)))
            yield total * (self._place.trainers / len(batch))

    def _queries(self, users: Int64s, events: Int64s) -> torch.Tensor:
        return self.model.queries(*self._inputs(self._data.held_out(events)))


class SequenceTrainer(RetrievalTrainer):
    """A batch has whole sequences, with about `batch_size` items to predict in all."""

    model: SASRec
    trains_all_ids = False  # A user's only event is in no sequence.

    @staticmethod
    def tables_for(columns: list[str]) -> list[str]:
        return columns[-1:]

    def _new_model(self) -> torch.nn.Module:
        s = self._settings
        return SASRec(self.store, self._data.item_column, s.negatives, s.history, s.dropout)

    def steps(self, epoch: int) -> int:
        return len(self._batches(epoch))

    def _batches(self, epoch: int) -> list[Int64s]:
        """Each has a line of (first event, stop) per sequence."""
        sequences = self._data.sequences(self._settings.history)
        sequences = sequences[self._data.shuffled(len(sequences), epoch)]
        sizes = sequences[:, 1] - sequences[:, 0] - 1
        batch_of = (sizes.cumsum() - sizes) // self._settings.batch_size
        return np.split(sequences, np.flatnonzero(np.diff(batch_of)) + 1)

    def _losses(self) -> Iterator[torch.Tensor]:
        rank, trainers = self._place.rank, self._place.trainers
        for batch in self._batches(self.epoch):
            predicted = int((batch[:, 1] - batch[:, 0] - 1).sum())
            yield self._forward(*self._sequences(*batch[rank::trainers].T)) * (trainers / predicted)

    def _queries(self, users: Int64s, events: Int64s) -> torch.Tensor:
        firsts = np.maximum(self._data.starts[users], events - self._settings.history)
        return self.model.queries(*self._sequences(firsts, events))

    def _sequences(self, firsts: Int64s, stops: Int64s) -> tuple[torch.Tensor, torch.Tensor]:
        data = self._data
        ids = self._rename(data.item_column, data.catalogue[data.items[spans(firsts, stops)]])
        return torch.from_numpy(ids), torch.from_numpy(stops - firsts)
