"""grpcio with nothing on top: no protobuf, no table, and replies that are ready."""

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

_SERVICE, _METHOD = "bare", "Lookup"
_ID_BYTES = 8
_TIMEOUT = 60.0
_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0))


class Server:
    """To n IDs, it replies with the first n known rows."""

    def __init__(self, options: Options) -> None:
        self._dim = options.dim
        self._replies: dict[int, bytes] = {}
        self._server = grpc.server(
            ThreadPoolExecutor(1), options=(*_OPTIONS, ("grpc.so_reuseport", 0))
        )
        handlers: dict[str, Any] = {_METHOD: grpc.unary_unary_rpc_method_handler(self._reply)}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_SERVICE, handlers)]
        )
        self._port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()

    def address(self) -> str:
        return f"127.0.0.1:{self._port}"

    def _reply(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        if (count := len(request) // _ID_BYTES) not in self._replies:
            self._replies[count] = known_rows(torch.arange(count), self._dim).numpy().tobytes()
        return self._replies[count]

    def close(self) -> None:
        self._server.stop(None).wait()


class Client(Side):
    """Asks each server for an equal part."""

    def __init__(self, options: Options, addresses: Sequence[str]) -> None:
        super().__init__(options)
        self._channels = [grpc.insecure_channel(address, _OPTIONS) for address in addresses]
        self._calls: list[Any] = [
            channel.unary_unary(f"/{_SERVICE}/{_METHOD}") for channel in self._channels
        ]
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
