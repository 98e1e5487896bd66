"""Reads some buckets of one shard's file, and verifies what it reads."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from zch.checkpoint.files import ClosedFile, File
from zch.checkpoint.layout import Layout
from zch.checkpoint.manifest import Layer, damaged
from zch.checkpoint.writer import read_summary
from zch.core.digest import CHECKSUMS, COUNTERS, SIZES, WHOLE, Summarizer, bytes_of
from zch.core.native import Int64s
from zch.core.records import (
    MAX_COUNTER,
    Chunk,
    Column,
    Size,
    StoreState,
    check_chunk,
    columns_of,
    rows_per_chunk,
)
from zch.core.routing import BUCKETS, buckets_of, buckets_of_rank
from zch.errors import InvalidInput

_MAX_HEADER_BYTES = 100_000_000  # That of the safetensors library.


class ShardFile:
    def __init__(
        self, file: File | ClosedFile, layout: Layout, state: StoreState, buckets: range
    ) -> None:
        self.file, self.layout, self.state, self.buckets = file, layout, state, buckets

    def part(self, name: str) -> "TablePart | None":
        """None if the table has nothing in these buckets."""
        if (size := self.layout.sizes.get(name)) is None:
            return None
        first = self.buckets.start - self.layout.buckets.start
        whole = read_summary(self.file, self.layout, name)
        ends = whole[:, SIZES].copy()
        whole[:, SIZES] = np.diff(ends, axis=0, prepend=0)
        if min(ends.min(), whole[:, : COUNTERS.stop].min()) < 0 or tuple(ends[-1]) != size:
            raise damaged(self.file.path, f"the offsets of table {name!r} are wrong")
        if whole[:, COUNTERS].max() > MAX_COUNTER:
            raise damaged(self.file.path, f"a counter of table {name!r} is too large")
        own = slice(first, first + len(self.buckets))
        summary, starts = whole[own], ends[own] - whole[own, SIZES]
        return TablePart(self, name, summary, starts) if summary.any() else None

    def parts(self) -> Iterator["TablePart"]:
        return (part for name in self.layout.sizes if (part := self.part(name)) is not None)


class TablePart:
    """One table in those buckets. `summary` and `starts` have a line per bucket."""

    def __init__(self, shard: ShardFile, name: str, summary: Int64s, starts: Int64s) -> None:
        self.name, self.summary = name, summary
        self.size = Size(*summary[:, SIZES].sum(axis=0).tolist())
        self._shard, self._starts, self._table = shard, starts, shard.state.tables[name]

    def chunks(self) -> Iterator[Chunk]:
        """The checksums are compared after the last chunk: use nothing before the end."""
        return self._verified(self._chunks(), self._shard.buckets)

    def read(self, buckets: range, keys_only: bool = False) -> Chunk:
        """Those buckets' records. With `keys_only`, just ids and pending, and unverified."""
        lines = self._lines(buckets)
        first, count = self._starts[lines.start].tolist(), self.summary[lines, SIZES].sum(axis=0)
        chunk = Chunk(
            self.name,
            **{
                c.name: self._column(c, first[c.of_pending], int(count[int(c.of_pending)]))
                for c in columns_of(self._table)
                if not keys_only or c.name in ("ids", "pending")
            },
        )
        if not keys_only:
            (chunk,) = self._verified([chunk], buckets)
        elif (found := buckets_of(np.concatenate([chunk.ids, chunk.pending[:, 0]]))).size and (
            found.min() < buckets.start or found.max() >= buckets.stop
        ):
            raise damaged(self._shard.file.path, f"table {self.name!r} has an ID out of its bucket")
        return chunk

    def _lines(self, buckets: range) -> slice:
        first = self._shard.buckets.start
        return slice(buckets.start - first, buckets.stop - first)

    def _chunks(self) -> Iterator[Chunk]:
        buckets, step = self._shard.buckets, rows_per_chunk(self._table)
        if (whole := np.flatnonzero(self.summary[:, WHOLE])).size:
            yield Chunk(self.name, whole=buckets.start + whole)
        starts = self._starts[0].tolist()
        for pending, first, count in zip((False, True), starts, self.size, strict=True):
            columns = [column for column in columns_of(self._table) if column.of_pending == pending]
            for at in range(first, first + count, step):
                lines = min(step, first + count - at)
                yield Chunk(self.name, **{c.name: self._column(c, at, lines) for c in columns})
        if self.summary[:, COUNTERS].any():
            yield Chunk(self.name, counters=np.column_stack([buckets, self.summary[:, COUNTERS]]))

    def _verified(self, chunks: Iterable[Chunk], buckets: range) -> Iterator[Chunk]:
        shard, seen = self._shard, Summarizer(self._table, buckets)
        for chunk in chunks:
            try:
                check_chunk(chunk, self._table, shard.state, buckets, shard.layout.is_delta)
                seen.add(chunk)
            except InvalidInput as error:
                raise damaged(shard.file.path, error) from None
            yield chunk
        differs = seen.summary != self.summary[self._lines(buckets)]
        wrong = np.flatnonzero(differs[:, SIZES].any(axis=1) | differs[:, CHECKSUMS].any(axis=1))
        if wrong.size:
            raise damaged(
                shard.file.path,
                f"table {self.name!r} fails its checksum in bucket {buckets[wrong[0]]}",
            )

    def _column(self, column: Column, first: int, lines: int) -> Any:
        array = np.empty((lines, *column.line), column.dtype)
        if array.size:
            offset = self._shard.layout.starts[self.name, column.name] + first * column.line_bytes
            self._shard.file.read_into(bytes_of(array), offset)
        return array


@contextlib.contextmanager
def open_shard_file(
    directory: Path, layer: Layer, state: StoreState, buckets: range
) -> Iterator[ShardFile]:
    """`buckets` lie within one of the layer's files."""
    rank = buckets.start * len(layer.shards) // BUCKETS
    entry, held = layer.shards[rank], buckets_of_rank(rank, len(layer.shards))
    with File.open_checked(directory, entry) as file:
        try:
            length = 8 + int.from_bytes(file.read(0, 8), "little")
            if length > min(entry.checked_bytes, _MAX_HEADER_BYTES):
                raise ValueError("its header is too long")
            layout = Layout.parse(bytes(file.read(0, length)), state.tables, held, layer.parent)
            if (layout.head_bytes, layout.file_bytes) != (entry.checked_bytes, entry.size):
                raise ValueError("its size does not fit its header")
        except ValueError as error:
            raise damaged(file.path, error) from None
        if not layout.is_delta:
            yield ShardFile(file, layout, state, buckets)
            return
    # A restore reads all deltas for all workers at once, which would use up the descriptors.
    yield ShardFile(ClosedFile(file.path), layout, state, buckets)
