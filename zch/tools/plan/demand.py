"""What a table will be asked to hold and to move."""

from dataclasses import dataclass

from zch.core.declarations import quota_of
from zch.core.records import Size
from zch.core.routing import BUCKETS
from zch.tables import Table

# TableIndex::pending_limit.
_LEAST_PENDING_PER_BUCKET = 4096
_PENDING_PER_ROW = 4


@dataclass(frozen=True)
class Demand:
    table: Table
    ids: int  # Distinct ones that earn a row; with a ttl, those alive at once.
    ids_per_step: int  # Distinct ones, of one trainer.
    pending: int | None = 0  # IDs below min_count. None stands for as many as are kept.
    estimated: bool = False  # Whether `ids` is from a sample.

    @property
    def max_rows(self) -> int | None:
        quota = quota_of(self.table)
        return None if quota is None else quota * BUCKETS

    @property
    def most_pending(self) -> int:
        return _LEAST_PENDING_PER_BUCKET * BUCKETS + _PENDING_PER_ROW * (self.max_rows or self.ids)

    @property
    def size(self) -> Size:
        """Over all workers."""
        pending = self.most_pending if self.pending is None else self.pending
        return Size(min(self.ids, self.max_rows or self.ids), min(pending, self.most_pending))

    @property
    def overflows(self) -> bool:
        return self.table.capacity is not None and self.ids > self.table.capacity
