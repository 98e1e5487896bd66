"""A log of positive events, as each user's history. It is held in memory.

A user's last event is the test, the one before it the validation, and the others train.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from zch.core.native import Int64s
from zch.errors import InvalidInput, warn
from zch.tools.logs.events import Events, IdLists, spans
from zch.tools.train.dataset import batches, joined, squashed, taken

MAX_EVENTS = 2**28
# Each is ranked against all items, so more would cost much and tell little more.
MOST_TESTED_USERS = 100_000
_RARE_REPEATS = 0.01


class Histories:
    """The first ID column is the user, and the last the item. An event is a row of `events`."""

    def __init__(self, log: Iterable[Events], by_time: bool, seed: int) -> None:
        self.rows, self._seed = 0, seed
        events = joined(list(self._complete(log)))
        self.columns = list(events.ids)
        self.user_column, self.item_column = self.columns[0], self.columns[-1]
        random = np.random.default_rng([seed, 0])
        times = events.times if by_time else random.permutation(len(events))
        # It is stable, so the events of one moment keep the log's order.
        self.events = taken(events, np.lexsort((times, events.ids[self.user_column].values)))
        self.catalogue, self.items = np.unique(self._ids(self.item_column), return_inverse=True)

        # By user: the first event, and where those to train on end.
        _, self.starts, lengths = np.unique(
            self._ids(self.user_column), return_index=True, return_counts=True
        )
        self.tested = np.sort(random.permutation(np.flatnonzero(lengths > 2))[:MOST_TESTED_USERS])
        self.train_ends = self.starts + lengths
        self.train_ends[self.tested] -= 2
        self.train_events = spans(self.starts, self.train_ends)
        self.train_counts = np.bincount(
            self.items[self.train_events], minlength=self.catalogue.size
        )
        if not self.tested.size:
            raise InvalidInput(
                f"no value of {self.user_column!r} has three events, to train, validate and test "
                "on; name the user first in --ids, and the item last"
            )
        self._held_out_events = np.add.outer(self.train_ends[self.tested], [0, 1]).ravel()
        self._held_out = taken(self.events, self._held_out_events)
        # Where users hardly ever choose an item twice, a ranking leaves out what they have chosen.
        users = np.arange(lengths.size).repeat(lengths)
        firsts = np.unique(users * self.catalogue.size + self.items).size
        self.skips_seen = firsts >= (1 - _RARE_REPEATS) * self.items.size
        self._survey(by_time)

    def _complete(self, log: Iterable[Events]) -> Iterator[Events]:
        """The rows that have a user, once for each of their items."""
        used = size = 0
        for block in log:
            (user_column, users), *_, (item_column, items) = block.ids.items()
            if users.lengths.max() > 1:
                raise InvalidInput(
                    f"column {user_column!r} has several IDs in a cell, but comes first in --ids; "
                    "name the user first, and lists such as a history between it and the item"
                )
            copies = items.lengths * users.lengths
            self.rows, used = self.rows + len(block), used + int(np.count_nonzero(copies))
            if (size := size + copies.sum()) > MAX_EVENTS:
                raise InvalidInput(
                    f"the log has more than {MAX_EVENTS:,} events, and retrieval holds them in "
                    "memory; train on its parts in turn, with --save and --resume"
                )
            rows = np.arange(len(block)).repeat(copies)
            single = IdLists(items.take(np.flatnonzero(copies)).values, np.ones_like(rows))
            ids = {n: single if n == item_column else i.take(rows) for n, i in block.ids.items()}
            yield Events(ids, block.labels[rows], block.dense[rows], block.times[rows])
        if used < self.rows:
            warn(
                f"{self.rows - used:,} rows have no {user_column!r} or no {item_column!r}, "
                "and are left out"
            )

    def _ids(self, column: str) -> Int64s:
        return self.events.ids[column].values

    def _survey(self, by_time: bool) -> None:
        trained = self.train_events
        dense = np.ma.masked_invalid(squashed(self.events.dense[trained]).astype(np.float64))
        self.dense_mean, spread = dense.mean(0).filled(0), dense.std(0).filled(0)
        self.dense_spread = np.where(spread > 1e-6, spread, 1)
        self.filled = [bool(lists.lengths[trained].any()) for lists in self.events.ids.values()]
        self.filled += (dense.count(0) > 0).tolist()
        in_order, pairs = xxhash.xxh3_128(), xxhash.xxh3_128()
        for values, lengths in self.events.ids.values():
            in_order.update(values.tobytes() + lengths.tobytes())
        in_order.update(self.events.dense.tobytes())
        for array in (self._ids(self.user_column), self.catalogue, np.bincount(self.items)):
            pairs.update(array.tobytes())
        self.fingerprint = f"{in_order.hexdigest()} retrieval {by_time} {self._seed}"
        self.split = {"ids": pairs.hexdigest(), "test_rows": in_order.hexdigest()}

    def sizes(self) -> dict[str, int]:
        return {
            "rows": self.rows,
            "train_rows": self.train_events.size,
            "test_rows": self.tested.size,
            "users": self.starts.size,
            "items": self.catalogue.size,
            "skips_seen": self.skips_seen,
        }

    def held_out(self, events: Int64s) -> Events:
        """Those events. To take them from all would cost a pass over the log for each batch."""
        return taken(self._held_out, self._held_out_events.searchsorted(events))

    def sequences(self, history: int) -> Int64s:
        """Lines of (first event, stop), in which each event but the first is to be predicted.

        A long history is cut, from its end, into sequences that overlap by one event.
        """
        pieces = -(-(self.train_ends - self.starts - 1) // history)
        stops = self.train_ends.repeat(pieces) - history * spans(np.zeros_like(pieces), pieces)
        if not stops.size:
            raise InvalidInput(
                "no user has two events to train on, once the last two are held out, so sasrec has "
                "no sequence to learn; use more rows, or --model two-tower"
            )
        return np.column_stack([np.maximum(self.starts.repeat(pieces), stops - history - 1), stops])

    def shuffled(self, size: int, epoch: int) -> Int64s:
        return np.random.default_rng([self._seed, 1, epoch]).permutation(size)

    def training(self, epoch: int, batch_size: int) -> Iterator[Events]:
        order = self.train_events[self.shuffled(self.train_events.size, epoch)]
        return batches(taken(self.events, order), batch_size)
