"""The memory that a worker shares with clients on its machine. It lives on the event loop."""

import asyncio
import resource
import secrets
from dataclasses import dataclass

from zch import checks, limits
from zch.errors import InvalidInput, Unavailable
from zch.serving.lane import Lane
from zch.transport.grpc import handover
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.batch_codec import Arrays, arrays_in
from zch_server.admission import Bounds, Call

_MOST_REGIONS = 1024
# A region takes two descriptors, and there are two lanes. So half stay free for connections.
_DESCRIPTORS_PER_REGION = 8


@dataclass
class _Region:
    shared: handover.Shared
    lane: Lane
    last_use: int = 0


class Regions:
    def __init__(self, bounds: Bounds) -> None:
        self._is_enabled = handover.is_enabled()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = min(_MOST_REGIONS, descriptors // _DESCRIPTORS_PER_REGION)
        # Holders of the read-only token cannot use up the trainers' share.
        self._lanes = {
            True: Lane("regions", most, 2 * bounds.step_bytes),
            False: Lane("read-only regions", most, bounds.reply_bytes),
        }
        self._open: dict[bytes, _Region] = {}

    @property
    def size(self) -> int:
        return sum(lane.bytes for lane in self._lanes.values())

    async def OpenRegion(self, request: pb.OpenRegionRequest, call: Call) -> pb.OpenRegionReply:
        size = checks.integer("a region's size", request.size, 1, limits.MAX_REGION_BYTES)
        if not handover.SOCKET_NAME.fullmatch(request.socket):
            raise InvalidInput('a socket\'s name must be "zch-" and 32 lower-case hex digits')
        lane, key = self._lanes[call.may_write], secrets.token_bytes(16)
        if not (self._is_enabled and lane.has_room()):
            return pb.OpenRegionReply()
        try:
            shared = handover.give(request.socket, size, key)
        except OSError:
            return pb.OpenRegionReply()
        lane.enter(key)
        lane.hold(key, size)
        self._open[key] = _Region(shared, lane)
        # The client sends nothing, so the connection is readable once it has gone.
        asyncio.get_running_loop().add_reader(shared.connection, self._forget, key)
        return pb.OpenRegionReply(key=key)

    def arrays(self, use: pb.RegionUse) -> Arrays:
        """They stay mapped while they are in use, whatever becomes of the client."""
        if (region := self._open.get(use.key)) is None or use.number <= region.last_use:
            raise Unavailable("that region is closed, or was used again; send the call without one")
        region.last_use = use.number
        return arrays_in(region.shared.memory, use)

    def _forget(self, key: bytes) -> None:
        region = self._open.pop(key)
        asyncio.get_running_loop().remove_reader(region.shared.connection)
        region.shared.connection.close()
        region.lane.leave(key)

    def close(self) -> None:
        for key in list(self._open):
            self._forget(key)
