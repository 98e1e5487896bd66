"""Makes the client of a store whose shards are in the trainers: all in one, or one in each."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from zch import checks
from zch.checkpoint.reader import Checkpoint
from zch.client.client import Client
from zch.client.same_start import CHECKPOINT, check_same_start
from zch.core.records import StoreState
from zch.engine.placement import Placement, place
from zch.errors import InvalidInput
from zch.shard.shard import Shard
from zch.transport.collective.backends import Backends
from zch.transport.collective.transport import START, CollectiveTransport
from zch.transport.grpc.array_codec import WIRE_DTYPES
from zch.transport.local import LocalTransport

# A group that has timed out is of no more use, so it waits as long as torch's NCCL does.
GROUP_TIMEOUT = 600.0
_MAX_TIMEOUT = 10**6


class Where(NamedTuple):
    """As the user gave them to `Store`."""

    world_size: Any
    device: Any
    backend: Any
    trainers: Any
    group: Any
    timeout: Any
    wire_dtype: Any
    max_memory: Any
    spill: Any

    def placed(self) -> tuple[Placement, int | None]:
        """With the limit on this process's tables."""
        try:
            limit = None if self.max_memory is None else checks.byte_size(self.max_memory)
        except InvalidInput as error:
            raise InvalidInput(f"max_memory: {error}") from None
        return place(self.device, self.backend, self.spill), limit


class Start(NamedTuple):
    """What the store begins with."""

    state: StoreState
    checkpoint: Checkpoint | None = None
    allow_drop: bool = False

    def fill(self, shard: Shard) -> None:
        if (checkpoint := self.checkpoint) is not None:
            chunks = checkpoint.chunks_for(self.state, shard.buckets)
            shard.start_from(checkpoint.manifest.checksum, self.state, chunks, self.allow_drop)


# It may keep a checkpoint open on the stack.
Begin = Callable[[contextlib.ExitStack], Start]


def checked_timeout(timeout: object) -> float:
    return checks.real("timeout", timeout, low=0.001, below=_MAX_TIMEOUT)


def opened(where: Where, begin: Begin) -> Client:
    with contextlib.ExitStack() as stack:
        return (_embedded if where.group is None else _on_group)(where, begin, stack)


def _embedded(where: Where, begin: Begin, stack: contextlib.ExitStack) -> Client:
    if where.trainers not in (None, 1):
        raise InvalidInput(
            f"an embedded store has one trainer, not {where.trainers}; pass group=, or use "
            "zch.connect"
        )
    if where.wire_dtype != "float32":
        raise InvalidInput("an embedded store has no wire; leave wire_dtype out, or pass group=")
    start, size = begin(stack), where.world_size
    if size is None and start.checkpoint is not None:
        size = start.checkpoint.manifest.world_size
    transport = LocalTransport(size, *where.placed())
    try:
        for shard in transport.local_shards:
            start.fill(shard)
        client = Client(transport)
        client.session.open(start.state.tables, start.state.seed)
    except BaseException:
        transport.close()  # Or the traceback would keep the rows, and their disk.
        raise
    return client


def _on_group(where: Where, begin: Begin, stack: contextlib.ExitStack) -> Client:
    """The ranks connect first, so that all hear of whatever is wrong on one."""
    timeout = GROUP_TIMEOUT
    with contextlib.suppress(InvalidInput):
        timeout = checked_timeout(where.timeout)
    backends = Backends(where.group, timeout, where.device)

    def checked_place() -> tuple[Placement, int | None]:
        checked_timeout(where.timeout)
        checks.one_of("wire_dtype", where.wire_dtype, tuple(WIRE_DTYPES))
        for name, default in (("world_size", 1), ("trainers", None)):
            if (given := getattr(where, name)) not in (None, default, backends.size):
                raise InvalidInput(
                    f"{name} is {checks.show(given)}, but each of the group's {backends.size} "
                    f"ranks is a trainer and holds a shard; leave {name} out"
                )
        return where.placed()

    transport = CollectiveTransport(backends, checked_place, where.wire_dtype == "bfloat16")
    client = Client(transport, transport.trainer)

    def load() -> None:
        start.fill(transport.local_shards[0])
        client.session.open(start.state.tables, start.state.seed)

    try:
        start = transport.patiently(START, lambda: begin(stack))
        settings = {
            "wire_dtype": where.wire_dtype,
            "the timeout": backends.timeout,
            CHECKPOINT: start.checkpoint and start.checkpoint.manifest.checksum,
        }
        check_same_start(transport, START, start.state, settings)
        transport.patiently(START, load)
        client.claim()
    except BaseException:
        client.close()
        raise
    return client
