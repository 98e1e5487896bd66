"""One gateway's life: check, bind, serve until told to stop."""

import asyncio
import logging

import grpc
from grpc_health.v1 import health_pb2

from zch.core import native
from zch.errors import Unavailable
from zch.limits import MAX_GATEWAY_REQUEST_BYTES
from zch.serving import grpc_server, logs
from zch.serving.access import Access
from zch.serving.gateway.handlers import SERVICE, Handlers
from zch.serving.gateway.upstream import Upstream
from zch.serving.listening import check_can_bind
from zch.transport.grpc.addresses import join_address


def run(upstream: Upstream, host: str, port: int, access: Access) -> None:
    native.configure()
    native.core.keep_freed_memory()
    check_can_bind(host, port, "--port")
    asyncio.run(_serve(upstream, host, port, access))


async def _serve(upstream: Upstream, host: str, port: int, access: Access) -> None:
    stop = grpc_server.stop_signal()
    try:
        await asyncio.to_thread(upstream.check)
    except Unavailable as error:  # A gateway may start before its workers.
        logs.event(logging.WARNING, "workers unavailable", reason=str(error))

    handlers = Handlers(upstream, access)
    options = grpc_server.options(MAX_GATEWAY_REQUEST_BYTES)
    server = grpc.aio.server(handlers=[handlers.generic()], options=options)
    status = grpc_server.add_health_and_reflection(server, SERVICE.full_name)
    # Whatever the workers' state: all gateways share it, and their errors say what is wrong.
    for name in ("", SERVICE.full_name, grpc_server.LIVENESS):
        await status.set(name, health_pb2.HealthCheckResponse.SERVING)
    address = join_address(host, grpc_server.bind(server, host, port, access.tls))
    await server.start()
    try:
        logs.event(logging.INFO, "serving", address=address)
        # With --port 0, this line is the only way to learn the port.
        print(f"gateway is serving on {address}", flush=True)
        await stop.wait()
        logs.event(logging.INFO, "stopping")
    finally:
        await grpc_server.shut_down(server, status)
        handlers.close()
        upstream.close()
