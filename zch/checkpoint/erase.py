"""Rewrites a checkpoint, its deltas and all kept saves, without some IDs of one table."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zch.checkpoint import series
from zch.checkpoint.commit import drafting
from zch.checkpoint.draft import Draft
from zch.checkpoint.files import PathLike, naming
from zch.checkpoint.manifest import DATA_FILE_NAME, Manifest
from zch.checkpoint.places import files_for, location
from zch.checkpoint.reader import Checkpoint, open_checkpoint
from zch.checkpoint.reshard import resharded
from zch.core.history import extended
from zch.core.native import Int64s
from zch.core.records import Chunk, Size
from zch.core.routing import ALL_BUCKETS, buckets_of
from zch.tables import find_table


class Erased(NamedTuple):
    directory: Path
    rows: int
    pending: int


class _Without(Checkpoint):
    """A checkpoint that reads as if it lacked the IDs."""

    def __init__(self, draft: Draft, table: str, ids: Int64s) -> None:
        super().__init__(draft.directory, draft.files, draft.current())
        self._table, self._ids, self.has_table = table, ids, table in self.state.tables
        # Per bucket: how many of them have a row, and how many a pending count.
        self.found = np.zeros((len(ALL_BUCKETS), 2), np.int64)
        for chunk in super().chunks():
            for kind, held in enumerate((chunk.ids, chunk.pending[:, 0])):
                if chunk.table == table:
                    np.add.at(self.found[:, kind], buckets_of(held[np.isin(held, ids)]), 1)

    def chunks(self, buckets: range = ALL_BUCKETS) -> Iterator[Chunk]:
        for chunk in super().chunks(buckets):
            if chunk.table != self._table:
                yield chunk
                continue
            pending = chunk.pending[~np.isin(chunk.pending[:, 0], self._ids)]
            yield dataclasses.replace(chunk.taken(~np.isin(chunk.ids, self._ids)), pending=pending)

    def sizes_of_shares(self, buckets: range, count: int) -> list[dict[str, Size]]:
        shares = super().sizes_of_shares(buckets, count)
        gone = self.found[buckets.start : buckets.stop].reshape(count, -1, 2).sum(axis=1).tolist()
        for sizes, (rows, pending) in zip(shares, gone, strict=True):
            if size := sizes.get(self._table):
                sizes[self._table] = Size(size.rows - rows, size.pending - pending)
        return shares


def erase(path: PathLike, table: str, ids: Int64s) -> list[Erased]:
    """Nothing changes until all new files are written. Each checkpoint then commits by itself."""
    root = location(path)
    with open_checkpoint(root) as newest:
        files, tables = files_for(root), dict(newest.state.tables)
    with naming(root, "write"), contextlib.ExitStack() as stack:
        folders = [root] if newest.directory == root else series.whole_folders(root, files)
        drafts = [stack.enter_context(drafting(folder)) for folder in folders]
        sources = [_Without(draft, table, ids) for draft in drafts]
        find_table(tables | {n: t for s in sources for n, t in s.state.tables.items()}, table)
        manifests = list(map(_rewritten, sources, drafts))
        for source, draft, manifest in zip(sources, drafts, manifests, strict=True):
            # Files that were kept for readers, or that a killed save left, may have the IDs too.
            others = set(filter(DATA_FILE_NAME.fullmatch, files.names(draft.directory)))
            if manifest is not source.manifest:
                draft.publish(manifest)
            for name in sorted(others - manifest.file_names):
                files.delete(draft.directory / name)
            files.sync_directory(draft.directory)
        for folder in series.unfinished_folders(root, files):
            with drafting(folder):
                series.delete(folder, files)
    return [Erased(s.directory, *s.found.sum(axis=0).tolist()) for s in sources]


def _rewritten(source: _Without, draft: Draft) -> Manifest:
    """Deltas are folded in, as they and the base may hold an ID that the last one lacks."""
    manifest, state = source.manifest, source.state
    if not (source.found.any() or (manifest.deltas and source.has_table)):
        return manifest
    manifest = resharded(source, draft, manifest.world_size, None)
    if not source.found.any():
        return manifest
    # A running store may still have the IDs, so no delta of it may be added to this.
    history = extended((), secrets.token_hex(16), state.step)
    return dataclasses.replace(manifest, state=dataclasses.replace(state, history=history))
