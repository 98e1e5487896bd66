"""Streams chunks into one shard's file."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from zch.checkpoint.files import ClosedFile, File
from zch.checkpoint.layout import SUMMARY, Layout
from zch.checkpoint.manifest import FileEntry
from zch.core.digest import SIZES, SUMMARY_WIDTH, Summarizer, bytes_of
from zch.core.native import Int64s
from zch.core.records import Chunk, Size, columns_of
from zch.errors import CheckpointError
from zch.tables import Tables


def write_shard(
    path: Path,
    tables: Tables,
    buckets: range,
    sizes: Mapping[str, Size],
    chunks: Iterable[Chunk],
    parent: str | None = None,
) -> FileEntry:
    """A table's chunks may come in several runs, as long as no bucket is split between runs."""
    layout = Layout(tables, buckets, sizes, parent)
    ends = dict(layout.starts)
    with File.create(path) as file:
        file.resize(layout.file_bytes)
        file.write(layout.header, 0)
        for name, run in itertools.groupby(chunks, key=lambda chunk: chunk.table):
            summarizer, columns = Summarizer(tables[name], buckets), columns_of(tables[name])
            for chunk in run:
                summarizer.add(chunk)
                for column in columns:
                    if data := bytes_of(getattr(chunk, column.name)):
                        file.write(data, ends[name, column.name])
                        ends[name, column.name] += data.nbytes
            # Summaries wait in the file, so that memory does not grow with the tables.
            _write_summary(
                file, layout, name, read_summary(file, layout, name) + summarizer.summary
            )

        for name, size in layout.sizes.items():
            summary = read_summary(file, layout, name)
            summary[:, SIZES] = summary[:, SIZES].cumsum(axis=0)  # Sizes become end offsets.
            if Size(*summary[-1, SIZES].tolist()) != size:
                raise CheckpointError(f"{path}: table {name!r} did not arrive whole; save again")
            _write_summary(file, layout, name, summary)
        return file.seal(layout.head_bytes)


def read_summary(file: File | ClosedFile, layout: Layout, name: str) -> Int64s:
    stored = np.empty((len(layout.buckets), layout.summary_width), np.int64)
    file.read_into(bytes_of(stored), layout.starts[name, SUMMARY])
    summary = np.zeros((len(stored), SUMMARY_WIDTH), np.int64)
    summary[:, : layout.summary_width] = stored
    return summary


def _write_summary(file: File, layout: Layout, name: str, summary: Int64s) -> None:
    file.write(bytes_of(summary[:, : layout.summary_width]), layout.starts[name, SUMMARY])
