"""Between a fleet and a checkpoint."""

from collections.abc import Iterable

from zch.checkpoint.commit import drafting
from zch.checkpoint.files import File, PathLike, as_path
from zch.checkpoint.manifest import FileEntry, Manifest
from zch.checkpoint.reader import Checkpoint
from zch.checkpoint.retable import with_tables
from zch.checkpoint.writer import write_shard
from zch.records import StoreState
from zch.shard.interface import Selection
from zch.store import reads
from zch.store.fleet import Fleet
from zch.tables import Table


def save(fleet: Fleet, path: PathLike, extra: bytes | None) -> None:
    with drafting(as_path(path)) as draft:
        extra_entry = None
        if extra is not None:
            with File.create(draft.extra_path()) as file:
                file.write(extra, 0)
                extra_entry = file.seal()
        paths = draft.shard_paths(len(fleet.shards))
        with reads.streams(fleet, lambda shard, header: shard.dump(header, Selection())) as opened:
            state = reads.state_of(fleet, opened)

            def write(rank: int) -> FileEntry:
                buckets, stream = fleet.shards[rank].buckets, opened[rank]
                return write_shard(paths[rank], state.tables, buckets, stream.sizes, stream.items)

            shards = fleet.each(write, range(len(paths)))
        draft.publish(Manifest(state, tuple(shards), extra_entry))


def state_to_load(checkpoint: Checkpoint, tables: Iterable[Table] | None) -> StoreState:
    """Makes the checks that are quick, before anything changes."""
    checkpoint.check_sizes()
    # Or a restore would roll the rows back to a step whose dense weights are lost.
    checkpoint.check_extra()
    return with_tables(checkpoint.state, tables)
