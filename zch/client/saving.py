"""Between a store and a checkpoint."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from zch import checks
from zch.checkpoint import series
from zch.checkpoint.draft import Drafter, manifest_in
from zch.checkpoint.files import File, PathLike, check_size, naming
from zch.checkpoint.manifest import MAX_DELTAS, FileEntry, Layer, Manifest
from zch.checkpoint.places import files_for, is_url, location
from zch.checkpoint.reader import Checkpoint
from zch.checkpoint.retable import was_converted_from, with_tables
from zch.client import reads
from zch.client.session import Session
from zch.core.history import last_shared_step, was_retabled_after
from zch.core.records import StoreState
from zch.errors import CheckpointError, InvalidInput, StreamBroken, warn
from zch.shard.interface import FileOrder, Header, SavedFile, ShardHandle, Stream
from zch.tables import Table
from zch.transport import deadlines
from zch.transport.transport import Transport

_MOST_KEPT = 100_000


class SaveOrder(NamedTuple):
    """As the user gave them."""

    path: PathLike
    delta: bool = False
    keep: int | None = None


def checked(transport: Transport, order: SaveOrder) -> SaveOrder:
    checks.one_of("delta", order.delta, (False, True))
    keep = None if order.keep is None else checks.integer("keep", order.keep, 1, _MOST_KEPT)
    asked = transport.collect("save", lambda: [f"delta={order.delta} and keep={keep}"])
    for rank, other in enumerate(asked):
        if other != asked[0]:
            raise InvalidInput(
                f"rank {rank} saves with {other}, and rank 0 with {asked[0]}; give all the same"
            )
    return SaveOrder(location(order.path), order.delta, keep)


def anchored(order: SaveOrder) -> SaveOrder:
    """For a save in the background, as the working directory may change under it."""
    path = location(order.path)
    return order if is_url(path) else order._replace(path=path.absolute())


class Save:
    """`transport` has the session's shards. `pinned` is called once the step is fixed."""

    def __init__(
        self,
        session: Session,
        transport: Transport,
        order: SaveOrder,
        pinned: Callable[[], None] = lambda: None,
    ) -> None:
        self._session, self._transport, self._pinned = session, transport, pinned
        self._root, self._delta, self._keep = location(order.path), order.delta, order.keep
        self._files = files_for(self._root)

    def run(self, extra: bytes | None) -> None:
        transport, root = self._transport, self._root
        deadline = deadlines.current(transport.timeout)
        with transport.sharing_errors("save"), contextlib.ExitStack() as stack:
            with deadline.paused():
                directory, extra = self._directory(extra)
                draft = stack.enter_context(transport.drafting(directory))
                extra_entry = draft.write_extra(extra)
            manifest = reads.streaming(self._write)(self._session, draft, extra_entry)
            with deadline.paused(), stack.pop_all():
                draft.publish(manifest)
        if (keep := self._keep) is not None:
            with deadline.paused():
                transport.on_first("save", lambda: series.prune(root, keep, self._files))

    def _directory(self, extra: bytes | None) -> tuple[Path, bytes | None]:
        """Among kept saves, a delta joins the newest, and any other save gets a new folder."""
        root, files, on_first = self._root, self._files, self._transport.on_first

        def find_newest() -> tuple[str, Manifest | None]:
            with naming(root, "write"):
                newest = series.newest(root, files)
                return ("", None) if newest == root else (newest.name, manifest_in(newest, files))

        name, manifest = on_first("save", find_newest)
        if not name and self._keep is None:
            return root, extra
        if self._delta and manifest and (state := self._newest_state()):
            found = self._ancestor(root / name, manifest, state, extra is not None)
            if found.takes_delta:
                return root / name, extra
            if extra is None and (entry := found.extra):
                with File.open_checked(root / name, entry, files) as file:
                    extra = bytes(file.read(0, entry.size))
        return root / on_first("save", lambda: series.begin_folder(root, files).name), extra

    def _newest_state(self) -> StoreState | None:
        return max(self._session.describe(), key=lambda info: info.version).state

    def _write(self, session: Session, draft: Drafter, extra: FileEntry | None) -> Manifest:
        found = _Ancestor()
        if self._delta and (parent := draft.current()) and (state := self._newest_state()):
            found = self._ancestor(draft.directory, parent, state, extra is not None)
        extra = extra or found.extra
        if not (parent := found.manifest) or not found.takes_delta:
            return Manifest(*self._write_files(draft, None), extra)
        state, shards = self._write_files(draft, parent)
        deltas = (*parent.deltas, Layer(shards, parent.checksum))
        return Manifest(state, parent.shards, extra, deltas)

    def _ancestor(
        self, directory: Path, manifest: Manifest, state: StoreState, has_extra: bool
    ) -> "_Ancestor":
        """What a save with `delta=True` can take from the checkpoint that is there."""
        saved = manifest.state
        if state.descends_from(saved):
            try:
                for entry in manifest.files:
                    check_size(directory, entry, self._files)
            except CheckpointError as error:
                raise CheckpointError(f"{error}. To replace it, save without delta=True") from None
            return _Ancestor(manifest, len(manifest.deltas) < MAX_DELTAS)
        was_retabled = was_retabled_after(state.history, saved.step)
        if was_retabled and state.seed == saved.seed and state.is_run_of(saved):
            return _Ancestor(manifest)
        if not was_converted_from(state, saved):
            _check_same_store(directory, saved, state, self._transport.may_lose_steps)
        dropped = ", without that checkpoint's extra" if manifest.extra and not has_extra else ""
        warn(
            f"this store did not come from the checkpoint of step {saved.step} in {directory}: it "
            "is another run, or was restored or given other tables since, or IDs were erased from "
            f"the checkpoint. It is saved in full{dropped}"
        )
        return _Ancestor()

    def _write_files(
        self, draft: Drafter, parent: Manifest | None
    ) -> tuple[StoreState, tuple[FileEntry, ...]]:
        """One attempt at a layer: a file per shard, all of one step."""
        transport, shards = self._transport, self._session.transport.shards
        since, checksum = (parent.state.step, parent.checksum) if parent else (None, None)
        announce = functools.partial(draft.shard_paths, transport.world_size, delta=bool(parent))
        unused = dict(zip(shards, announce(), strict=True))

        def start(shard: ShardHandle, header: Header) -> Stream[SavedFile]:
            def new_path() -> Path:
                return unused.pop(shard, None) or announce([shards.index(shard)])[0]

            return shard.save(header, FileOrder(new_path, since, checksum, draft.files))

        with reads.streams(self._session, start) as opened:
            state = reads.state_of(self._session, opened)
            if parent and not state.descends_from(parent.state):
                raise StreamBroken("the store was restored in the middle of the save; save again")
            self._pinned()
            finish = functools.partial(_finish, draft)
            files = transport.collect("save", lambda: transport.each(finish, opened))
        for warning in [file.warning for file in files if file.warning][:1]:
            warn(warning)
        return state, tuple(file.entry for file in files)


