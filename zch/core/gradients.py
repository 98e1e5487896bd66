"""One summed gradient per table and ID, and how several such sums become one."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from zch.core.batch import Bags, Batch, HostBatch, Share, check_batch_size
from zch.core.native import Counts, Int64s
from zch.core.pooling import Sums
from zch.core.schema import TableSet
from zch.errors import InvalidInput
from zch.tables import Table


class Gradients(NamedTuple):
    batch: Batch
    counts: Counts  # How often each ID occurred, apart from its uses with `count=False`.
    sums: Sums

    def not_finite(self) -> dict[str, int]:
        """The tables that have a NaN or an infinity, each with the first ID that has one."""
        found: dict[str, int] = {}
        for rank, share in enumerate(() if self.sums.finite else self.batch.shares):
            rows, ids = self.sums.part(rank).flat(), share.ids
            for table, size in zip(self.batch.tables.tables, share.sizes.tolist(), strict=True):
                finite = np.isfinite(rows[: size * table.dim]).reshape(size, table.dim).all(axis=1)
                if not finite.all():
                    found.setdefault(table.name, int(ids[finite.argmin()]))
                rows, ids = rows[size * table.dim :], ids[size:]
        return found


def tables_in(parts: Iterable[Gradients]) -> list[Table]:
    tables: dict[str, Table] = {}
    for table in itertools.chain.from_iterable(part.batch.tables.tables for part in parts):
        if tables.setdefault(table.name, table).dim != table.dim:
            raise replaced(table.name)
    return list(tables.values())


def replaced(name: str) -> InvalidInput:
    return InvalidInput(f"table {name!r} was replaced since its lookup; call zero_grad()")


def merged(parts: Sequence[Gradients], tables: Sequence[Table], world_size: int) -> Gradients:
    """Adds the parts up by ID, in their order. The result has just `tables`, whatever they have."""
    shares = [part.batch.shares for part in parts]
    counts = [part.counts for part in parts]
    batch, totals, where = merged_batch(shares, counts, TableSet(tables), world_size)
    place = max((part.sums for part in parts), key=lambda sums: sums.on_device)
    return Gradients(batch, totals, place.sum_here(batch, [part.sums for part in parts], where))


def merged_batch(
    parts: Sequence[Sequence[Share]], counts: Sequence[Counts], tables: TableSet, world_size: int
) -> tuple[HostBatch, Counts, Int64s]:
    """A batch with a feature for each table of each share, and its IDs' total counts.

    A part's shares have their rows end to end. The last result has each feature's part, and the
    first float of its rows there.
    """
    shares = [share for part in parts for share in part]
    check_batch_size(sum(share.size for share in shares))
    numbers = np.concatenate([share.tables for share in shares])
    sizes = np.concatenate([share.sizes for share in shares])
    floats = sizes * np.concatenate([share.dims for share in shares])
    part_of = np.repeat(range(len(parts)), [sum(len(s.tables) for s in part) for part in parts])
    part_starts = np.cumsum([0, *(sum(share.floats for share in part) for part in parts)])
    where = np.column_stack([part_of, floats.cumsum() - floats - part_starts[part_of]])

    kept = (sizes > 0) & np.isin(numbers, tables.numbers)
    ids, stops = np.concatenate([share.ids for share in shares]), sizes.cumsum()
    bags = Bags(ids, (stops - sizes)[kept], stops[kept])
    batch = HostBatch(tables.for_features(numbers[kept]), bags, world_size)
    return batch, batch.native.total_counts(np.concatenate(counts)), where[kept]
