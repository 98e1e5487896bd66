"""The IDs that a side holds, and those that its batches name.

Both go by position in one seeded population, of which each table owns a stretch. So sides in
different processes, and with different kinds of table, get the same work.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from zch.core.native import Int64s
from zch.errors import InvalidInput
from zch.tools.bench.settings import Options
from zch.tools.logs.events import LogSpec
from zch.tools.logs.reading import read_log

Positions = list[Tensor]  # By table.
_Draw = Callable[[np.random.Generator, int], Int64s]

STRANGER_BIT = 1 << 62  # No ID of a population has it.
_ZIPF_EXPONENT = 1.05
_MOST_LOG_IDS = 2**24
_KNOWN_ROWS = 4093  # A prime, so that no stride of positions repeats a row early.


def population(options: Options) -> Tensor:
    """Random IDs; not negative, as TorchRec reserves -1.

    Each is its position modulo the table's rows. So the hashing trick pays for its hash but has
    no collisions here, and must give the same results as zch.
    """
    count = options.rows_per_table * options.tables
    multiples = np.random.default_rng(0).integers(STRANGER_BIT // count, size=count)
    return torch.from_numpy(multiples * count + np.arange(count))


def known_rows(positions: Tensor, dim: int) -> Tensor:
    """The weights with which every side starts."""
    return _row_choices(dim).index_select(0, positions % _KNOWN_ROWS)


@functools.cache
def _row_choices(dim: int) -> Tensor:
    return 0.05 * seeded_normal(_KNOWN_ROWS, dim)


def seeded_normal(rows: int, dim: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(1).standard_normal((rows, dim), np.float32))


class Sampler:
    def __init__(self, options: Options, distribution: str) -> None:
        rows = self._rows = options.rows_per_table
        self._draw: _Draw
        if distribution == "uniform":
            self._draw = lambda random, count: random.integers(rows, size=count)
        elif distribution == "distinct":
            self._draw = lambda random, count: random.choice(rows, count, replace=False)
        else:
            draw_ranks = _zipf(rows) if distribution == "zipf" else _replay(options)
            # Popular IDs must not be neighbours in anyone's memory just because they came first.
            shuffled = np.random.default_rng(2).permutation(rows)
            self._draw = lambda random, count: shuffled[draw_ranks(random, count)]

    def __call__(self, counts: Sequence[int], seed: int) -> Positions:
        random = np.random.default_rng([3, seed])
        return [
            torch.from_numpy(self._draw(random, count) + table * self._rows)
            for table, count in enumerate(counts)
        ]


def _zipf(rows: int) -> _Draw:
    cumulative = np.cumsum(np.arange(1, rows + 1, dtype=np.float64) ** -_ZIPF_EXPONENT)
    return lambda random, count: np.searchsorted(cumulative, random.random(count) * cumulative[-1])


def _replay(options: Options) -> _Draw:
    """A batch is a stretch of the log, which keeps its repeats and its locality."""
    assert options.log is not None
    ranks = log_ranks(options.log)
    if (distinct := int(ranks.max()) + 1) > options.rows_per_table:
        raise InvalidInput(
            f"{options.log.path} has {distinct:,} distinct IDs, and a table only "
            f"{options.rows_per_table:,} rows; raise --rows"
        )
    return lambda random, count: ranks[
        (random.integers(len(ranks)) + np.arange(count)) % len(ranks)
    ]


@functools.cache
def log_ranks(log: LogSpec) -> Int64s:
    """The log's IDs row by row, numbered from 0. No two columns share a number."""
    values: dict[str, list[Int64s]] = {}
    lengths: dict[str, list[Int64s]] = {}
    count = 0
    for events in read_log(log):
        for column, lists in events.ids.items():
            values.setdefault(column, []).append(lists.values)
            lengths.setdefault(column, []).append(lists.lengths)
            count += len(lists.values)
        if count >= _MOST_LOG_IDS:
            break
    if not count:
        raise InvalidInput(f"{log.path} has no IDs in {', '.join(log.ids)}; check --ids")
    ranks, lines, first = [], [], 0
    for column in values:
        distinct, inverse = np.unique(np.concatenate(values[column]), return_inverse=True)
        ranks.append(inverse + first)
        first += len(distinct)
        per_line = np.concatenate(lengths[column])
        lines.append(np.repeat(np.arange(len(per_line)), per_line))
    return np.concatenate(ranks)[np.argsort(np.concatenate(lines), kind="stable")]
