"""One worker's life: load, bind, serve until told to stop."""

import asyncio
import signal
import socket
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from zch.checkpoint.reader import open_checkpoint
from zch.errors import InvalidInput
from zch.native import core
from zch.rpc.addresses import is_address, join_address
from zch.rpc.status import SHARED_OPTIONS
from zch.shard.local import LocalShard
from zch_server.handlers import SERVICE, handler_of
from zch_server.service import ShardService

_OPTIONS = (
    *SHARED_OPTIONS,
    # By default, two workers could bind one port and split its calls between them.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)
_GRACE_SECONDS = 2.0


@dataclass(frozen=True)
class Settings:
    rank: int
    world_size: int
    host: str
    port: int
    checkpoint: str | None


def run(settings: Settings) -> None:
    shard = LocalShard(settings.rank, settings.world_size)
    core.keep_freed_memory()
    check_can_bind(settings.host, settings.port)  # Before a long load, not after it.
    if settings.checkpoint is not None:
        with open_checkpoint(settings.checkpoint) as checkpoint:
            origin = checkpoint.manifest.checksum
            shard.start_from(origin, checkpoint.state, checkpoint.chunks(shard.buckets))
    asyncio.run(_serve(shard, settings))


def check_can_bind(host: str, port: int) -> None:
    """gRPC would log its own failure to bind at length, and not raise the reason."""
    address = join_address(host, port)
    if not is_address(join_address(host, port or 1)):
        raise InvalidInput(f"{address!r} is no address; check --host and --port")
    try:
        family, _, _, _, place = socket.getaddrinfo(host.strip("[]"), port, 0, socket.SOCK_STREAM)[
            0
        ]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(place)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(
            f"cannot listen on {address}: {getattr(error, 'strerror', error)}. Stop what uses the "
            "port, or choose another --port or --host"
        ) from None


async def _serve(shard: LocalShard, settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    service, status = ShardService(shard), health.aio.HealthServicer()
    server = grpc.aio.server(handlers=[handler_of(service)], options=_OPTIONS)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    names = (SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    await status.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)

    address = join_address(settings.host, settings.port)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise InvalidInput(f"cannot listen on {address}; choose another --port") from None
    await server.start()
    # Launchers read this line, and with --port 0 it is the only way to learn the port.
    print(
        f"worker {settings.rank} of {settings.world_size} is serving on "
        f"{join_address(settings.host, port)}",
        flush=True,
    )
    await stop.wait()
    await status.enter_graceful_shutdown()
    await server.stop(_GRACE_SECONDS)
    # Calls that were cut off must unwind: gRPC prints a traceback if the loop ends them.
    if unwinding := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(unwinding, timeout=_GRACE_SECONDS)
    service.close()
