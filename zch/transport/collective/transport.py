"""The transport of a store on a process group. Each rank reaches its own shard, and no other."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

import torch

from zch.checkpoint.draft import Drafter
from zch.core import native
from zch.core.rows import Missing
from zch.engine.cuda.startup import usable_gpu
from zch.engine.placement import Placement
from zch.errors import ZchError
from zch.shard.interface import Header, Step, TrainerRank
from zch.shard.machine import StepMachine
from zch.shard.merge import squares_of
from zch.shard.shard import Shard
from zch.transport.collective.backends import Backends
from zch.transport.collective.calls import LOOKUP, Calls
from zch.transport.collective.channel import Channel
from zch.transport.collective.draft import drafting_together
from zch.transport.collective.gpu_lane import GpuLane
from zch.transport.collective.lane import HostLane, Lane
from zch.transport.transport import B, Lookup, Transport

T = TypeVar("T")

START = "making the store"
# What users call the topics that trainers on workers have always used.
_CALLS = {
    "settle": "save",
    "open": "restore",
    "claim": "restore",
    "clip": "clip_grad_norm_",
    "overflow": "a GradScaler's step",
}


class CollectiveTransport(Transport):
    kind = "collective"
    may_lose_steps = checks_values = reaches_all = False

    def __init__(
        self, backends: Backends, place: Callable[[], tuple[Placement, int | None]], rounds: bool
    ) -> None:
        """Collective. `place` also gives this rank's limit on memory.

        With `rounds`, a lookup's rows and an update's gradients go as bfloat16.
        """
        self._channel = channel = Channel(backends, "calls")
        self._backends = backends
        self._background: CollectiveTransport | None = None
        self.trainer = TrainerRank(channel.rank, channel.size)
        super().__init__([], math.inf)  # Each collective has the channel's timeout.

        def begin() -> tuple[bool, str]:
            native.configure()
            placement, limit = place()
            self._machine = StepMachine(
                channel.rank, channel.size, placement, limit, in_trainer=True
            )
            self._gpu = usable_gpu(torch.device(placement.device)) if backends.has_nccl else None
            return self._gpu is not None, self.writer_name

        on_gpus, names = zip(*channel.gather(START, begin, takes_long=True), strict=True)
        self.writer_name = names[0]  # Or each shard would have a history of its own.
        self.local_shards = [Shard(self._machine)]
        self.shards = list(self.local_shards)
        self._lane: Lane = HostLane(channel)
        if self._gpu is not None and all(on_gpus):
            with self.sharing_errors(START):
                self._lane = GpuLane(channel, self._gpu, backends.new_nccl(self._gpu.device))
            # NCCL can deadlock unless all ranks launch our collectives and DDP's in one order.
            self.runs_ahead = False
        self._calls = Calls(channel, self._lane, self._machine, rounds)

    @property
    def world_size(self) -> int:
        return self._channel.size

    def lookup(self, batch: B, missing: Missing, placing: bool = False) -> Lookup[B]:
        self.check_open()
        header = self.position.header()
        with self.sharing_errors(LOOKUP):
            found = self._calls.lookup(header, batch.shares, missing)
        return Lookup(batch, header.version, found)

    def prepare(self, header: Header, parts: Sequence[Step]) -> list[Mapping[str, int]]:
        topic, version, shard = parts[0].kind.name.lower(), parts[0].version, self.local_shards[0]
        try:
            with self.sharing_errors(topic):
                shard.prepare(header, self._calls.deliver(topic, header, parts))
                self._machine.wait_for_readers()
                self._channel.meet(topic)
        except BaseException:
            with contextlib.suppress(ZchError):
                shard.abort(header, version)
            raise
        with self._channel.in_lockstep(topic):
            return self.commit(header._replace(version=version))

    def commit(self, header: Header) -> list[Mapping[str, int]]:
        return [self.shards[0].commit(header)]

    def measure(self, header: Header, parts: Sequence[Step]) -> list[list[float]]:
        topic, machine = _CALLS["clip"], self._machine
        with self._channel.order.turn(), self.sharing_errors(topic):
            change = self._calls.deliver(topic, header, parts).change
            squares = squares_of(change, machine.check(header).engine.schema, machine.buckets)
            return self._channel.gather(topic, lambda: squares)

    def exchange(
        self, header: Header, trainer: TrainerRank, topic: str, note: bytes
    ) -> list[bytes]:
        return self._channel.gather(_CALLS.get(topic, topic), lambda: note)

    def collect(self, topic: str, work: Callable[[], list[T]]) -> list[T]:
        self.check_open()
        return [item for own in self._channel.gather(topic, work, takes_long=True) for item in own]

    def sharing_errors(self, topic: str) -> AbstractContextManager[None]:
        return self._channel.sharing_errors(_CALLS.get(topic, topic))

    def drafting(self, directory: Path) -> AbstractContextManager[Drafter]:
        return drafting_together(self._channel, directory)

    def on_first(self, topic: str, work: Callable[[], T]) -> T:
        return self._channel.on_first(topic, work)

    def for_background(self) -> Transport:
        """Collective. Its meetings have connections of their own, and so an order of their own."""
        self._channel.meet("save_async")
        if self._background is None:
            self._background = copy.copy(self)
            self._background._channel = Channel(self._backends, "background")
        return self._background

    def in_order(self, read: Callable[[], T]) -> Callable[[], T]:
        return functools.partial(_within, self._channel.order.place(), read)

    def reading(self) -> AbstractContextManager[None]:
        self.check_open()
        self._channel.check_usable()
        return self._channel.order.turn()

    writing = reading

    def close(self) -> None:
        if not self._closed:
            self._channel.close()
            self._lane.close()
            if self._background is not None:
                self._background._channel.close()
        super().close()


def _within(place: AbstractContextManager[None], read: Callable[[], T]) -> T:
    with place:
        return read()