class _Ancestor(NamedTuple):
    manifest: Manifest | None = None  # One of the same run.
    takes_delta: bool = False

    @property
    def extra(self) -> FileEntry | None:
        return self.manifest.extra if self.manifest else None


def _check_same_store(
    directory: Path, saved: StoreState, state: StoreState, may_lose_steps: bool
) -> None:
    dims = {(name, table.dim) for name, table in state.tables.items()}
    if saved.seed != state.seed or any((n, t.dim) not in dims for n, t in saved.tables.items()):
        raise CheckpointError(
            f"{directory} holds another store, with other tables or another seed, so a delta "
            "cannot be added to it. Check the path; to replace it, save without delta=True"
        )
    # After a rollback, the two part at a step that the store was given, and did not take itself.
    parting = last_shared_step(state.history, saved.history)
    if may_lose_steps and saved.step > state.step and parting > state.step - state.own_steps:
        raise CheckpointError(
            f"{directory} holds step {saved.step} of this same run, but the store is at step "
            f"{state.step} and was not restored to it, so it may have lost steps. To go on from "
            "the checkpoint, restore it; to replace it, save without delta=True"
        )


def _finish(draft: Drafter, stream: Stream[SavedFile]) -> SavedFile:
    (file,) = stream.items
    check_size(draft.directory, file.entry, draft.files)
    return file


def state_to_load(
    checkpoint: Checkpoint, tables: Iterable[Table] | None, allow_drop: bool
) -> StoreState:
    """Makes the checks that are quick, before anything changes."""
    checkpoint.check_sizes()
    # Or a restore would roll the rows back to a step whose dense weights are lost.
    checkpoint.check_extra()
    return with_tables(checkpoint.state, tables, allow_drop)
