"""Reads any range of buckets from a checkpoint, and verifies what it reads."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from zch.checkpoint.commit import reading
from zch.checkpoint.files import File, PathLike, as_path, check_size, naming
from zch.checkpoint.layout import Layout
from zch.checkpoint.manifest import Manifest, damaged, read_manifest
from zch.checkpoint.writer import read_summary_tensor
from zch.digest import COUNTERS, SIZES, BucketDigests, Summarizer, bytes_of, store_digest
from zch.errors import InvalidInput
from zch.native import Int64s
from zch.records import Chunk, Column, Size, StoreState, check_chunk, columns_of, rows_per_chunk
from zch.routing import ALL_BUCKETS, buckets_of_rank, overlap
from zch.tables import Table

_MAX_HEADER_BYTES = 100_000_000  # That of the safetensors library.


class ShardFile:
    """Some buckets of one open file."""

    def __init__(self, file: File, layout: Layout, state: StoreState, buckets: range) -> None:
        self.buckets = buckets
        self._file, self._layout, self._state = file, layout, state

    def summaries(self) -> Iterator[tuple[str, Int64s, Size]]:
        """Per table with anything in these buckets: its name, its summary and where they start."""
        first = self.buckets.start - self._layout.buckets.start
        for name, size in self._layout.sizes.items():
            whole = read_summary_tensor(self._file, self._layout, name)
            ends = whole[:, SIZES].copy()
            whole[:, SIZES] = np.diff(ends, axis=0, prepend=0)
            if min(ends.min(), whole[:, : COUNTERS.stop].min()) < 0 or tuple(ends[-1]) != size:
                raise damaged(self._file.path, f"the offsets of table {name!r} are wrong")
            summary = whole[first : first + len(self.buckets)]
            if summary.any():
                yield name, summary, Size(*(ends[first] - whole[first, SIZES]).tolist())

    def chunks(self) -> Iterator[Chunk]:
        """A table's checksums are compared after its last chunk: use nothing before the end."""
        for name, summary, start in self.summaries():
            table = self._state.tables[name]
            seen = Summarizer(table, self.buckets)
            for chunk in self._table_chunks(name, summary, start):
                try:
                    check_chunk(chunk, table, self._state, self.buckets)
                    _check_alive(chunk, table, self._state.clock)
                    seen.add(chunk)
                except InvalidInput as error:
                    raise damaged(self._file.path, error) from None
                yield chunk
            if (wrong := np.flatnonzero((seen.summary != summary).any(axis=1))).size:
                bucket = self.buckets[wrong[0]]
                raise damaged(
                    self._file.path, f"table {name!r} fails its checksum in bucket {bucket}"
                )

    def _table_chunks(self, name: str, summary: Int64s, start: Size) -> Iterator[Chunk]:
        table = self._state.tables[name]
        step = rows_per_chunk(table)
        for pending, first, count in zip((False, True), start, size_of(summary), strict=True):
            columns = [column for column in columns_of(table) if column.of_pending == pending]
            for at in range(first, first + count, step):
                lines = min(step, first + count - at)
                yield Chunk(name, **{c.name: self._read(name, c, at, lines) for c in columns})
        if summary[:, COUNTERS].any():
            yield Chunk(name, counters=np.column_stack([self.buckets, summary[:, COUNTERS]]))

    def _read(self, name: str, column: Column, first: int, lines: int) -> Any:
        array = np.empty((lines, *column.line), column.dtype)
        if array.size:
            offset = self._layout.starts[name, column.name] + first * column.line_bytes
            self._file.read_into(bytes_of(array), offset)
        return array


def _check_alive(chunk: Chunk, table: Table, clock: int) -> None:
    """A load would drop what has expired, and so give another digest than the file's."""
    if table.ttl is not None:
        for last_clocks in (chunk.usage[:, 2], chunk.pending[:, 3]):
            if (last_clocks < clock - table.ttl).any():
                raise InvalidInput(f"table {table.name!r} holds a record that has expired")


def size_of(summary: Int64s) -> Size:
    return Size(*summary[:, SIZES].sum(axis=0).tolist())


class Checkpoint:
    """Opens only the files that hold the buckets asked for, one at a time."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        with naming(directory, "read"):
            self.manifest: Manifest = read_manifest(directory)
        self.state = self.manifest.state

    def check_sizes(self) -> None:
        """Finds a missing or truncated file without reading any."""
        for entry in (*self.manifest.shards, self.manifest.extra):
            if entry is not None:
                check_size(self.directory, entry)

    def check_extra(self) -> None:
        if self.manifest.extra is not None:
            with File.open_checked(self.directory, self.manifest.extra):
                pass

    def chunks(self, buckets: range = ALL_BUCKETS) -> Iterator[Chunk]:
        for shard in self._shard_files(buckets):
            yield from shard.chunks()

    def sizes(self, buckets: range = ALL_BUCKETS) -> dict[str, Size]:
        """The tables that have records or counters in `buckets`."""
        sizes: dict[str, Size] = {}
        for shard in self._shard_files(buckets):
            for name, summary, _ in shard.summaries():
                before, more = sizes.get(name, Size(0, 0)), size_of(summary)
                sizes[name] = Size(before.rows + more.rows, before.pending + more.pending)
        return sizes

    def digest(self) -> str:
        """From the stored checksums, without reading the records."""
        parts = []
        for shard in self._shard_files(ALL_BUCKETS):
            digests = BucketDigests(shard.buckets)
            for name, summary, _ in shard.summaries():
                digests.add(name, summary)
            parts.append(digests.result())
        return store_digest(self.state, parts)

    def _shard_files(self, buckets: range) -> Iterator[ShardFile]:
        for rank, entry in enumerate(self.manifest.shards):
            held = buckets_of_rank(rank, self.manifest.world_size)
            if not (wanted := overlap(held, buckets)):
                continue
            with File.open_checked(self.directory, entry) as file:
                try:
                    length = 8 + int.from_bytes(file.read(0, 8), "little")
                    if length > min(entry.checked_bytes, _MAX_HEADER_BYTES):
                        raise ValueError("its header is too long")
                    layout = Layout.parse(bytes(file.read(0, length)), self.state.tables, held)
                    if (layout.head_bytes, layout.file_bytes) != (entry.checked_bytes, entry.size):
                        raise ValueError("its size does not fit its header")
                except ValueError as error:
                    raise damaged(file.path, error) from None
                yield ShardFile(file, layout, self.state, wanted)


@contextlib.contextmanager
def open_checkpoint(path: PathLike) -> Iterator[Checkpoint]:
    directory = as_path(path)
    with reading(directory):
        yield Checkpoint(directory)
