"""Reads any range of buckets from a checkpoint, with or without deltas."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from zch.checkpoint import series
from zch.checkpoint.chain import FoldedTable
from zch.checkpoint.files import File, PathLike, check_size, naming
from zch.checkpoint.layout import Layout
from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import MANIFEST, FileEntry, Layer, Manifest, damaged, read_manifest
from zch.checkpoint.places import files_for, location
from zch.checkpoint.retable import converted
from zch.checkpoint.shard_file import ShardFile, TablePart, read_layout
from zch.checkpoint.storage import Files, Mode
from zch.checkpoint.sweep import holding
from zch.core.digest import COUNTERS, BucketDigests, digest_chunks, store_digest
from zch.core.native import Int64s
from zch.core.records import Chunk, Size, StoreState
from zch.core.routing import ALL_BUCKETS, BUCKETS, buckets_of_rank
from zch.errors import CheckpointError


class Checkpoint:
    """Opens only the files that hold the buckets asked for, one per layer at a time."""

    def __init__(
        self, directory: Path, files: Files = LOCAL, draft: Manifest | None = None
    ) -> None:
        """With `draft`, it reads that manifest's files in place of the published ones."""
        self.directory, self.files = directory, files
        with naming(directory, "read"):
            self.manifest: Manifest = draft or read_manifest(directory, files)
        self.state = self.manifest.state
        # Of the file last read in each layer, by parent: the next shard often needs the same one.
        self._layouts: dict[str | None, tuple[FileEntry, Layout]] = {}

    def check_sizes(self) -> None:
        """Finds a missing or truncated file without reading any."""
        for entry in self.manifest.files:
            check_size(self.directory, entry, self.files)

    def check_extra(self) -> None:
        if self.manifest.extra is not None:
            with File.open_checked(self.directory, self.manifest.extra, self.files):
                pass

    def chunks(self, buckets: range = ALL_BUCKETS) -> Iterator[Chunk]:
        """The records, with the deltas folded in. Use nothing before the end."""
        for files in self._side_by_side(self.manifest.layers, buckets):
            yield from self._chunks_of(files)

    def chunks_for(self, state: StoreState, buckets: range) -> Iterator[Chunk]:
        """As the tables of `state` hold them."""
        return converted(self.chunks(buckets), self.state, state)

    def changes(self, deltas: Sequence[Layer], buckets: range) -> Iterator[Chunk]:
        """Those deltas' chunks, to be applied in order."""
        for delta in deltas:
            for (file,) in self._side_by_side([delta], buckets):
                for part in file.parts():
                    yield from part.chunks()

    def sizes(self, buckets: range = ALL_BUCKETS) -> dict[str, Size]:
        """The tables that have records or counters in `buckets`."""
        return self.sizes_of_shares(buckets, 1)[0]

    def sizes_of_shares(self, buckets: range, count: int) -> list[dict[str, Size]]:
        """`sizes` for each of so many equal shares of `buckets`, in one pass."""
        totals: dict[str, Int64s] = {}
        for files in self._side_by_side(self.manifest.layers, buckets):
            owners = (np.array(files[0].buckets) - buckets.start) * count // len(buckets)
            shares, starts = np.unique(owners, return_index=True)
            touched = slice(shares[0], shares[-1] + 1)
            for table in self._tables(files):
                if table.name not in totals:
                    totals[table.name] = np.zeros((count, COUNTERS.stop), np.int64)
                totals[table.name][touched] += np.add.reduceat(table.counts(), starts)
        sizes: list[dict[str, Size]] = [{} for _ in range(count)]
        for name, lines in totals.items():
            for share, line in zip(sizes, lines.tolist(), strict=True):
                if any(line):
                    share[name] = Size(line[0], line[1])
        return sizes

    def digest(self) -> str:
        """From the stored checksums. With deltas, it has to read the records."""
        parts = []
        for files in self._side_by_side(self.manifest.layers, ALL_BUCKETS):
            buckets = files[0].buckets
            if len(files) > 1:
                parts.append(b"".join(digest_chunks(self._chunks_of(files), self.state, buckets)))
                continue
            digests = BucketDigests(buckets)
            for part in files[0].parts():
                digests.add(part.name, part.summary)
            parts.append(digests.result())
        return store_digest(self.state, parts)

    def layout_of(self, layer: Layer, rank: int) -> Layout:
        """It verifies the file's size, header and summaries."""
        entry, held = layer.shards[rank], buckets_of_rank(rank, len(layer.shards))
        known, layout = self._layouts.get(layer.parent, (None, None))
        if layout is None or known is not entry:
            with File.open_checked(self.directory, entry, self.files) as file:
                layout = read_layout(file, entry, self.state.tables, held, layer.parent)
            self._layouts[layer.parent] = entry, layout
        return layout

    def _chunks_of(self, files: list[ShardFile]) -> Iterator[Chunk]:
        for chunk in (chunk for table in self._tables(files) for chunk in table.chunks()):
            # A load would drop what has expired, and so give another digest than the file's.
            if (ttl := self.state.tables[chunk.table].ttl) is not None:
                for last_clocks in (chunk.usage[:, 2], chunk.pending[:, 3]):
                    if (last_clocks < self.state.clock - ttl).any():
                        reason = f"table {chunk.table!r} holds a record that has expired"
                        raise damaged(files[-1].path, reason)
            yield chunk

    def _tables(self, files: list[ShardFile]) -> Iterator[TablePart | FoldedTable]:
        """In order of name. `files` are a base's and its deltas'."""
        holders: dict[str, list[ShardFile]] = {name: [] for name in files[0].layout.sizes}
        for file in files[1:]:
            for name in file.layout.sizes:
                holders.setdefault(name, []).append(file)
        for name in sorted(holders):
            base = files[0].part(name)
            if deltas := [part for file in holders[name] if (part := file.part(name))]:
                yield FoldedTable(self.state.tables[name], files[0].buckets, base, deltas)
            elif base:
                yield base

    def _side_by_side(self, layers: Sequence[Layer], buckets: range) -> Iterator[list[ShardFile]]:
        """One file of each layer, for each stretch of `buckets` in which none of them ends."""
        shares = {BUCKETS // len(layer.shards) for layer in layers}
        ends = (b for b in buckets[1:] if any(b % share == 0 for share in shares))
        for start, stop in itertools.pairwise([*buckets[:1], *ends, buckets.stop]):
            with contextlib.ExitStack() as stack:
                yield [self._open(layer, range(start, stop), stack) for layer in layers]

    def _open(self, layer: Layer, buckets: range, stack: contextlib.ExitStack) -> ShardFile:
        """`buckets` lie within one of the layer's files."""
        rank = buckets.start * len(layer.shards) // BUCKETS
        path, layout = self.directory / layer.shards[rank].name, self.layout_of(layer, rank)
        opened = functools.partial(File.open, path, Mode.READ, self.files)
        if layout.is_delta:
            # A restore reads all deltas for all workers at once: too many to keep open.
            return ShardFile(path, opened, layout, self.state, buckets)
        kept = contextlib.nullcontext(stack.enter_context(opened()))
        return ShardFile(path, lambda: kept, layout, self.state, buckets)


@contextlib.contextmanager
def open_checkpoint(path: PathLike, files: Files = LOCAL) -> Iterator[Checkpoint]:
    """Inside, saves leave the checkpoint's files in place."""
    directory = location(path)
    files = files_for(directory, files)
    with contextlib.ExitStack() as stack:
        with naming(directory, "read"):
            if not files.is_directory(directory):
                raise CheckpointError(
                    f"there is no directory {directory}; give the one that was passed to save()"
                )
            directory = series.newest(directory, files)
            stack.enter_context(files.reading(directory))
        checkpoint = Checkpoint(directory, files)
        stack.enter_context(holding(directory, checkpoint.manifest, files))
        try:
            yield checkpoint
        except CheckpointError as error:
            if not _was_deleted(checkpoint):
                raise
            raise CheckpointError(
                f"a later save has replaced step {checkpoint.state.step} in {directory} while it "
                "was being read. Nothing is damaged; read it again"
            ) from error


def _was_deleted(checkpoint: Checkpoint) -> bool:
    """By a save: on storage with no locks, or before this reader could take its own."""
    directory, files = checkpoint.directory, checkpoint.files
    with contextlib.suppress(OSError, CheckpointError):
        if not files.exists(directory / MANIFEST):  # Its folder was no longer to be kept.
            return True
        retired = checkpoint.manifest.file_names - read_manifest(directory, files).file_names
        return any(not files.exists(directory / name) for name in retired)
    return False
