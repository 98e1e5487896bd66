"""One worker's life: bind, load, serve until told to stop."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from grpc_health.v1 import health_pb2
from prometheus_client import start_http_server

from zch.checkpoint.files import as_path
from zch.checkpoint.root import root_at
from zch.core import native
from zch.core.native import core
from zch.core.routing import buckets_of_rank
from zch.engine import spill
from zch.engine.placement import Placement, place
from zch.errors import InvalidInput
from zch.serving import grpc_server, logs
from zch.serving.access import Access
from zch.serving.listening import check_can_bind, is_loopback
from zch.shard.machine import StepMachine
from zch.shard.shard import Shard
from zch.transport.grpc.status import WORKER_REQUEST_BYTES
from zch_server.admission import Bounds
from zch_server.follower import Follower
from zch_server.handlers import handler_of
from zch_server.journal.folder import Folder
from zch_server.journal.journal import Journal
from zch_server.replica import Replica
from zch_server.service import SERVICE, Service
from zch_server.startup import Stopped, fill, until

_DIRECTORIES = ("checkpoint_root", "journal", "follow", "spill")
_READINESS = ("", SERVICE.full_name)
_Health = health_pb2.HealthCheckResponse


@dataclass(frozen=True)
class Settings:
    rank: int
    world_size: int
    host: str
    port: int
    metrics_port: int | None
    health_port: int | None
    device: str
    backend: str | None
    max_memory: int
    host_budget: int  # What bounds requests, which are on the host even if the rows are not.
    spill: str | None
    checkpoint: str | None
    checkpoint_root: str | None
    journal: str | None
    journal_fsync: bool
    journal_compact_at: int | None
    follow: str | None
    serve_dtype: str | None
    access: Access
    insecure: bool

    def __post_init__(self) -> None:
        def given(*names: str) -> list[str]:
            return [f"--{name.replace('_', '-')}" for name in names if getattr(self, name)]

        for flag in (name for name in _DIRECTORIES if getattr(self, name) == ""):
            raise InvalidInput(f"--{flag.replace('_', '-')} is empty; name a directory")
        if self.follow is not None:
            clashing = given("checkpoint", "checkpoint_root", "journal", "backend")
            for flag in clashing + [f"--device {self.device}"] * (self.device != "cpu"):
                raise InvalidInput(
                    f"a replica only reads its checkpoint, into host memory; leave out {flag}"
                )
        elif self.serve_dtype is not None:
            raise InvalidInput(
                "--serve-dtype is for replicas; add --follow. To train in 16 bits, give a Table "
                "a dtype"
            )
        if self.journal is None:
            for flag in given("journal_fsync", "journal_compact_at"):
                raise InvalidInput(f"{flag} needs --journal DIR")


def run(settings: Settings) -> None:
    if not (is_loopback(settings.host) or settings.access.guarded or settings.insecure):
        raise InvalidInput(
            f"anyone who can reach {settings.host} could read and write every row. Set ZCH_TOKEN "
            "or --token-file, or require mutual TLS with --tls-client-ca, or pass --insecure"
        )
    check_can_bind(settings.host, settings.port, "--port")
    native.configure()
    core.keep_freed_memory()
    with contextlib.suppress(Stopped), contextlib.ExitStack() as stack:
        placement = place(settings.device, settings.backend, settings.spill)
        if placement.spill is not None and placement.spills_to_disk:
            buckets = buckets_of_rank(settings.rank, settings.world_size)
            stack.enter_context(spill.claimed(placement.spill, buckets))
        if settings.follow:
            role = _replica(settings, placement, settings.follow)
        else:
            role = _trained(settings, placement, stack)
        asyncio.run(_serve(role, settings))


class _Role(NamedTuple):
    service: Service
    # Fills the shard, unless it is told to stop. It returns what keeps a replica current.
    fill: Callable[[Callable[[], bool]], Follower | None]


def _replica(settings: Settings, placement: Placement, path: str) -> _Role:
    placement = dataclasses.replace(placement, serve_dtype=settings.serve_dtype or "float32")
    replica = Replica(settings.rank, settings.world_size, placement, settings.max_memory)

    def load(stopped: Callable[[], bool]) -> Follower:
        follower = Follower(replica, path, functools.partial(until, stopped))
        follower.load()
        return follower

    return _Role(Service.of_replica(replica, Bounds.of(settings.host_budget)), load)


def _trained(settings: Settings, placement: Placement, stack: contextlib.ExitStack) -> _Role:
    rank, world_size, journal = settings.rank, settings.world_size, None
    shard = Shard(StepMachine(rank, world_size, placement, settings.max_memory))
    root = None if settings.checkpoint_root is None else root_at(settings.checkpoint_root)
    if settings.journal is not None:
        folder = Folder(as_path(settings.journal), rank, world_size, settings.journal_fsync)
        journal = Journal(folder, settings.journal_fsync, settings.journal_compact_at)
        stack.callback(journal.close)
    service = Service.of_shard(shard, Bounds.of(settings.host_budget), journal, root)
    return _Role(service, functools.partial(fill, shard, settings.checkpoint, journal))


async def _serve(role: _Role, settings: Settings) -> None:
    stop, service = grpc_server.stop_signal(), role.service
    handler = handler_of(service, settings.access)
    server = grpc_server.Server(
        SERVICE.full_name, handler, WORKER_REQUEST_BYTES, settings.health_port
    )
    await server.health.set(grpc_server.LIVENESS, _Health.SERVING)
    for name in _READINESS:
        await server.health.set(name, _Health.NOT_SERVING)

    try:
        address = await server.start(settings.host, settings.port, settings.access.tls)
        _serve_metrics(service, settings)
        follower = await asyncio.to_thread(role.fill, stop.is_set)
        if follower or settings.checkpoint:
            service.metrics.checkpointed()
        service.begin()
        for name in _READINESS:
            await server.health.set(name, _Health.SERVING)
        _announce(address, settings)
        await (_follow(follower, service, stop) if follower else stop.wait())
        logs.event(logging.INFO, "stopping")
    finally:
        await server.shut_down()
        service.close()


def _serve_metrics(service: Service, settings: Settings) -> None:
    if (port := settings.metrics_port) is not None:
        check_can_bind(settings.host, port, "--metrics-port")
        start_http_server(port, settings.host.strip("[]"), service.metrics.registry)


async def _follow(follower: Follower, service: Service, stop: asyncio.Event) -> None:
    while not stop.is_set():
        if await asyncio.to_thread(follower.poll):
            service.metrics.checkpointed()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), follower.pause())


def _announce(address: str, settings: Settings) -> None:
    logs.event(
        logging.INFO,
        "serving",
        address=address,
        world_size=settings.world_size,
        device=settings.device,
        max_memory=settings.max_memory,
        tls=settings.access.tls is not None,
        mutual_tls=settings.access.mutual,
        needs_token=settings.access.needs_token,
    )
    # Launchers read this line, and with --port 0 it is the only way to learn the port.
    print(f"worker {settings.rank} of {settings.world_size} is serving on {address}", flush=True)
