"""grpcio with nothing on top: no protobuf, no table, and replies that are ready."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import torch
from torch import Tensor

from zch.tools.bench.settings import Options
from zch.tools.bench.sides import Probe, Side
from zch.tools.bench.traffic import Positions, known_rows

_SERVICE = "bare"
_ID_BYTES = 8
_TIMEOUT = 60.0
_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0))


def channel_to(address: str) -> grpc.Channel:
    """With a connection of its own."""
    return grpc.insecure_channel(address, (*_OPTIONS, ("grpc.use_local_subchannel_pool", 1)))


def method_of(channel: grpc.Channel, name: str) -> Any:
    return channel.unary_unary(f"/{_SERVICE}/{name}")


class Server:
    """To a lookup of n IDs, it replies with the first n known rows. It drops an update."""

    def __init__(self, options: Options) -> None:
        self._dim = options.dim
        self._replies: dict[int, bytes] = {}
        self._server = grpc.server(
            ThreadPoolExecutor(1), options=(*_OPTIONS, ("grpc.so_reuseport", 0))
        )
        handlers: dict[str, Any] = {
            "Lookup": grpc.unary_unary_rpc_method_handler(self._look_up),
            "Update": grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_SERVICE, handlers)]
        )
        self._port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()

    def address(self) -> str:
        return f"127.0.0.1:{self._port}"

    def pid(self) -> int:
        return os.getpid()

    def _look_up(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        if (count := len(request) // _ID_BYTES) not in self._replies:
            self._replies[count] = known_rows(torch.arange(count), self._dim).numpy().tobytes()
        return self._replies[count]

    def close(self) -> None:
        self._server.stop(None).wait()


class Relay(Server):
    """Passes each lookup on to a server, and replies with the first row for each table."""

    def __init__(self, options: Options, address: str) -> None:
        self._channel, self._size = channel_to(address), 4 * options.dim * options.tables
        self._next = method_of(self._channel, "Lookup")
        super().__init__(options)

    def _look_up(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        reply: bytes = self._next(request, _TIMEOUT)
        return reply[: self._size]

    def close(self) -> None:
        super().close()
        self._channel.close()


class Client(Side):
    """Asks each server for an equal part."""

    def __init__(self, options: Options, addresses: Sequence[str]) -> None:
        super().__init__(options)
        self._channels = [channel_to(address) for address in addresses]
        self._calls = [method_of(channel, "Lookup") for channel in self._channels]
        self._replies: list[bytes] = []

    def batch(self, positions: Positions) -> list[bytes]:
        parts = torch.cat(self.ids_at(positions)).tensor_split(len(self._calls))
        return [part.numpy().tobytes() for part in parts]

    def work(self, batch: list[bytes]) -> list[Tensor]:
        # A future costs a thread, so the last call is a blocking one.
        *others, (call, request) = zip(self._calls, batch, strict=True)
        futures = [other.future(part, _TIMEOUT) for other, part in others]
        last = call(request, _TIMEOUT)
        self._replies = [*(future.result() for future in futures), last]
        return []

    def probe(self, positions: Positions) -> Probe:
        self.work(self.batch(positions))
        with warnings.catch_warnings(action="ignore"):  # That bytes are read-only.
            return Probe([torch.frombuffer(b"".join(self._replies), dtype=torch.float32)], [])

    def close(self) -> None:
        for channel in self._channels:
            channel.close()


class Trainers(Client):
    """Each looks up its part of a batch on one server, and sends as many bytes back."""

    def __init__(self, options: Options, address: str, server_pid: int | None = None) -> None:
        """With `server_pid`, it is timed by that process's CPU."""
        super().__init__(options, [address] * options.trainers)
        self._updates = [method_of(channel, "Update") for channel in self._channels]
        self._threads = ThreadPoolExecutor(options.trainers)
        if server_pid is not None:
            self.count_cpu_time([server_pid], own=False)

    def work(self, batch: list[bytes]) -> list[Tensor]:
        each = self._threads.map if batch[1:] else map
        self._replies = list(each(_step, self._calls, self._updates, batch))
        return []

    def close(self) -> None:
        self._threads.shutdown()
        super().close()


def _step(look_up: Any, update: Any, ids: bytes) -> bytes:
    rows: bytes = look_up(ids, _TIMEOUT)
    update(rows, _TIMEOUT)
    return rows
