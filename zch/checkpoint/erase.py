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
from zch.checkpoint.manifest import DATA_FILE_NAME, MANIFEST, Manifest
from zch.checkpoint.places import files_for, is_url, location
from zch.checkpoint.reader import Checkpoint, open_checkpoint
from zch.checkpoint.reshard import resharded
from zch.checkpoint.storage import Files
from zch.core.history import extended
from zch.core.native import Int64s
from zch.core.records import Chunk, Size
from zch.core.routing import ALL_BUCKETS, buckets_of
from zch.errors import CheckpointError, warn
from zch.tables import find_table


class Erased(NamedTuple):
    directory: Path
    rows: int
    pending: int
    ids: set[int]  # Those that it had.


class _Without(Checkpoint):
    """A checkpoint that reads as if it lacked the IDs."""

    def __init__(self, draft: Draft, table: str, ids: Int64s) -> None:
        super().__init__(draft.directory, draft.files, draft.current())
        self._table, self._ids, self.has_table = table, ids, table in self.state.tables
        # Per bucket: how many of them have a row, and how many a pending count.
        self.found = np.zeros((len(ALL_BUCKETS), 2), np.int64)
        self.found_ids: set[int] = set()
        for chunk in super().chunks():
            if chunk.table != table:
                continue
            for kind, held in enumerate((chunk.ids, chunk.pending[:, 0])):
                hits = held[np.isin(held, ids)]
                np.add.at(self.found[:, kind], buckets_of(hits), 1)
                self.found_ids.update(hits.tolist())

    def report(self) -> Erased:
        rows, pending = self.found.sum(axis=0).tolist()
        return Erased(self.directory, rows, pending, self.found_ids)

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
        folders = [root] if newest.directory == root else series.marked_folders(root, files)
        # In a directory this waits for a save that is under way, so only now is it known which
        # folders are whole.
        drafts = [stack.enter_context(drafting(folder)) for folder in folders]
        whole = [draft for draft in drafts if draft.current()]
        if is_url(root) and drafts[0] not in whole and _data_files(drafts[0]):
            raise CheckpointError(
                f"a save to {folders[0]} is under way, or was killed; let it end or save again, "
                "and then erase"
            )
        sources = [_Without(draft, table, ids) for draft in whole]
        find_table(tables | {n: t for s in sources for n, t in s.state.tables.items()}, table)
        # Files that were kept for readers, or that a killed save left, may have the IDs too.
        older = {draft: _data_files(draft) for draft in drafts}
        manifests = [_rewritten(s, d, older[d]) for s, d in zip(sources, whole, strict=True)]
        for source, draft, manifest in zip(sources, whole, manifests, strict=True):
            if manifest is not source.manifest:
                draft.publish(manifest)
            _delete(draft, older.pop(draft) - manifest.file_names)
        for draft, names in older.items():
            if not (is_url(root) and draft is drafts[0]):  # A save may have begun there since.
                _delete(draft, names)
        _check_nothing_was_missed(root, files, [draft.directory for draft in whole])
    return [source.report() for source in sources]


def _data_files(draft: Draft) -> set[str]:
    return set(filter(DATA_FILE_NAME.fullmatch, draft.files.names(draft.directory)))


def _delete(draft: Draft, names: set[str]) -> None:
    for name in sorted(names):
        draft.files.delete(draft.directory / name)
    draft.files.sync_directory(draft.directory)


def _check_nothing_was_missed(root: Path, files: Files, erased: list[Path]) -> None:
    for folder in series.numbered_folders(root, files):
        if folder in erased or not files.exists(folder / MANIFEST):
            continue
        if files.exists(folder / series.MARK):
            raise CheckpointError(
                f"{folder} was saved meanwhile, and may hold the IDs; run the command again"
            )
        warn(f"{folder} is no kept save, as it lacks {series.MARK}; erase it by its own path")


def _rewritten(source: _Without, draft: Draft, present: set[str]) -> Manifest:
    """Deltas are folded in, as they and the base may hold an ID that the last one lacks."""
    manifest, state = source.manifest, source.state
    # With no lock, other files may be a running save's. A new commit makes that one fail.
    must_commit = is_url(draft.directory) and present - manifest.file_names
    if not (source.found.any() or (manifest.deltas and source.has_table) or must_commit):
        return manifest
    manifest = resharded(source, draft, manifest.world_size, None)
    if not source.found.any():
        return manifest
    # A running store may still have the IDs, so no delta of it may be added to this.
    history = extended((), secrets.token_hex(16), state.step)
    return dataclasses.replace(manifest, state=dataclasses.replace(state, history=history))
