"""Between a fleet and a checkpoint."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from zch.checkpoint.commit import Draft, drafting
from zch.checkpoint.files import File, PathLike, as_path, check_size
from zch.checkpoint.manifest import MAX_DELTAS, FileEntry, Layer, Manifest
from zch.checkpoint.reader import Checkpoint
from zch.checkpoint.retable import with_tables
from zch.checkpoint.writer import write_shard
from zch.client import reads
from zch.client.fleet import Fleet
from zch.core.records import StoreState
from zch.errors import CheckpointError, NotShared, StreamBroken, Unauthorized, warn
from zch.shard.interface import Header, Selection, Shard, Stream, Version
from zch.tables import Table
from zch.transport.grpc.remote import RemoteShard


def save(fleet: Fleet, path: PathLike, extra: bytes | None, delta: bool = False) -> None:
    with drafting(as_path(path)) as draft:
        extra_entry = None
        if extra is not None:
            with File.create(draft.extra_path()) as file:
                file.write(extra, 0)
                extra_entry = file.seal()
        draft.publish(_write(fleet, draft, extra_entry, delta))


@reads.streaming
def _write(fleet: Fleet, draft: Draft, extra: FileEntry | None, delta: bool) -> Manifest:
    newest = max(fleet.each(lambda shard: shard.describe()), key=lambda info: info.version)
    parent = _ancestor(draft, newest.state) if delta and newest.state else None
    extra = extra or (parent.extra if parent else None)
    if parent is None or len(parent.deltas) >= MAX_DELTAS:
        return Manifest(*_Files(fleet, draft, None).write(), extra)
    state, shards = _Files(fleet, draft, parent).write()
    return Manifest(state, parent.shards, extra, (*parent.deltas, Layer(shards, parent.checksum)))


def _ancestor(draft: Draft, state: StoreState) -> Manifest | None:
    """The checkpoint in the directory, if changes since its step lead from it to `state`."""
    if (manifest := draft.current()) is None:
        return None
    saved = manifest.state
    if state.descends_from(saved):
        try:
            for entry in manifest.files:
                check_size(draft.directory, entry)
        except CheckpointError as error:
            raise CheckpointError(f"{error}. To replace it, save without delta=True") from None
        return manifest
    dims = {(name, table.dim) for name, table in state.tables.items()}
    if saved.seed != state.seed or any((n, t.dim) not in dims for n, t in saved.tables.items()):
        raise CheckpointError(
            f"{draft.directory} holds another store, with other tables or another seed, so a delta "
            "cannot be added to it. Check the path; to replace it, save without delta=True"
        )
    warn(
        f"this store did not come from the checkpoint of step {saved.step} in {draft.directory}: "
        "it is another run, or was restored or given other tables since. It is saved in full"
    )
    return None


class _Files:
    """One attempt at a layer. A worker that shares the directory writes its own file."""

    def __init__(self, fleet: Fleet, draft: Draft, parent: Manifest | None) -> None:
        self._fleet, self._draft, self._parent = fleet, draft, parent
        self._since = parent.state.step if parent else None
        self._checksum = parent.checksum if parent else None
        self._announce = functools.partial(draft.shard_paths, len(fleet.shards), delta=bool(parent))
        self._unused = dict(zip(fleet.shards, self._announce(), strict=True))
        self._by_worker: dict[Shard, bool] = {}
        self._unshared: NotShared | None = None

    def write(self) -> tuple[StoreState, tuple[FileEntry, ...]]:
        with reads.streams(self._fleet, self._start) as opened:
            state = reads.state_of(self._fleet, opened)
            if self._parent and not state.descends_from(self._parent.state):
                raise StreamBroken("the store was restored in the middle of the save; save again")
            pairs = list(zip(self._fleet.shards, opened, strict=True))
            shards = self._fleet.each(lambda pair: self._finish(state, *pair), pairs)
        if self._unshared:
            warn(f"{self._unshared}, so the records were streamed through this process")
        return state, tuple(shards)

    def _new_path(self, shard: Shard) -> Path:
        return self._unused.pop(shard, None) or self._announce([self._fleet.shards.index(shard)])[0]

    def _start(self, shard: Shard, header: Header) -> Stream[Any]:
        if isinstance(shard, RemoteShard) and shard.has_checkpoint_root:
            try:
                self._by_worker[shard] = True
                return shard.save(
                    header, lambda: self._new_path(shard), self._since, self._checksum
                )
            except NotShared as error:
                self._unshared = error
            except Unauthorized:  # The read-only token cannot make a worker write.
                pass
        self._by_worker[shard] = False
        return shard.dump(header, Selection(since=self._since))

    def _finish(self, state: StoreState, shard: Shard, stream: Stream[Any]) -> FileEntry:
        if not self._by_worker[shard]:
            path, tables = self._new_path(shard), state.tables
            return write_shard(
                path, tables, shard.buckets, stream.sizes, stream.items, self._checksum
            )
        entry: FileEntry = list(stream.items)[-1]
        check_size(self._draft.directory, entry)
        return entry


def state_to_load(checkpoint: Checkpoint, tables: Iterable[Table] | None) -> StoreState:
    """Makes the checks that are quick, before anything changes."""
    checkpoint.check_sizes()
    # Or a restore would roll the rows back to a step whose dense weights are lost.
    checkpoint.check_extra()
    return with_tables(checkpoint.state, tables)


def prepare_restore(
    shard: Shard,
    header: Header,
    version: Version,
    source: Checkpoint,
    state: StoreState,
    allow_drop: bool,
) -> None:
    if isinstance(shard, RemoteShard) and shard.has_checkpoint_root:
        with contextlib.suppress(NotShared):
            return shard.prepare_load(header, version, state, source, allow_drop)
    shard.prepare_restore(header, version, state, lambda: source.chunks(shard.buckets), allow_drop)
