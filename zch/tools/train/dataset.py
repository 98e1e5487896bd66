"""A log, parsed once into blocks on disk, and dealt out in batches with bounded memory.

Blocks have a fixed size, so the same rows give the same batches whatever the file's format.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from zch.checkpoint.files import naming
from zch.core.native import Bools, Floats, Int64s
from zch.errors import InvalidInput
from zch.tools.logs.events import Events, IdLists

_BLOCK_ROWS = 2**15
# So many bytes of blocks are shuffled together.
_WINDOW_BYTES = 2**26
_MOST_SAMPLED_TIMES = 2**20


class Dataset:
    """The test rows are the latest if `by_time`, and else random ones."""

    def __init__(
        self, log: Iterable[Events], directory: Path, test_share: float, by_time: bool, seed: int
    ) -> None:
        self._directory, self._test_share, self._seed = directory, test_share, seed
        self.rows = self._blocks = spooled = 0
        hasher, times, stride = xxhash.xxh3_128(), np.empty(0), 1
        for block in _in_blocks(log):
            self.columns, self.dense_width = list(block.ids), block.dense.shape[1]
            arrays = _arrays(block)
            with naming(self._path(self._blocks), "keep the parsed log (set TMPDIR to move it) in"):
                np.savez(self._path(self._blocks), *arrays)
            for array in arrays:
                hasher.update(array.tobytes())
                spooled += array.nbytes
            times = np.append(times, block.times[-self.rows % stride :: stride])
            if times.size > _MOST_SAMPLED_TIMES:
                times, stride = times[::2], 2 * stride
            self.rows, self._blocks = self.rows + len(block), self._blocks + 1
        if not self.rows:
            raise InvalidInput("the log has no rows; check the file")
        self._window = max(1, _WINDOW_BYTES * self._blocks // spooled)
        self._cutoff = _cutoff(times, test_share) if by_time else None
        self.fingerprint = f"{hasher.hexdigest()} {test_share} {by_time} {seed}"
        self._survey()

    def _survey(self) -> None:
        """Counts the labels of both parts, and takes the training rows' dense moments."""
        self._train_rows, labels = [], np.zeros((2, 2), np.int64)
        moments, id_counts = np.zeros((3, self.dense_width)), np.zeros(len(self.columns), np.int64)
        ids, split = xxhash.xxh3_128(), xxhash.xxh3_128()
        for number in range(self._blocks):
            block = self._block(number)
            is_test = self._is_test(number, block)
            self._train_rows.append(int(np.count_nonzero(~is_test)))
            labels += np.bincount(2 * is_test + (block.labels > 0), minlength=4).reshape(2, 2)
            dense = squashed(block.dense[~is_test]).astype(np.float64)
            moments += [np.nansum(dense**power + 0 * dense, axis=0) for power in range(3)]
            id_counts += [lists.lengths[~is_test].sum() for lists in block.ids.values()]
            split.update(is_test.tobytes())
            for lists in block.ids.values():
                ids.update(lists.values.tobytes())
        self.split = {"ids": ids.hexdigest(), "test_rows": split.hexdigest()}
        # For each ID column and then each dense one, whether any training row has a value.
        self.filled: list[bool] = (np.append(id_counts, moments[0]) > 0).tolist()
        self.train_rows, self.test_rows = labels.sum(axis=1).tolist()
        self.positives = int(labels[:, 1].sum())
        if self.positives in (0, self.rows):
            raise InvalidInput(
                f"all {self.rows:,} labels are {'positive' if self.positives else 'negative'}, so "
                "there is nothing to learn; check --label and --positive-from, or leave out "
                "--label to train retrieval"
            )
        for part, (negatives, positives) in zip(("training", "test"), labels, strict=True):
            if not (negatives and positives):
                raise InvalidInput(
                    f"the {part} rows have {positives} positive and {negatives} negative labels, "
                    "and need both; use more rows, or change --test-share"
                )
        self.dense_mean, squares = moments[1:] / np.maximum(moments[0], 1)
        spread = np.sqrt(np.maximum(squares - self.dense_mean**2, 0))
        self.dense_spread = np.where(spread > 1e-6, spread, 1)

    def sizes(self) -> dict[str, int]:
        return {n: getattr(self, n) for n in ("rows", "train_rows", "test_rows", "positives")}

    def steps(self, epoch: int, batch_size: int) -> int:
        windows = self._windows(np.random.default_rng([self._seed, 1, epoch]))
        return sum(-(-sum(self._train_rows[n] for n in w) // batch_size) for w in windows)

    def training(self, epoch: int, batch_size: int) -> Iterator[Events]:
        random = np.random.default_rng([self._seed, 1, epoch])
        for window in self._windows(random):
            events = joined([self._part(number, test=False) for number in window])
            yield from batches(taken(events, random.permutation(len(events))), batch_size)

    def test(self, batch_size: int) -> Iterator[Events]:
        for number in range(self._blocks):
            yield from batches(self._part(number, test=True), batch_size)

    def _windows(self, random: np.random.Generator) -> list[list[int]]:
        order = random.permutation(self._blocks).tolist()
        return [order[at : at + self._window] for at in range(0, self._blocks, self._window)]

    def _part(self, number: int, test: bool) -> Events:
        block = self._block(number)
        return taken(block, np.flatnonzero(self._is_test(number, block) == test))

    def _is_test(self, number: int, block: Events) -> Bools:
        if self._cutoff is not None:
            return block.times >= self._cutoff
        order = np.random.default_rng([self._seed, 0, number]).permutation(len(block))
        start = number * _BLOCK_ROWS
        before, after = (round(self._test_share * rows) for rows in (start, start + len(block)))
        return order < after - before

    def _path(self, number: int) -> Path:
        return self._directory / f"block-{number}.npz"

    def _block(self, number: int) -> Events:
        with naming(self._path(number), "read"), np.load(self._path(number)) as file:
            labels, dense, times, *lists = (file[name] for name in file.files)
        ids = map(IdLists, lists[::2], lists[1::2])
        return Events(dict(zip(self.columns, ids, strict=True)), labels, dense, times)


def squashed(dense: Floats) -> Floats:
    """Counts and prices have long tails."""
    values: Floats = np.sign(dense) * np.log1p(np.abs(dense))
    return values


def taken(events: Events, rows: Int64s) -> Events:
    ids = {name: lists.take(rows) for name, lists in events.ids.items()}
    return Events(ids, events.labels[rows], events.dense[rows], events.times[rows])


def _cutoff(times: "np.typing.NDArray[np.float64]", test_share: float) -> float:
    """Rows of one moment stay on one side."""
    moments, counts = np.unique(times, return_counts=True)
    if moments.size < 2:
        raise InvalidInput("all rows have the same time, so it cannot split them; leave out --time")
    earlier = np.cumsum(counts)[:-1] / times.size
    return float(moments[1 + np.abs(earlier - (1 - test_share)).argmin()])


def _arrays(events: Events) -> list["np.typing.NDArray[np.generic]"]:
    lists = [array for column in events.ids.values() for array in column]
    return [events.labels, events.dense, events.times, *lists]


def joined(parts: Sequence[Events]) -> Events:
    labels, dense, times, *lists = map(np.concatenate, zip(*map(_arrays, parts), strict=True))
    ids = map(IdLists, lists[::2], lists[1::2])
    return Events(dict(zip(parts[0].ids, ids, strict=True)), labels, dense, times)


def batches(events: Events, size: int) -> Iterator[Events]:
    offsets = {name: np.append(0, np.cumsum(lists.lengths)) for name, lists in events.ids.items()}
    for start in range(0, len(events), size):
        rows = slice(start, stop := min(start + size, len(events)))
        ids = {
            name: IdLists(values[offsets[name][start] : offsets[name][stop]], lengths[rows])
            for name, (values, lengths) in events.ids.items()
        }
        yield Events(ids, events.labels[rows], events.dense[rows], events.times[rows])


def _in_blocks(log: Iterable[Events]) -> Iterator[Events]:
    waiting: list[Events] = []
    for events in log:
        waiting.append(events)
        if sum(map(len, waiting)) >= _BLOCK_ROWS:
            blocks = list(batches(joined(waiting), _BLOCK_ROWS))
            waiting = [blocks.pop()] if len(blocks[-1]) < _BLOCK_ROWS else []
            yield from blocks
    if sum(map(len, waiting)):
        yield joined(waiting)
