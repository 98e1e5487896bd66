"""How a worker or a gateway sets up its gRPC server, and takes it down."""

import asyncio
import signal

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from zch.serving.listening import cannot_listen
from zch.transport.grpc.addresses import join_address
from zch.transport.grpc.status import channel_options

LIVENESS = "liveness"

_GRACE_SECONDS = 2.0


def options(request_bytes: int) -> tuple[tuple[str, int], ...]:
    return (
        *channel_options(request_bytes),
        # By default, two servers could bind one port and split its calls between them.
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    )


def stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def add_health_and_reflection(server: grpc.aio.Server, service: str) -> health.aio.HealthServicer:
    status = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    names = (service, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    return status


def bind(server: grpc.aio.Server, host: str, port: int, tls: grpc.ServerCredentials | None) -> int:
    """Returns the port, which gRPC chooses if it is 0."""
    address = join_address(host, port)
    try:
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise cannot_listen(host, port, "--port", "gRPC refused") from None


async def shut_down(server: grpc.aio.Server, status: health.aio.HealthServicer) -> None:
    await status.enter_graceful_shutdown()
    await server.stop(_GRACE_SECONDS)
    # Calls that were cut off must unwind: gRPC prints a traceback if the loop ends them.
    if unwinding := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(unwinding, timeout=_GRACE_SECONDS)
