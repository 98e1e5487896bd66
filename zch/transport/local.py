"""The shards of an embedded store. They share one lock, so a call sees them all at one step."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from zch.core import native
from zch.core.batch import Batch
from zch.core.locks import ReadWriteLock
from zch.core.routing import check_world_size
from zch.core.rows import NOTHING_FOUND, Found, Missing
from zch.engine.placement import Placement
from zch.errors import ZchError
from zch.shard.interface import Header, Selection, Step
from zch.shard.machine import StepMachine
from zch.shard.shard import Shard
from zch.transport.signals import uninterrupted
from zch.transport.transport import B, Lookup, Transport


class LocalTransport(Transport):
    kind = "embedded"
    may_lose_steps = checks_values = False

    def __init__(
        self, world_size: int, placement: Placement, max_memory: int | None = None
    ) -> None:
        """Each shard gets an equal part of `max_memory`."""
        native.configure()
        size, self._lock = check_world_size(world_size), ReadWriteLock()
        self._max_memory, each = max_memory, max_memory and max(1, max_memory // size)
        self._machines = [
            StepMachine(rank, size, placement, each, self._lock, in_trainer=True)
            for rank in range(size)
        ]
        self.local_shards = [Shard(machine) for machine in self._machines]
        super().__init__(self.local_shards, math.inf)  # There is no one to give up on.

    def reading(self) -> AbstractContextManager[None]:
        """No step changes a row meanwhile, so rows are pooled straight from their tables."""
        header = self.position.header()
        if header.version > self._machines[-1].version:
            self.commit(header)
        return self._lock.reading()

    def lookup(self, batch: B, missing: Missing, placing: bool = False) -> Lookup[B]:
        self.check_open()
        if self._searches_in_place(batch):
            header, share = self.position.header(), batch.tables.empty_share
            found = [machine.lookup(header, share, missing) for machine in self._machines]
        else:
            found = self._read_shares(batch, missing)
        return Lookup(batch, self._machines[0].version, found)

    def find_ahead(self, batch: Batch) -> None:
        """The shares keep their slots. Whatever is wrong with them, the step will say."""
        if self._searches_in_place(batch):
            with contextlib.suppress(ZchError), self.reading():
                self._read_shares(batch, Missing.NO_ROWS)

    def _searches_in_place(self, batch: Batch) -> bool:
        """Then the host needs none of its IDs for a lookup."""
        placement = self._machines[0].placement
        return placement.is_native_gpu and batch.device == placement.device

    def _read_shares(self, batch: Batch, missing: Missing) -> list[Found]:
        header = self.position.header()
        return [
            machine.lookup(header, share, missing) if share.size else NOTHING_FOUND
            for machine, share in zip(self._machines, batch.shares, strict=True)
        ]

    def writing(self) -> AbstractContextManager[None]:
        return uninterrupted()

    def prepare(self, header: Header, parts: Sequence[Step]) -> None:
        with self._lock.writing():
            try:
                for machine, part in zip(self._machines, parts, strict=True):
                    machine.prepare(header, part)
            except BaseException:
                # In one process no outcome is unknown, so no part may wait for a later commit.
                for machine, part in zip(self._machines, parts, strict=True):
                    with contextlib.suppress(ZchError):
                        machine.abort(header, part.version)
                raise
        for machine in self._machines if self._max_memory else ():
            machine.wait_for_readers()

    def commit(self, header: Header) -> list[Mapping[str, int]]:
        with self._lock.writing():
            return [machine.commit(header) for machine in self._machines]

    def copied(self) -> "LocalTransport":
        first = self._machines[0]
        copy = LocalTransport(first.world_size, first.placement, self._max_memory)
        for shard, twin in zip(self.shards, copy.local_shards, strict=True):
            with contextlib.closing(shard.dump(self.position.header(), Selection())) as stream:
                twin.start_from("", stream.state, stream.items)
        return copy
