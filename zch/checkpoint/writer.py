"""Streams chunks into the files of one shard, or of several neighbours at once."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from zch import limits
from zch.checkpoint.files import File
from zch.checkpoint.layout import SUMMARY, Layout
from zch.checkpoint.listing import create_announced
from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import FileEntry
from zch.checkpoint.storage import Files
from zch.core.digest import SUMMARY_WIDTH, Summarizer, bytes_of
from zch.core.native import Int64s, core
from zch.core.records import Chunk, Size
from zch.core.routing import buckets_of
from zch.errors import CheckpointError
from zch.tables import Tables


def write_shard(
    path: Path,
    tables: Tables,
    buckets: range,
    sizes: Mapping[str, Size],
    chunks: Iterable[Chunk],
    parent: str | None = None,
    files: Files = LOCAL,
) -> FileEntry:
    """A table's chunks may come in several runs, in order of bucket and with none split."""
    return write_shards([path], tables, buckets, [sizes], chunks, parent, files)[0]


def write_shards(
    paths: Sequence[Path],
    tables: Tables,
    buckets: range,
    sizes: Sequence[Mapping[str, Size]],
    chunks: Iterable[Chunk],
    parent: str | None = None,
    files: Files = LOCAL,
) -> list[FileEntry]:
    """The files take equal shares of `buckets`, and a chunk may span any number of them.

    The paths come from a `Draft`.
    """
    share, buffer_bytes = len(buckets) // len(paths), limits.CHUNK_BYTES // 4 // len(paths)
    with contextlib.ExitStack() as stack:
        shards = []
        for number, path in enumerate(paths):
            own = buckets[number * share : (number + 1) * share]
            layout = Layout(tables, own, sizes[number], parent)
            file = stack.enter_context(create_announced(path, files))
            shards.append(_NewFile(file, layout, buffer_bytes))
        summaries = _Summaries(shards)
        for name, run in itertools.groupby(chunks, key=lambda chunk: chunk.table):
            summarizer = Summarizer(tables[name], buckets)
            for chunk in run:
                summarizer.add(chunk)
                _write_records(shards, chunk)
            summaries.write(name, summarizer.summary[: summarizer.stop])
        empty = np.zeros((len(buckets), SUMMARY_WIDTH), np.int64)
        for name in sorted({name for held in sizes for name in held}):
            summaries.write(name, empty)  # The buckets after the table's last record.
        return [shard.seal() for shard in shards]


class _NewFile:
    def __init__(self, file: File, layout: Layout, buffer_bytes: int) -> None:
        self.layout, self._file = layout, file
        self._tensors = core.TensorWriter(layout.starts, layout.stops, buffer_bytes, file.write)
        file.resize(layout.file_bytes)
        file.write(layout.header, 0)

    def append(
        self, name: str, first: int, views: list[memoryview], lines: int, start: int, stop: int
    ) -> None:
        """A slice of views that have `lines` each, to the table's tensors from `first` on."""
        number = self.layout.numbers.get(name)
        if number is None or not self._tensors.append(number, first, views, lines, start, stop):
            raise self.not_whole(name)

    def seal(self) -> FileEntry:
        if (number := self._tensors.first_short()) >= 0:
            raise self.not_whole(list(self.layout.sizes)[number])
        self._tensors.flush()
        return self._file.seal(self.layout.head_bytes)

    def not_whole(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self._file.path}: table {name!r} did not arrive whole; save again"
        )


def _write_records(shards: Sequence[_NewFile], chunk: Chunk) -> None:
    rows = chunk.ids, chunk.usage, chunk.weights, chunk.state
    for first, ids, columns in (
        (0, chunk.ids, rows),
        (len(rows), chunk.pending[:, 0], [chunk.pending]),
    ):
        if not ids.size:
            continue
        views = [bytes_of(column) for column in columns]
        borders = [shard.layout.buckets.start for shard in shards[1:]]
        cuts = np.searchsorted(buckets_of(ids), borders).tolist() if borders else []
        for shard, start, stop in zip(shards, [0, *cuts], [*cuts, ids.size], strict=True):
            if start < stop:
                shard.append(chunk.table, first, views, ids.size, start, stop)


class _Summaries:
    """Writes each run's lines when it ends, so that memory does not grow with the buckets."""

    def __init__(self, shards: Sequence[_NewFile]) -> None:
        self._shards = shards
        self._share, self._width = len(shards[0].layout.buckets), shards[0].layout.summary_width
        # For each table, the lines that are written, and the offsets in the last of them.
        self._written: dict[str, tuple[int, list[int]]] = {}

    def write(self, name: str, summary: Int64s) -> None:
        """`summary` begins at the first file's first bucket, and is empty in the written lines."""
        share, width = self._share, self._width
        done, ends = self._written.get(name) or (0, [0, 0])
        if done and np.count_nonzero(summary[:done]):
            raise self._shards[0].not_whole(name)
        if len(summary) <= done:
            return
        stored = np.empty((len(summary) - done, width), np.int64)
        ends = core.encode_summary(summary[done:], done, share, ends, width, stored)
        self._written[name] = len(summary), ends
        views, lines, start = [bytes_of(stored)], len(stored), 0
        for number in range(done // share, (len(summary) - 1) // share + 1):
            shard, stop = self._shards[number], min((number + 1) * share - done, lines)
            # A file that leaves the table out must have nothing of it.
            if name in shard.layout.numbers or np.count_nonzero(stored[start:stop]):
                shard.append(name, SUMMARY, views, lines, start, stop)
            start = stop
