"""Where a run's rows live: in the trainers, on workers that it starts, or on a running fleet."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch.distributed as dist

from zch.core.routing import WORLD_SIZES, check_world_size
from zch.errors import InvalidInput
from zch.serving.launch import local_workers
from zch.shard.interface import TrainerRank
from zch.store import DEFAULT_TIMEOUT, Store, connect_with, distributed_rank
from zch.tables import Table
from zch.transport.grpc.credentials import Credentials


@dataclass(frozen=True)
class Placement:
    world_size: int | None = None
    addresses: str | None = None
    credentials: Credentials | None = None
    max_memory: int | None = None  # Of each trainer's store, or of each worker that is started.
    spill: str | None = None

    def __post_init__(self) -> None:
        if self.addresses is not None and (self.max_memory, self.spill) != (None, None):
            raise InvalidInput("with --connect, give --max-memory and --spill to the workers")
        if self.spill is not None and self.max_memory is None:
            raise InvalidInput("--spill needs a limit above which rows spill; add --max-memory")
        if self.world_size is not None:
            check_world_size(self.world_size)
            if self.addresses is not None:
                raise InvalidInput("--world-size starts workers and --connect uses some; give one")


@contextlib.contextmanager
def joined_team() -> Iterator[TrainerRank]:
    """Under torchrun, this process's place among its trainers."""
    if not (dist.is_available() and dist.is_torchelastic_launched()) or dist.is_initialized():
        yield distributed_rank()
        return
    dist.init_process_group("gloo")
    try:
        yield distributed_rank()
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def opened_store(
    placement: Placement, place: TrainerRank, tables: Sequence[Table], seed: int
) -> Iterator[Store]:
    asks_for_workers = placement.addresses is not None or placement.world_size is not None
    if not asks_for_workers and place.trainers in WORLD_SIZES:
        group = dist.group.WORLD if place.trainers > 1 else None
        with Store(
            tables, seed=seed, group=group, max_memory=placement.max_memory, spill=placement.spill
        ) as store:
            yield store
        return
    with contextlib.ExitStack() as stack:
        addresses = [placement.addresses or ""]
        if placement.addresses is None:
            if os.environ.get("LOCAL_WORLD_SIZE", str(place.trainers)) != str(place.trainers):
                raise InvalidInput(
                    "workers that zch train starts serve one machine; pass --connect, or leave out "
                    "--world-size and use a number of trainers that divides 768"
                )
            if place.rank == 0:
                given = {"--max-memory": placement.max_memory, "--spill": placement.spill}
                flags = [f"{flag}={value}" for flag, value in given.items() if value is not None]
                workers = stack.enter_context(local_workers(placement.world_size or 1, flags=flags))
                addresses = [",".join(workers.addresses)]
            if place.trainers > 1:
                dist.broadcast_object_list(addresses)
        credentials = placement.credentials if placement.addresses else None
        store = connect_with(addresses[0], tables, seed, DEFAULT_TIMEOUT, place, credentials)
        yield stack.enter_context(store)
        if place.trainers > 1:
            dist.barrier()  # The others may still be reading from rank 0's workers.
