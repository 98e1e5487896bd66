"""A shard's open snapshots, as streams, and the bound on the old rows that they keep."""

from collections.abc import Generator

from zch.core.locks import ReadWriteLock
from zch.core.records import Chunk
from zch.errors import OutOfMemory, OutOfStep, ZchError
from zch.shard.contents import ShardTables
from zch.shard.interface import Selection, Stream, Version
from zch.shard.snapshot import Snapshot

# So that a shard at its limit still trains beside a save.
_LEAST_SHADOW_BYTES = 64 * 2**20


class Streams:
    def __init__(self, lock: ReadWriteLock) -> None:
        self._lock = lock
        self._open: set[Snapshot] = set()
        self._ending: ZchError | None = None

    def open(self, contents: ShardTables, version: Version, selection: Selection) -> Stream[Chunk]:
        """The caller holds the lock, and does not while it reads."""
        snapshot = Snapshot(contents, selection)
        self._open.add(snapshot)
        items = self._items(snapshot)
        return Stream(version, snapshot.state, snapshot.sizes, items, lambda: self._close(snapshot))

    def make_way(self, spare_bytes: int | None) -> bool:
        """Whether a step may commit. A stalled reader loses its stream rather than stop one."""
        if spare_bytes is None or not self._open:
            return True
        most = max(spare_bytes, _LEAST_SHADOW_BYTES)
        if self._shadow_bytes() > most:
            for snapshot in [s for s in list(self._open) if s.idle]:
                self._close(snapshot)
        return self._shadow_bytes() <= most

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
                            "of memory, while this reader stalled; try again"
                        )
                if chunk is None:
                    return
                yield chunk
        except MemoryError:
            raise OutOfMemory("there is no memory left to read the records in order") from None
        finally:
            self._close(snapshot)
