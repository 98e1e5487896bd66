"""A worker's RPCs, put together from the parts that its kind has."""

from collections.abc import Callable
from typing import Any

from zch.checkpoint.root import Root
from zch.shard.shard import Shard
from zch.transport.grpc import shard_pb2 as pb
from zch_server.admission import Bounds, Lanes
from zch_server.context import Context
from zch_server.journal.journal import Journal
from zch_server.lookups import LookupCalls
from zch_server.metrics import Metrics
from zch_server.reads import ReadCalls
from zch_server.regions import Regions
from zch_server.replica import Replica
from zch_server.steps import StepCalls
from zch_server.transfers import TransferCalls

SERVICE = pb.DESCRIPTOR.services_by_name["Shard"]


class Service:
    def __init__(
        self, shard: Shard | Replica, bounds: Bounds, journal: Journal | None, may_block: bool
    ) -> None:
        self.ready = False
        self.lanes, regions = Lanes(bounds), Regions(bounds)
        self.metrics = Metrics(shard.own_status, self.lanes, regions, journal)
        self.context = Context(shard.buckets, shard.lock, bounds, self.metrics, regions, may_block)
        self.answers: dict[str, Callable[..., Any]] = {}  # By RPC. A replica lacks the writes.
        self._add(regions)
        self._on_begin: Callable[[], None] = lambda: None

    @classmethod
    def of_replica(cls, replica: Replica, bounds: Bounds) -> "Service":
        service = cls(replica, bounds, None, may_block=replica.placement.spills_to_disk)
        service._add(ReadCalls(replica, service.context, has_checkpoint_root=False))
        service._add(LookupCalls(replica, service.context))
        return service

    @classmethod
    def of_shard(
        cls,
        shard: Shard,
        bounds: Bounds,
        journal: Journal | None = None,
        root: Root | None = None,
    ) -> "Service":
        placement = shard.machine.placement
        waits_for_disk = placement.spills_to_disk or (
            journal is not None and journal.waits_for_disk
        )
        service = cls(shard, bounds, journal, waits_for_disk or placement.device != "cpu")
        service.context.new_collector = placement.new_collector
        steps = StepCalls(shard, service.context, journal)
        service._add(ReadCalls(shard, service.context, has_checkpoint_root=root is not None))
        service._add(LookupCalls(shard, service.context))
        service._add(steps)
        service._add(TransferCalls(shard, service.context, steps, root))
        service._on_begin = steps.begin
        return service

    def _add(self, part: object) -> None:
        self.answers |= {n: getattr(part, n) for n in SERVICE.methods_by_name if hasattr(part, n)}

    def begin(self) -> None:
        """Once the shard is filled."""
        self._on_begin()
        self.ready = True

    def close(self) -> None:
        self.context.close()
