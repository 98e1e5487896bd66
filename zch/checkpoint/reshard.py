"""Whole-checkpoint jobs that stream in bounded memory: reshard and verify."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor

from zch.checkpoint.commit import drafting
from zch.checkpoint.draft import Draft
from zch.checkpoint.files import File, PathLike
from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import FileEntry, Manifest
from zch.checkpoint.places import location
from zch.checkpoint.reader import Checkpoint, open_checkpoint
from zch.checkpoint.storage import Files
from zch.checkpoint.writer import write_shards
from zch.core.records import Chunk, columns_of
from zch.core.routing import ALL_BUCKETS, buckets_of_rank, check_world_size

# Told the bytes of records done so far, and their total.
Progress = Callable[[int, int], None]
# So that one file is checksummed while another waits for the disk. Each holds a few chunks.
_THREADS = 3
# Each pass over the source has a cost per table, so small files are written several to a pass.
_PASS_BYTES_PER_TABLE = 2**20
_MOST_PASS_BYTES = 64 * 2**20
# These bound a pass's descriptors, and the memory of its files' layouts.
_MOST_PASS_FILES = 32
_MOST_PASS_TABLES = 8192


class _Meter:
    def __init__(self, source: Checkpoint, progress: Progress | None) -> None:
        self._source, self._progress, self._done = source, progress, 0
        self._counting, self.cancelled = threading.Lock(), False
        source.check_sizes()  # Fail before the long part.
        # With deltas it is an upper bound, as their records may replace the base's.
        entries = (entry for layer in source.manifest.layers for entry in layer.shards)
        self.total = sum(entry.size - entry.checked_bytes for entry in entries)

    def chunks(self, buckets: range) -> Iterator[Chunk]:
        for chunk in self._source.chunks(buckets):
            if self.cancelled:
                raise CancelledError
            yield chunk
            columns = columns_of(self._source.state.tables[chunk.table])
            with self._counting:
                self._done += sum(getattr(chunk, column.name).nbytes for column in columns)
                if self._progress:
                    self._progress(self._done, self.total)


def reshard(
    path: PathLike,
    world_size: int,
    out: PathLike | None = None,
    progress: Progress | None = None,
    files: Files = LOCAL,
    out_files: Files | None = None,
) -> Manifest:
    """Rewrites a checkpoint for another world size, with its deltas folded in.

    `out_files` is the storage of `out`, where that is not `files`.
    """
    world_size = check_world_size(world_size)
    with open_checkpoint(path, files) as source:  # Create nothing for a path that is no checkpoint.
        target = source.directory if out is None else location(out)
        path = source.directory  # A later save may add a folder.
    # The reader closes first, so that the draft can retire its files.
    with drafting(target, out_files or files) as draft, open_checkpoint(path, files) as source:
        return publish_resharded(source, draft, world_size, progress)


def publish_resharded(
    source: Checkpoint, draft: Draft, world_size: int, progress: Progress | None
) -> Manifest:
    draft.publish(manifest := resharded(source, draft, world_size, progress))
    return manifest


def resharded(
    source: Checkpoint, draft: Draft, world_size: int, progress: Progress | None
) -> Manifest:
    """Writes its files, and leaves it to be published."""
    meter = _Meter(source, progress)
    extra = _carry_extra(source, draft)
    return Manifest(source.state, _write_shards(source, draft, world_size, meter), extra)


def _write_shards(
    source: Checkpoint, draft: Draft, world_size: int, meter: _Meter
) -> tuple[FileEntry, ...]:
    paths, step = draft.shard_paths(world_size), _files_per_pass(source, meter.total, world_size)

    def write(first: int) -> list[FileEntry]:
        own = paths[first : first + step]
        last = buckets_of_rank(first + len(own) - 1, world_size)
        buckets = range(buckets_of_rank(first, world_size).start, last.stop)
        sizes, chunks = source.sizes_of_shares(buckets, len(own)), meter.chunks(buckets)
        return write_shards(own, source.state.tables, buckets, sizes, chunks, files=draft.files)

    with ThreadPoolExecutor(_THREADS, "zch-reshard") as pool:
        try:
            passes = pool.map(write, range(0, world_size, step))
            return tuple(entry for entries in passes for entry in entries)
        finally:
            meter.cancelled = True  # After an error or Ctrl-C, the others stop at their next chunk.


def _files_per_pass(source: Checkpoint, record_bytes: int, world_size: int) -> int:
    tables = max(1, len(source.state.tables))
    pass_bytes = min(tables * _PASS_BYTES_PER_TABLE, _MOST_PASS_BYTES)
    fitting = pass_bytes * world_size // max(1, record_bytes)
    return max(1, min(fitting, _MOST_PASS_FILES, _MOST_PASS_TABLES // tables))


def _carry_extra(source: Checkpoint, draft: Draft) -> FileEntry | None:
    if (entry := source.manifest.extra) is None:
        return None
    with File.open_checked(source.directory, entry, source.files) as original:
        files = source.files
        if files is draft.files and files.is_same_directory(source.directory, draft.directory):
            return entry
        with File.create(draft.extra_path(), draft.files) as copy:
            offset = 0
            for block in original.blocks(entry.size):
                copy.write(block, offset)
                offset += len(block)
            return copy.seal()


def verify(checkpoint: Checkpoint, progress: Progress | None = None) -> None:
    """Reads every byte, and raises CheckpointError at the first that is wrong."""
    for _ in _Meter(checkpoint, progress).chunks(ALL_BUCKETS):
        pass
    checkpoint.check_extra()
