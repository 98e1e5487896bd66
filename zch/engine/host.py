"""The native engine: rows in host memory or spilled, on the C++ kernels of csrc/host/engine.cpp."""

import collections
import contextlib
from collections.abc import Iterable, Sequence

from zch.core.batch import Share
from zch.core.native import Floats, Int32s, core, empty_rows
from zch.core.records import Chunk
from zch.core.rows import Rows
from zch.core.schema import Schema
from zch.engine.engine import Announce, Engine, PreparedStep
from zch.engine.records import CacheFigures, TableRecords, TableRows
from zch.limits import MAX_SLOTS
from zch.tables import Table

SERVE_DTYPES = ("float32", "float16", "bfloat16", "int8")


class HostEngine(Engine):
    """With a `serve_dtype` it is a replica's: it keeps weights alone, and takes no steps."""

    def __init__(
        self,
        buckets: range,
        max_memory: int | None = None,
        serve_dtype: str | None = None,
        cache: core.SpillCache | None = None,
    ) -> None:
        row_format = core.RowFormat[serve_dtype or "training"]
        shape, self._cache = (buckets.start, len(buckets), row_format), cache
        self._native = core.HostEngine(*shape) if cache is None else core.HostEngine(*shape, cache)
        self._backend = f"replica-{serve_dtype}" if serve_dtype else "native"
        super().__init__(self._native.index, buckets, "cpu", max_memory)

    def backend_for(self, table: Table) -> str:
        return self._backend

    def check_can_serve(self, tables: Iterable[Table]) -> None:
        """It serves every table."""

    def _read_rows(self, share: Share, zero_missing: bool) -> Rows:
        return self._native.read(share, zero_missing)

    def _reserve(self, step: PreparedStep) -> PreparedStep:
        self._native.reserve(step.plan)
        return step

    def _commit(self, step: PreparedStep, watched: int | None, announce: Announce | None) -> None:
        def before_rows(plan: core.StepPlan) -> None:
            self._hand_over(plan)
            if announce is not None:
                with contextlib.suppress(MemoryError):
                    announce(self._rejected(plan))

        is_needed = watched is not None or announce is not None
        self._native.commit(
            step.plan, *step.change[1:], watched, before_rows if is_needed else None
        )

    def _rows_of(self, table: core.OpenTable) -> TableRows:
        return _HostTableRows(self.schema.by_number[table.number], table.rows)

    @property
    def cached_bytes(self) -> int:
        return 0 if self._cache is None else self._cache.used_bytes()

    def _cache_figures(self, ordinal: int) -> CacheFigures:
        found = self._index.at(ordinal).rows.cache_figures()
        return CacheFigures(found.cached_bytes, found.spilled_bytes, found.hits, found.misses)

    @property
    def room_for_old_rows(self) -> int | None:
        """They take it from the cache, which keeps half."""
        spare = self.spare_memory
        return spare if spare is None or self._cache is None else spare // 2

    def reserve_disk(self, changes: Sequence[Chunk]) -> None:
        if self._cache is None:
            return
        rows = collections.Counter[str]()
        for chunk in changes:
            rows[chunk.table] += chunk.ids.size
        for name, count in rows.items():
            (records := self.load(name)).rows.reserve(min(records.rows_held + count, MAX_SLOTS))
        self._cache.reserve_file()

    def leave_for_old_rows(self, size: int) -> None:
        if self._cache is not None:
            self._cache.lend(max(0, min(size, self.room_for_old_rows or 0)))


class _HostTableRows:
    def __init__(self, table: Table, rows: core.Rows) -> None:
        self._dim, self._rows = table.dim, rows

    def reserve(self, slots: int) -> None:
        self._rows.reserve(slots)

    def copy_out(self, slots: Int32s, with_state: bool) -> tuple[Floats, Floats]:
        weights = empty_rows(slots.size, self._dim)
        state = empty_rows(slots.size if with_state else 0, self._rows.state_dim)
        self._rows.copy_out(slots, weights, state if with_state else None)
        return weights, state

    def copy_in(self, slots: Int32s, weights: Floats, state: Floats | None) -> None:
        self._rows.copy_in(slots, weights, state if self._rows.state_dim else None)

    def move(self, sources: Int32s, targets: Int32s) -> None:
        self._rows.move(sources, targets)

    def shrink(self, slots: int) -> None:
        self._rows.shrink(slots)


def empty_records(table: Table, buckets: range, weights_only: bool = False) -> TableRecords:
    """A table on the host that belongs to no shard."""
    engine = HostEngine(buckets, serve_dtype="float32" if weights_only else None)
    engine.declare(Schema({table.name: table}, 0))
    return engine.load(table.name)
