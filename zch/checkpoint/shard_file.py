"""Reads some buckets of one shard's file, and verifies what it reads."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zch.checkpoint.files import File
from zch.checkpoint.layout import Layout
from zch.checkpoint.manifest import FileEntry, damaged
from zch.core.digest import COUNTERS, SUMMARY_WIDTH, WHOLE, Summarizer, bytes_of
from zch.core.native import Int64s, core
from zch.core.records import (
    MAX_COUNTER,
    Chunk,
    StoreState,
    check_chunk,
    columns_of,
    rows_per_chunk,
)
from zch.core.routing import buckets_of
from zch.errors import CheckpointError, InvalidInput
from zch.tables import Tables

KEY_COLUMNS = ("ids", "pending")

_MAX_HEADER_BYTES = 100_000_000  # That of the safetensors library.


def read_layout(
    file: File, entry: FileEntry, tables: Tables, buckets: range, parent: str | None
) -> Layout:
    """Of a file that should hold just those buckets."""
    try:
        length = 8 + int.from_bytes(file.read(0, 8), "little")
        if length > min(entry.checked_bytes, _MAX_HEADER_BYTES):
            raise ValueError("its header is too long")
        layout = Layout.parse(bytes(file.read(0, length)), tables, buckets, parent)
        if (layout.head_bytes, layout.file_bytes) != (entry.checked_bytes, entry.size):
            raise ValueError("its size does not fit its header")
    except ValueError as error:
        raise damaged(file.path, error) from None
    return layout


@dataclass(frozen=True)
class ShardFile:
    """`buckets` lie within the layout's."""

    path: Path
    opened: Callable[[], contextlib.AbstractContextManager[File]]
    layout: Layout
    state: StoreState
    buckets: range

    def part(self, name: str) -> "TablePart | None":
        """None if the table has nothing in these buckets."""
        part = TablePart(self, name) if name in self.layout.sizes else None
        return part if part and part.has_any else None

    def parts(self) -> Iterator["TablePart"]:
        return (part for name in self.layout.sizes if (part := self.part(name)) is not None)


class TablePart:
    """One table in those buckets. `summary` has a line per bucket."""

    def __init__(self, shard: ShardFile, name: str) -> None:
        self.name, self._shard, self._table = name, shard, shard.state.tables[name]
        self._columns = columns_of(self._table)
        layout, buckets, width = shard.layout, shard.buckets, shard.layout.summary_width
        *self._offsets, summary_offset = layout.starts[layout.numbers[name]].tolist()
        # The line before ours, if there is one, says where our records begin.
        first = max(0, buckets.start - layout.buckets.start - 1)
        stored = np.empty((buckets.stop - layout.buckets.start - first, width), np.int64)
        with shard.opened() as file:
            file.read_into(bytes_of(stored), summary_offset + first * width * 8)
        self.summary: Int64s = np.empty((len(buckets), SUMMARY_WIDTH), np.int64)
        try:
            totals = core.decode_summary(stored, width, self.summary)
            self._start, self._stop, largest, self.has_whole, self.has_any = totals
            size, is_last = layout.sizes[name], buckets.stop == layout.buckets.stop
            for stop, end in zip(self._stop, size, strict=True):
                if stop > end or (is_last and stop < end):
                    raise ValueError
        except ValueError:
            raise damaged(shard.path, f"the offsets of table {name!r} are wrong") from None
        if largest > MAX_COUNTER:
            raise damaged(shard.path, f"a counter of table {name!r} is too large")
        self.has_counters = largest > 0

    def counts(self) -> Int64s:
        """Each bucket's sizes and counters."""
        return self.summary[:, : COUNTERS.stop]

    def bucket_lines(self) -> Int64s:
        """Each bucket's rows and pending lines together."""
        return self.summary[:, 0] + self.summary[:, 1]

    def chunks(self) -> Iterator[Chunk]:
        """The checksums are compared after the last chunk: use nothing before the end."""
        buckets = self._shard.buckets
        if self.has_whole:
            yield Chunk(self.name, whole=buckets.start + np.flatnonzero(self.summary[:, WHOLE]))
        yield from self._verified(self._records(), buckets)
        if self.has_counters:
            yield Chunk(self.name, counters=np.column_stack([buckets, self.summary[:, COUNTERS]]))

    def read(self, buckets: range, keys_only: bool = False) -> Chunk:
        """Those buckets' records. With `keys_only`, just ids and pending, and unverified."""
        lines = self._lines(buckets)
        arrays: dict[str, Any] = {}
        with self._shard.opened() as file:
            for field in (0, 1):
                start, stop = self._start[field], self._stop[field]
                if start < stop and buckets != self._shard.buckets:
                    start += int(self.summary[: lines.start, field].sum())
                    stop = start + int(self.summary[lines, field].sum())
                if start < stop:
                    arrays |= self._read_lines(file, bool(field), start, stop, keys_only)
        chunk = Chunk(self.name, **arrays)
        if not keys_only:
            (chunk,) = self._verified([chunk], buckets)
        elif (found := buckets_of(np.concatenate([chunk.ids, chunk.pending[:, 0]]))).size and (
            found.min() < buckets.start or found.max() >= buckets.stop
        ):
            raise damaged(self._shard.path, f"table {self.name!r} has an ID out of its bucket")
        return chunk

    def _lines(self, buckets: range) -> slice:
        first = self._shard.buckets.start
        return slice(buckets.start - first, buckets.stop - first)

    def _records(self) -> Iterator[Chunk]:
        most = rows_per_chunk(self._table)
        with self._shard.opened() as file:
            for pending, start, stop in zip((False, True), self._start, self._stop, strict=True):
                for at in range(start, stop, most):
                    arrays = self._read_lines(file, pending, at, min(at + most, stop))
                    yield Chunk(self.name, **arrays)

    def _read_lines(
        self, file: File, pending: bool, start: int, stop: int, keys_only: bool = False
    ) -> dict[str, Any]:
        arrays = {}
        for column, offset in zip(self._columns, self._offsets, strict=True):
            if column.of_pending == pending and (not keys_only or column.name in KEY_COLUMNS):
                arrays[column.name] = array = np.empty((stop - start, *column.line), column.dtype)
                if array.size:
                    file.read_into(bytes_of(array), offset + start * column.line_bytes)
        return arrays

    def _verified(self, chunks: Iterable[Chunk], buckets: range) -> Iterator[Chunk]:
        shard, seen = self._shard, Summarizer(self._table, buckets)
        for chunk in chunks:
            try:
                check_chunk(chunk, self._table, shard.state, buckets, shard.layout.is_delta)
                seen.add(chunk)
            except InvalidInput as error:
                raise damaged(shard.path, error) from None
            yield chunk
        if (line := core.first_difference(seen.summary, self.summary[self._lines(buckets)])) >= 0:
            raise failed_checksum(shard.path, self.name, buckets[line])


def failed_checksum(path: Path, table: str, bucket: int) -> CheckpointError:
    return damaged(path, f"table {table!r} fails its checksum in bucket {bucket}")
