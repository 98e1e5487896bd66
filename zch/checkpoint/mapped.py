"""`zch.open`: lookups in NumPy, straight from a checkpoint's files. It needs no torch."""

import functools
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

import numpy as np
import xxhash

from zch import checks
from zch.checkpoint.files import PathLike, naming
from zch.checkpoint.layout import Layout
from zch.checkpoint.manifest import Layer
from zch.checkpoint.places import is_url, location
from zch.checkpoint.reader import Checkpoint, open_checkpoint
from zch.checkpoint.shard_file import failed_checksum
from zch.core import native
from zch.core.batch import check_lookup_size
from zch.core.ids import as_ids
from zch.core.native import Bools, Floats, Int64s, core
from zch.core.routing import checked_buckets
from zch.core.rows import Missing
from zch.core.schema import Schema, number_of
from zch.errors import InvalidInput
from zch.tables import Table, find_table


class MappedCheckpoint:
    """One save's rows, read-only. Later saves to its directory do not change or delete them.

    The first read of a table's bucket verifies that bucket. Any number of threads may read.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._directory, self._state = checkpoint.directory, checkpoint.state
        self._schema = Schema(self._state.tables, self._state.seed)
        paths: list[Path] = []
        damaged = functools.partial(_raise_damaged, paths, self._schema)
        records = core.MappedRecords(self._schema.native, xxhash.xxh3_64_intdigest, damaged)
        for number, layer in enumerate(checkpoint.manifest.layers):
            paths += _map_layer(records, checkpoint, layer, number)
        self._records: core.MappedRecords | None = records

    @property
    def tables(self) -> Mapping[str, Table]:
        return types.MappingProxyType(self._state.tables)

    @property
    def step(self) -> int:
        return self._state.step

    def lookup(
        self, ids: Mapping[str, Any], *, missing: Literal["initial", "zeros"] = "initial"
    ) -> dict[str, Floats]:
        """Float32 rows of shape `ids.shape + (dim,)` per table, with the bits of `Store.lookup`."""
        names = tuple(checks.mapping("a lookup", ids, '{"user": ids}'))
        tables, zeros = self._schema.select(names), Missing.named(missing) == Missing.ZEROS
        arrays = [as_ids(ids[name], f"the IDs for table {name!r}") for name in names]
        shapes = [(*a.shape, dim) for a, dim in zip(arrays, tables.feature_dims, strict=True)]
        check_lookup_size(sum(a.size * shape[-1] for a, shape in zip(arrays, shapes, strict=True)))
        rows = self._mapped().lookup(tables.numbers[tables.of_feature], arrays, zeros)
        return dict(zip(names, map(np.ndarray.reshape, rows, shapes), strict=True))

    def contains(self, table: str, ids: Any) -> Bools:
        """Whether each ID has a row."""
        number, array = self._number(table), as_ids(ids, f"the IDs for table {table!r}")
        found = np.empty(array.shape, np.bool_)
        self._mapped().contains(number, array, found)
        return found

    def export(self, table: str, *, buckets: range | None = None) -> tuple[Int64s, Floats]:
        """A table's IDs in ascending order, and their weights; all, or those of some buckets."""
        records, number, within = self._mapped(), self._number(table), checked_buckets(buckets)
        ids = np.unique(records.candidates(number, within.start, within.stop))
        records.contains(number, ids, found := np.empty(ids.size, np.bool_))
        (rows,) = records.lookup(np.array([number], np.uint64), [ids := ids[found]], True)
        return ids, rows.reshape(ids.size, self.tables[table].dim)

    def close(self) -> None:
        """The files are unmapped once the reads that are under way have ended."""
        self._records = None

    def _number(self, table: str) -> int:
        return number_of(find_table(self._state.tables, table).name)

    def _mapped(self) -> core.MappedRecords:
        if (records := self._records) is None:
            raise InvalidInput(f"the checkpoint in {self._directory} is closed; open it again")
        return records

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidInput("an open checkpoint cannot be pickled; call zch.open in each process")

    def __repr__(self) -> str:
        names = checks.show(list(self.tables))
        return f"<zch.open({str(self._directory)!r}), step {self.step}, tables {names}>"


def open(path: PathLike) -> MappedCheckpoint:
    """Maps a checkpoint into memory, with its deltas. It reads no row until it is asked."""
    if is_url(url := location(path)):
        raise InvalidInput(
            f"zch.open maps files, which {url} cannot give; copy it to a directory with "
            "zch-reshard --out, or use zch.Store.load"
        )
    native.configure()
    with open_checkpoint(path) as checkpoint:
        return MappedCheckpoint(checkpoint)


def _map_layer(
    records: core.MappedRecords, checkpoint: Checkpoint, layer: Layer, number: int
) -> list[Path]:
    """A mapping keeps its file's bytes, even once a later save has deleted the file."""
    paths = [checkpoint.directory / entry.name for entry in layer.shards]
    for rank, path in enumerate(paths):
        layout = checkpoint.layout_of(layer, rank)
        where = layout.file_bytes, number, layout.buckets.start, len(layout.buckets)
        with naming(path, "map"), path.open("rb") as file:
            records.add_file(file.fileno(), *where, _tables_in(layout))
    return paths


def _tables_in(layout: Layout) -> list[tuple[int, int, int, int, int, int, int]]:
    tables = []
    for (name, size), starts in zip(layout.sizes.items(), layout.starts.tolist(), strict=True):
        ids, _, weights, _, pending, summary = starts
        tables.append((number_of(name), size.rows, size.pending, summary, ids, pending, weights))
    return tables


def _raise_damaged(
    paths: Sequence[Path], schema: Schema, file: int, table: int, bucket: int
) -> NoReturn:
    raise failed_checksum(paths[file], schema.by_number[table].name, bucket)
