"""Reads any range of buckets from a checkpoint, with or without deltas."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from zch.checkpoint.chain import FoldedTable
from zch.checkpoint.commit import reading
from zch.checkpoint.files import File, PathLike, as_path, check_size, naming
from zch.checkpoint.manifest import Layer, Manifest, damaged, read_manifest
from zch.checkpoint.shard_file import ShardFile, open_shard_file
from zch.core.digest import BucketDigests, digest_chunks, store_digest
from zch.core.records import Chunk, Size
from zch.core.routing import ALL_BUCKETS, BUCKETS


class Checkpoint:
    """Opens only the files that hold the buckets asked for, one per layer at a time."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        with naming(directory, "read"):
            self.manifest: Manifest = read_manifest(directory)
        self.state = self.manifest.state

    def check_sizes(self) -> None:
        """Finds a missing or truncated file without reading any."""
        for entry in self.manifest.files:
            check_size(self.directory, entry)

    def check_extra(self) -> None:
        if self.manifest.extra is not None:
            with File.open_checked(self.directory, self.manifest.extra):
                pass

    def chunks(self, buckets: range = ALL_BUCKETS) -> Iterator[Chunk]:
        """The records, with the deltas folded in. Use nothing before the end."""
        for files in self._side_by_side(self.manifest.layers, buckets):
            yield from self._chunks_of(files)

    def changes(self, deltas: Sequence[Layer], buckets: range) -> Iterator[Chunk]:
        """Those deltas' chunks, to be applied in order."""
        for delta in deltas:
            for (file,) in self._side_by_side([delta], buckets):
                for part in file.parts():
                    yield from part.chunks()

    def sizes(self, buckets: range = ALL_BUCKETS) -> dict[str, Size]:
        """The tables that have records or counters in `buckets`."""
        sizes: dict[str, Size] = {}
        for files in self._side_by_side(self.manifest.layers, buckets):
            if len(files) == 1:
                found: Iterator[tuple[str, Size | None]]
                found = ((part.name, part.size) for part in files[0].parts())
            else:
                found = ((name, table.size()) for name, table in self._folded(files))
            for name, more in found:
                if more is not None:
                    before = sizes.get(name, Size(0, 0))
                    sizes[name] = Size(before.rows + more.rows, before.pending + more.pending)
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

    def _chunks_of(self, files: list[ShardFile]) -> Iterator[Chunk]:
        if len(files) == 1:
            chunks = (chunk for part in files[0].parts() for chunk in part.chunks())
        else:
            chunks = (chunk for _, table in self._folded(files) for chunk in table.chunks())
        for chunk in chunks:
            # A load would drop what has expired, and so give another digest than the file's.
            if (ttl := self.state.tables[chunk.table].ttl) is not None:
                for last_clocks in (chunk.usage[:, 2], chunk.pending[:, 3]):
                    if (last_clocks < self.state.clock - ttl).any():
                        reason = f"table {chunk.table!r} holds a record that has expired"
                        raise damaged(files[-1].file.path, reason)
            yield chunk

    def _folded(self, files: list[ShardFile]) -> Iterator[tuple[str, FoldedTable]]:
        for name in sorted({name for file in files for name in file.layout.sizes}):
            yield name, FoldedTable(self.state.tables[name], files)

    def _side_by_side(self, layers: Sequence[Layer], buckets: range) -> Iterator[list[ShardFile]]:
        """One file of each layer, for each stretch of `buckets` in which none of them ends."""
        shares = {BUCKETS // len(layer.shards) for layer in layers}
        ends = (b for b in buckets[1:] if any(b % share == 0 for share in shares))
        for start, stop in itertools.pairwise([*buckets[:1], *ends, buckets.stop]):
            with contextlib.ExitStack() as stack:
                yield [
                    stack.enter_context(
                        open_shard_file(self.directory, layer, self.state, range(start, stop))
                    )
                    for layer in layers
                ]


@contextlib.contextmanager
def open_checkpoint(path: PathLike) -> Iterator[Checkpoint]:
    directory = as_path(path)
    with reading(directory):
        yield Checkpoint(directory)
