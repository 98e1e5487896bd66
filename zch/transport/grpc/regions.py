"""A client's shared memory with one worker. shard.proto has the rules, at `RegionUse`."""

import contextlib
import math
import os
import socket
import time
import weakref
from typing import NamedTuple, TypeVar

import numpy as np

from zch import limits
from zch.transport.grpc import handover
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.batch_codec import Arrays, arrays_in, room_for
from zch.transport.grpc.calls import Calls

T = TypeVar("T")

_LEAST_REGION_BYTES = 2**18
_MOST_REGIONS = 4
_PROBE_SECONDS = 2.0
# A worker that shares no memory with this process is not asked again for so long.
_DECLINED_SECONDS = 60.0


class _Region:
    """The worker forgets it once nothing here refers to it."""

    def __init__(self, shared: handover.Shared, key: bytes) -> None:
        self.memory, self.key, self.uses = shared.memory, key, 0
        self.hang_up = weakref.finalize(self, _hang_up, shared.connection, os.getpid())


def _hang_up(connection: socket.socket, process: int) -> None:
    with connection, contextlib.suppress(OSError):
        if os.getpid() == process:  # To close is not enough, as a forked child has it open too.
            connection.shutdown(socket.SHUT_RDWR)


class Lease(NamedTuple):
    """A region, for one attempt at one call.

    Only a call that has succeeded gives it back. After any other end the worker may yet use it.
    """

    use: pb.RegionUse
    arrays: Arrays
    region: _Region
    idle: list[_Region]

    def give_back(self) -> None:
        self.idle.append(self.region)

    def give_back_after(self, reply: T) -> T:
        self.give_back()
        return reply

    def reply_rows(self) -> memoryview:
        """They have an owner of their own, which every view of them keeps alive."""
        return np.frombuffer(self.arrays.rows, np.uint8).data

    def give_back_once_freed(self, reply_rows: memoryview) -> None:
        weakref.finalize(reply_rows.obj, self.give_back)


class Regions:
    """It has no lock, as the garbage collector gives leases back, on any thread."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._idle: list[_Region] = []
        self._all: weakref.WeakValueDictionary[bytes, _Region] = weakref.WeakValueDictionary()
        self._next_probe = -math.inf if handover.is_enabled() else math.inf

    def lease(self, ids_bytes: int, counts_bytes: int, rows_bytes: int) -> Lease | None:
        """None if the arrays are to go over the wire."""
        size = ids_bytes + counts_bytes + rows_bytes
        if not limits.LEAST_SHARED_BYTES <= size <= limits.MAX_REGION_BYTES:
            return None
        self._calls.check_process()
        use = pb.RegionUse(ids_bytes=ids_bytes, counts_bytes=counts_bytes, rows_bytes=rows_bytes)
        if (region := self._with_room(room_for(use))) is None:
            return None
        region.uses += 1
        use.key, use.number = region.key, region.uses
        return Lease(use, arrays_in(region.memory, use), region, self._idle)

    def close(self) -> None:
        """Rows that are still in use stay readable."""
        self._next_probe = math.inf
        self._idle.clear()
        for reference in self._all.valuerefs():
            if (region := reference()) is not None:
                region.hang_up()

    def _with_room(self, size: int) -> _Region | None:
        with contextlib.suppress(IndexError):
            while len((region := self._idle.pop()).memory) < size:
                del region  # A larger one takes its place.
            return region
        if len(self._all) >= _MOST_REGIONS or time.monotonic() < self._next_probe:
            return None
        # The next batch may have a few more distinct IDs.
        roomy = min(max(size + size // 4, _LEAST_REGION_BYTES), limits.MAX_REGION_BYTES)
        return self._probe(roomy) if roomy >= size else None

    def _probe(self, size: int) -> _Region | None:
        """Only a worker that has admitted this client, and shares its /dev/shm, gives a region."""
        self._next_probe = time.monotonic() + _PROBE_SECONDS  # Other threads do not ask meanwhile.
        with contextlib.suppress(OSError), handover.listening() as listener:
            request = pb.OpenRegionRequest(socket=listener.name, size=size)
            if (reply := self._calls.once("OpenRegion", request, _PROBE_SECONDS)) is None:
                return None
            if reply.key:
                region = self._all[reply.key] = _Region(listener.take(size, reply.key), reply.key)
                self._next_probe = -math.inf
                return region
        self._next_probe = time.monotonic() + _DECLINED_SECONDS
        return None
