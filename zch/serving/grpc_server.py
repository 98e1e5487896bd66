"""How a worker or a gateway sets up its gRPC server, and takes it down."""

import asyncio
import signal

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from zch.serving.listening import cannot_listen, check_can_bind
from zch.transport.grpc.addresses import join_address
from zch.transport.grpc.status import channel_options

LIVENESS = "liveness"

_GRACE_SECONDS = 2.0
# Of a health check or a question to reflection, which name one thing.
_PROBE_BYTES = 2**12


def stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


class Server:
    """A service, with health checks and reflection beside it or on a port of their own.

    Those two answer anyone who can connect. On their own port they need no TLS, so that any probe
    can ask, and take only small messages. The service's port then reads nothing from a stranger.
    """

    def __init__(
        self,
        service: str,
        handler: grpc.GenericRpcHandler,
        request_bytes: int,
        health_port: int | None,
    ) -> None:
        self._health_port, self.health = health_port, health.aio.HealthServicer()
        self._main = grpc.aio.server(handlers=[handler], options=_options(request_bytes))
        self._probes = self._main
        if health_port is not None:
            self._probes = grpc.aio.server(options=_options(_PROBE_BYTES))
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self._probes)
        names = (service, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._probes)
        self._started: list[grpc.aio.Server] = []

    async def start(self, host: str, port: int, tls: grpc.ServerCredentials | None) -> str:
        """Returns the service's address, whose port gRPC chooses if it is 0."""
        if self._health_port is not None:
            check_can_bind(host, self._health_port, "--health-port")
            await self._start(self._probes, host, self._health_port, None, "--health-port")
            check_can_bind(host, port, "--port")  # The two may be the same.
        return join_address(host, await self._start(self._main, host, port, tls, "--port"))

    async def _start(
        self,
        server: grpc.aio.Server,
        host: str,
        port: int,
        tls: grpc.ServerCredentials | None,
        flag: str,
    ) -> int:
        address = join_address(host, port)
        try:
            port = (
                server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
            )
        except RuntimeError:
            raise cannot_listen(host, port, flag, "gRPC refused") from None
        await server.start()
        self._started.append(server)
        return port

    async def shut_down(self) -> None:
        await self.health.enter_graceful_shutdown()
        for server in reversed(self._started):
            await server.stop(_GRACE_SECONDS if server is self._main else 0)
        # Calls that were cut off must unwind: gRPC prints a traceback if the loop ends them.
        if unwinding := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(unwinding, timeout=_GRACE_SECONDS)


def _options(request_bytes: int) -> tuple[tuple[str, int], ...]:
    return (
        *channel_options(request_bytes),
        # By default, two servers could bind one port and split its calls between them.
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    )
