"""A shard's open snapshots, as streams, and the bound on the old rows that they keep."""

import time
from collections.abc import Callable, Generator

from zch.checkpoint.writer import write_shard
from zch.core.digest import digest_chunks
from zch.core.locks import ReadWriteLock
from zch.core.records import Chunk
from zch.engine.engine import Engine
from zch.errors import OutOfMemory, OutOfStep, ZchError
from zch.shard.interface import FileOrder, SavedFile, Selection, Stream, Version
from zch.shard.snapshot import Snapshot
from zch.shard.tables import ShardTables

# So that a shard at its limit still trains beside a save.
_LEAST_SHADOW_BYTES = 64 * 2**20
_WAIT_SECONDS = 0.01


class Streams:
    def __init__(self, lock: ReadWriteLock) -> None:
        self._lock = lock
        self._open: set[Snapshot] = set()
        self._ending: ZchError | None = None

    def open(self, tables: ShardTables, version: Version, selection: Selection) -> Stream[Chunk]:
        """The caller holds the lock, and does not while it reads."""
        snapshot = Snapshot(tables, selection)
        self._open.add(snapshot)
        items = self._items(snapshot)
        return Stream(version, snapshot.state, snapshot.sizes, items, lambda: self._close(snapshot))

    def make_way(self, engine: Engine) -> bool:
        """Whether a step may commit. A stalled reader loses its stream rather than stop one."""
        if not self._has_way(engine):
            for snapshot in [s for s in list(self._open) if s.idle]:
                self._close(snapshot)
            return self._has_way(engine)
        return True

    def wait_for_way(self, engine: Engine) -> None:
        """For readers in this process, which may be busy with another shard, but do not stall.

        The caller does not hold the lock, so they go on.
        """
        while engine.max_memory is not None:
            with self._lock.reading():
                if self._has_way(engine):
                    return
            time.sleep(_WAIT_SECONDS)

    def _has_way(self, engine: Engine) -> bool:
        room = engine.room_for_old_rows if self._open else None
        engine.leave_for_old_rows(held := 0 if room is None else self._shadow_bytes())
        return room is None or held <= max(room, _LEAST_SHADOW_BYTES)

    def end_all(self, error: ZchError) -> None:
        self._ending = error

    def _shadow_bytes(self) -> int:
        return sum(snapshot.shadow_bytes() for snapshot in list(self._open))

    def _close(self, snapshot: Snapshot) -> None:
        snapshot.close()
        self._open.discard(snapshot)

    def _items(self, snapshot: Snapshot) -> Generator[Chunk, None, None]:
        chunks = snapshot.chunks()
        try:
            while True:
                with self._lock.reading():
                    if self._ending is not None:
                        raise type(self._ending)(*self._ending.args)
                    chunk = None if snapshot.lost else next(chunks, None)
                    # After the read too, as another thread may close it at any time.
                    if snapshot.lost:
                        raise OutOfStep(
                            f"the old rows of step {snapshot.state.step} were given up, for want "
                            "of memory while this reader stalled, or as the spill file failed; "
                            "try again"
                        )
                if chunk is None:
                    return
                yield chunk
        except MemoryError:
            raise OutOfMemory("there is no memory left to read the records in order") from None
        finally:
            self._close(snapshot)


def ending_with(dump: Stream[Chunk], finish: Callable[[], None]) -> Stream[Chunk]:
    def items() -> Generator[Chunk, None, None]:
        yield from dump.items
        finish()

    return Stream(dump.version, dump.state, dump.sizes, items(), dump.close)


def digests_of(dump: Stream[Chunk], buckets: range) -> Stream[bytes]:
    items = digest_chunks(dump.items, dump.state, buckets)
    return Stream(dump.version, dump.state, dump.sizes, items, dump.close)


def written(
    dump: Stream[Chunk], buckets: range, order: FileOrder, warning: str = ""
) -> Stream[SavedFile]:
    """A stream whose one item is the dump's file, which is written as that is taken."""

    def write() -> Generator[SavedFile, None, None]:
        path, tables = order.new_path(), dump.state.tables
        entry = write_shard(
            path, tables, buckets, dump.sizes, dump.items, order.parent, order.files
        )
        yield SavedFile(entry, warning)

    return Stream(dump.version, dump.state, dump.sizes, write(), dump.close)
