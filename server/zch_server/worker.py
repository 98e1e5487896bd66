"""One worker's life: bind, load, serve until told to stop."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health_pb2
from prometheus_client import start_http_server

from zch.checkpoint.reader import open_checkpoint
from zch.errors import InvalidInput
from zch.native import core
from zch.records import Chunk
from zch.rpc import logs, serving
from zch.rpc.access import Access
from zch.rpc.addresses import join_address
from zch.rpc.listening import check_can_bind, is_loopback
from zch.rpc.status import WORKER_REQUEST_BYTES
from zch.shard.local import LocalShard
from zch_server.admission import Bounds
from zch_server.handlers import SERVICE, handler_of
from zch_server.service import ShardService

_READINESS = ("", SERVICE.full_name)
_Health = health_pb2.HealthCheckResponse


@dataclass(frozen=True)
class Settings:
    rank: int
    world_size: int
    host: str
    port: int
    metrics_port: int | None
    device: str
    backend: str | None
    max_memory: int
    host_budget: int  # What bounds requests, which are on the host even if the rows are not.
    checkpoint: str | None
    access: Access
    insecure: bool


class _Stopped(Exception):
    """A signal came while the checkpoint was loading."""


def run(settings: Settings) -> None:
    if not (is_loopback(settings.host) or settings.access.guarded or settings.insecure):
        raise InvalidInput(
            f"anyone who can reach {settings.host} could read and write every row. Set ZCH_TOKEN "
            "or --token-file, or require mutual TLS with --tls-client-ca, or pass --insecure"
        )
    check_can_bind(settings.host, settings.port, "--port")
    shard = LocalShard(
        settings.rank,
        settings.world_size,
        device=settings.device,
        backend=settings.backend,
        max_memory=settings.max_memory,
    )
    core.keep_freed_memory()
    with contextlib.suppress(_Stopped):
        asyncio.run(_serve(shard, settings))


async def _serve(shard: LocalShard, settings: Settings) -> None:
    stop = serving.stop_signal()
    service = ShardService(shard, Bounds.of(settings.host_budget))
    options = serving.options(WORKER_REQUEST_BYTES)
    server = grpc.aio.server(handlers=[handler_of(service, settings.access)], options=options)
    status = serving.add_health_and_reflection(server, SERVICE.full_name)
    await status.set(serving.LIVENESS, _Health.SERVING)
    for name in _READINESS:
        await status.set(name, _Health.NOT_SERVING)

    port = serving.bind(server, settings.host, settings.port, settings.access.tls)
    address = join_address(settings.host, port)
    await server.start()
    try:
        _serve_metrics(service, settings)
        if settings.checkpoint is not None:
            await asyncio.to_thread(_load, shard, settings.checkpoint, stop.is_set)
            service.metrics.checkpointed()
        service.ready = True
        for name in _READINESS:
            await status.set(name, _Health.SERVING)
        _announce(address, settings)
        await stop.wait()
        logs.event(logging.INFO, "stopping")
    finally:
        await serving.shut_down(server, status)
        service.close()


def _serve_metrics(service: ShardService, settings: Settings) -> None:
    if (port := settings.metrics_port) is not None:
        check_can_bind(settings.host, port, "--metrics-port")
        start_http_server(port, settings.host.strip("[]"), service.metrics.registry)


def _load(shard: LocalShard, path: str, stopped: Callable[[], bool]) -> None:
    def until_stopped(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            if stopped():
                raise _Stopped
            yield chunk

    logs.event(logging.INFO, "loading checkpoint", path=path)
    began = time.monotonic()
    with open_checkpoint(path) as checkpoint:
        chunks = until_stopped(checkpoint.chunks(shard.buckets))
        shard.start_from(checkpoint.manifest.checksum, checkpoint.state, chunks)
        seconds = round(time.monotonic() - began, 3)
        logs.event(logging.INFO, "checkpoint loaded", step=checkpoint.state.step, seconds=seconds)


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
