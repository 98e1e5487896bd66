"""One gateway's life: check, bind, serve until told to stop."""

import asyncio
import logging

from grpc_health.v1 import health_pb2

from zch.core import native
from zch.errors import Unavailable
from zch.limits import MAX_GATEWAY_REQUEST_BYTES
from zch.serving import grpc_server, logs
from zch.serving.access import Access
from zch.serving.gateway.handlers import SERVICE, Handlers
from zch.serving.gateway.upstream import Upstream
from zch.serving.listening import check_can_bind


def run(upstream: Upstream, host: str, port: int, access: Access, health_port: int | None) -> None:
    native.configure()
    native.core.keep_freed_memory()
    check_can_bind(host, port, "--port")
    asyncio.run(_serve(upstream, host, port, access, health_port))


async def _serve(
    upstream: Upstream, host: str, port: int, access: Access, health_port: int | None
) -> None:
    stop = grpc_server.stop_signal()
    try:
        await asyncio.to_thread(upstream.check)
    except Unavailable as error:  # A gateway may start before its workers.
        logs.event(logging.WARNING, "workers unavailable", reason=str(error))

    handlers = Handlers(upstream, access)
    server = grpc_server.Server(
        SERVICE.full_name, handlers.generic(), MAX_GATEWAY_REQUEST_BYTES, health_port
    )
    # Whatever the workers' state: all gateways share it, and their errors say what is wrong.
    for name in ("", SERVICE.full_name, grpc_server.LIVENESS):
        await server.health.set(name, health_pb2.HealthCheckResponse.SERVING)
    try:
        address = await server.start(host, port, access.tls)
        logs.event(logging.INFO, "serving", address=address)
        # With --port 0, this line is the only way to learn the port.
        print(f"gateway is serving on {address}", flush=True)
        await stop.wait()
        logs.event(logging.INFO, "stopping")
    finally:
        await server.shut_down()
        handlers.close()
        upstream.close()
