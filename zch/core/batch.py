"""All tables of a lookup or step, as one thing. csrc/host/batch.hpp draws its order."""

import abc
import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from zch.core.native import Bools, Counts, Int32s, Int64s, core
from zch.core.schema import TableSet
from zch.errors import InvalidInput
from zch.limits import MAX_BATCH_IDS, MAX_LOOKUP_BYTES
from zch.tables import Table

# One shard's slice of a batch: its IDs of each table, end to end.
Share: TypeAlias = core.Share


class Pooling(enum.IntEnum):
    NONE = 0
    SUM = 1
    MEAN = 2
    MAX = 3


class Bags(NamedTuple):
    """A call's IDs as its caller gave them. Feature f has `ids[starts[f]:stops[f]]`.

    Without the last four arrays, each ID gives a row. With them, a pooled feature gives a row for
    each of `offsets[first_offsets[f]:stop_offsets[f]]`, which say where its bags start, counted
    from the first. No one else may hold the arrays, as the batch may be made from them again.
    """

    ids: Int64s
    starts: Int64s
    stops: Int64s
    # A line per feature: its Pooling, whether it has a padding ID, and that ID.
    poolings: Int64s | None = None
    offsets: Int64s | None = None
    first_offsets: Int64s | None = None
    stop_offsets: Int64s | None = None
    # All features have as many bags, and their outputs are the columns of one array.
    side_by_side: bool = False

    @staticmethod
    def unpooled(arrays: Sequence[Int64s]) -> "Bags":
        """A feature per array, of any shape."""
        return Bags(*end_to_end(arrays))


def end_to_end(arrays: Sequence[Int64s]) -> tuple[Int64s, Int64s, Int64s]:
    """A flat copy of all, and where each starts and stops in it."""
    bounds = bounds_of([array.size for array in arrays])
    flat = np.concatenate(arrays, axis=None) if arrays else np.empty(0, np.int64)
    return flat, bounds[:-1], bounds[1:]


def bounds_of(sizes: Sequence[int]) -> Int64s:
    """Where each of so many IDs start, end to end, and where the last end."""
    check_batch_size(sum(sizes))
    return np.array([0, *itertools.accumulate(sizes)], np.int64)


def check_batch_size(size: int) -> None:
    if size > MAX_BATCH_IDS:
        raise InvalidInput(
            f"{size:,} IDs over all tables exceed the limit of {MAX_BATCH_IDS:,} a call; "
            "split the batch"
        )


def check_lookup_size(floats: int) -> None:
    if 4 * floats > MAX_LOOKUP_BYTES:
        raise InvalidInput(
            f"the lookup would return {4 * floats:,} bytes, over the limit of "
            f"{MAX_LOOKUP_BYTES:,}; split the batch"
        )


class Batch(abc.ABC):
    """The distinct IDs, by shard, table and bucket, with the way back to positions and bags.

    It is also the handle that links a lookup to its update: each share remembers its IDs' slots.
    """

    def __init__(self, tables: TableSet, world_size: int, device: str) -> None:
        self.tables, self.world_size, self.device = tables, world_size, device

    @property
    @abc.abstractmethod
    def shares(self) -> list[Share]:
        """By rank. For IDs on a GPU, the first use of these or of `counts` waits for their copy."""

    @property
    @abc.abstractmethod
    def counts(self) -> Counts:
        """How often each distinct ID occurs."""

    @abc.abstractmethod
    def counts_in(self, features: Bools | None) -> Counts:
        """The same within some of its features, or with None in all."""

    @property
    @abc.abstractmethod
    def lookup_floats(self) -> int:
        """The most that a lookup returns, as far as the host knows without a wait."""

    @abc.abstractmethod
    def outputs(self) -> list[list[int]]:
        """Per feature: the number of its pooled rows, and their dim."""

    @abc.abstractmethod
    def remade(self, tables: TableSet, world_size: int) -> Self:
        """Of the same input."""

    def outputs_to_place(self, from_bytes: int) -> core.Outputs | None:
        """Where its rows can go piece by piece as they arrive, if they can and are so many."""
        return None

    def after_lookup(self, for_step: bool, counted: Bools | None = None) -> None:  # noqa: B027
        """Begins what no lookup waits for. A step is going to ask for `counts_in(counted)`."""

    def routed(self, world_size: int) -> Self:
        """After a resize, the same IDs belong to other shards."""
        return self if world_size == self.world_size else self.remade(self.tables, world_size)

    def id_bounds(self) -> list[int]:
        """Where each rank's IDs start, and where the last's end."""
        return [0, *itertools.accumulate([share.size for share in self.shares])]

    def float_bounds(self) -> list[int]:
        """The same for their rows, end to end."""
        return [0, *itertools.accumulate([share.floats for share in self.shares])]


class HostBatch(Batch):
    """Offsets that are out of order raise ValueError."""

    def __init__(self, tables: TableSet, bags: Bags, world_size: int) -> None:
        super().__init__(tables, world_size, "cpu")
        self.bags = bags
        self.native = core.Batch(tables.numbers, tables.dims, tables.of_feature, world_size, *bags)
        self._shares = self.native.shares()

    @property
    def shares(self) -> list[Share]:
        return self._shares

    @property
    def counts(self) -> Counts:
        return self.native.counts

    def counts_in(self, features: Bools | None) -> Counts:
        return self.counts if features is None else self.native.counts_in(features)

    @property
    def lookup_floats(self) -> int:
        return max(self.native.bag_floats, self.native.floats)

    def outputs(self) -> list[list[int]]:
        lines: list[list[int]] = self.native.outputs().reshape(-1, 2).tolist()
        return lines

    def remade(self, tables: TableSet, world_size: int) -> Self:
        return type(self)(tables, self.bags, world_size)

    def outputs_to_place(self, from_bytes: int) -> core.Outputs | None:
        pays = 4 * self.native.floats > from_bytes and self.native.has_bags_of_one
        return core.Outputs(self.native) if pays else None

    def is_of(self, tables: TableSet, bags: Bags) -> bool:
        """Whether it was made of just these unpooled IDs."""
        ours = self.bags
        return (
            tables is self.tables
            and np.array_equal(bags.stops, ours.stops)
            and np.array_equal(bags.ids, ours.ids)
        )

    def by_position(self, flags: Sequence[Bools]) -> Bools:
        """From each rank's flags to one for each of the caller's IDs. Padding's is False."""
        native, spread = self.native, np.zeros(self.bags.ids.size, np.bool_)
        spread[native.sources] = np.concatenate(flags)[native.inverse]
        return spread

    def first_sources(self) -> Int32s:
        """For each distinct ID, where it first is among the caller's IDs."""
        native = self.native
        return native.sources[native.positions[native.starts[:-1]]]


_ANY_TABLE = TableSet([Table("any", 1)])


def batch_of_ids(ids: Int64s) -> HostBatch:
    """Deduplicates one array that belongs to no table."""
    return HostBatch(_ANY_TABLE, Bags.unpooled([ids]), 1)
