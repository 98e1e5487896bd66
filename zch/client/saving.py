"""Between a store and a checkpoint."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from pathlib import Path

from zch import checks
from zch.checkpoint.commit import Drafter
from zch.checkpoint.files import PathLike, as_path, check_size
from zch.checkpoint.manifest import MAX_DELTAS, FileEntry, Layer, Manifest
from zch.checkpoint.reader import Checkpoint
from zch.checkpoint.retable import with_tables
from zch.client import reads
from zch.client.session import Session
from zch.core.history import last_shared_step
from zch.core.records import StoreState
from zch.errors import CheckpointError, InvalidInput, StreamBroken, warn
from zch.shard.interface import FileOrder, Header, SavedFile, ShardHandle, Stream
from zch.tables import Table
from zch.transport import deadlines


def save(
    session: Session, path: PathLike, extra: Callable[[], bytes | None], delta: bool = False
) -> None:
    checks.one_of("delta", delta, (False, True))
    if len(set(asked := session.transport.collect("save", lambda: [delta]))) > 1:
        raise InvalidInput(
            f"rank {asked.index(True)} saves with delta=True, and rank {asked.index(False)} "
            "without; give all the same"
        )
    deadline = deadlines.current(session.transport.timeout)
    with contextlib.ExitStack() as stack:
        with deadline.paused():
            data = session.transport.patiently("save", extra)
            draft = stack.enter_context(session.transport.drafting(as_path(path)))
            extra_entry = draft.write_extra(data)
        manifest = _write(session, draft, extra_entry, delta)
        with deadline.paused(), stack.pop_all():
            draft.publish(manifest)


@reads.streaming
def _write(session: Session, draft: Drafter, extra: FileEntry | None, delta: bool) -> Manifest:
    newest = max(
        session.transport.each(lambda shard: shard.describe()), key=lambda info: info.version
    )
    parent = None
    if delta and newest.state:
        parent = _ancestor(draft, newest.state, extra, session.transport.may_lose_steps)
    extra = extra or (parent.extra if parent else None)
    if parent is None or len(parent.deltas) >= MAX_DELTAS:
        return Manifest(*_write_files(session, draft, None), extra)
    state, shards = _write_files(session, draft, parent)
    return Manifest(state, parent.shards, extra, (*parent.deltas, Layer(shards, parent.checksum)))


def _ancestor(
    draft: Drafter, state: StoreState, extra: FileEntry | None, may_lose_steps: bool
) -> Manifest | None:
    """The checkpoint in the directory, if changes since its step lead from it to `state`."""
    if (manifest := draft.current()) is None:
        return None
    saved = manifest.state
    if state.descends_from(saved):
        try:
            for entry in manifest.files:
                check_size(draft.directory, entry, draft.files)
        except CheckpointError as error:
            raise CheckpointError(f"{error}. To replace it, save without delta=True") from None
        return manifest
    dims = {(name, table.dim) for name, table in state.tables.items()}
    if saved.seed != state.seed or any((n, t.dim) not in dims for n, t in saved.tables.items()):
        raise CheckpointError(
            f"{draft.directory} holds another store, with other tables or another seed, so a delta "
            "cannot be added to it. Check the path; to replace it, save without delta=True"
        )
    # After a rollback, the two part at a step that the store was given, and did not take itself.
    parting = last_shared_step(state.history, saved.history)
    if may_lose_steps and saved.step > state.step and parting > state.step - state.own_steps:
        raise CheckpointError(
            f"{draft.directory} holds step {saved.step} of this same run, but the store is at step "
            f"{state.step} and was not restored to it, so it may have lost steps. To go on from "
            "the checkpoint, restore it; to replace it, save without delta=True"
        )
    dropped = ", without that checkpoint's extra" if manifest.extra and not extra else ""
    warn(
        f"this store did not come from the checkpoint of step {saved.step} in {draft.directory}: "
        "it is another run, or was restored or given other tables since. It is saved in full"
        + dropped
    )
    return None


def _write_files(
    session: Session, draft: Drafter, parent: Manifest | None
) -> tuple[StoreState, tuple[FileEntry, ...]]:
    """One attempt at a layer: a file per shard, all of one step."""
    transport, shards = session.transport, session.transport.shards
    since, checksum = (parent.state.step, parent.checksum) if parent else (None, None)
    announce = functools.partial(draft.shard_paths, transport.world_size, delta=bool(parent))
    unused = dict(zip(shards, announce(), strict=True))

    def start(shard: ShardHandle, header: Header) -> Stream[SavedFile]:
        def new_path() -> Path:
            return unused.pop(shard, None) or announce([shards.index(shard)])[0]

        return shard.save(header, FileOrder(new_path, since, checksum, draft.files))

    with reads.streams(session, start) as opened:
        state = reads.state_of(session, opened)
        if parent and not state.descends_from(parent.state):
            raise StreamBroken("the store was restored in the middle of the save; save again")
        finish = functools.partial(_finish, draft)
        files = transport.collect("save", lambda: transport.each(finish, opened))
    for warning in [file.warning for file in files if file.warning][:1]:
        warn(warning)
    return state, tuple(file.entry for file in files)


def _finish(draft: Drafter, stream: Stream[SavedFile]) -> SavedFile:
    (file,) = stream.items
    check_size(draft.directory, file.entry, draft.files)
    return file


def state_to_load(checkpoint: Checkpoint, tables: Iterable[Table] | None) -> StoreState:
    """Makes the checks that are quick, before anything changes."""
    checkpoint.check_sizes()
    # Or a restore would roll the rows back to a step whose dense weights are lost.
    checkpoint.check_extra()
    return with_tables(checkpoint.state, tables)
