"""What to read from a log, and the arrays that come of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zch.core.native import Floats, Int64s


@dataclass(frozen=True)
class LogSpec:
    """Columns are named as the user typed them. An option that is None is found from the file."""

    path: Path
    ids: tuple[str, ...]
    label: str | None = None
    positive_from: float | None = None
    dense: tuple[str, ...] = ()
    time: str | None = None
    columns: tuple[str, ...] | None = None  # Those of a file with no header.
    separator: str | None = None
    quotes: bool = True  # Whether a `"` at the start of a cell quotes it.
    encoding: str | None = None
    decimal: str | None = None  # "." or ",".
    list_separator: str = "|"  # Empty for none.
    text_ids: tuple[str, ...] = ()  # ID columns whose cells are hashed whole, whatever they hold.
    time_format: str | None = None  # "day-first", "month-first" or a pattern for `strptime`.
    positive: tuple[str, ...] = ()  # The label's values that count as positive.
    more_paths: tuple[Path, ...] = ()  # Like `path`, each is a file, a folder or a glob.

    @property
    def wanted(self) -> tuple[str, ...]:
        """Every column to read, once."""
        names = (*self.ids, self.label, *self.dense, self.time)
        return tuple(dict.fromkeys(name for name in names if name is not None))


class IdLists(NamedTuple):
    """One column's IDs, row after row, and how many each row has: 0 for a missing cell."""

    values: Int64s
    lengths: Int64s

    def take(self, rows: Int64s) -> "IdLists":
        ends, kept = np.cumsum(self.lengths)[rows], self.lengths[rows]
        return IdLists(self.values[spans(ends - kept, ends)], kept)


@dataclass(frozen=True)
class Events:
    """Some consecutive rows of a log."""

    ids: Mapping[str, IdLists]  # In the order of `LogSpec.ids`.
    labels: Floats  # 0 or 1; zeros if no label was asked for.
    dense: Floats  # A column per entry of `LogSpec.dense`; NaN where one is missing.
    times: NDArray[np.float64]  # Only their order counts; zeros if no time was asked for.

    def __len__(self) -> int:
        return len(self.labels)


def spans(starts: Int64s, stops: Int64s) -> Int64s:
    """All numbers of those ranges, end to end."""
    sizes = stops - starts
    numbers: Int64s = np.arange(sizes.sum()) + np.repeat(stops - sizes.cumsum(), sizes)
    return numbers
