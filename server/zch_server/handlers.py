"""Binds a ShardService to gRPC, from the .proto's own description of its methods.

Messages are parsed here, not by gRPC, so that a malformed one gets a clear INVALID_ARGUMENT and
a large one is copied off the event loop.
"""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from zch.errors import InvalidInput, OutOfMemory, Unavailable, ZchError
from zch.rpc import shard_pb2 as pb
from zch.rpc.status import code_of
from zch_server.service import ShardService

SERVICE = pb.DESCRIPTOR.services_by_name["Shard"]

_log = logging.getLogger("zch_server")
# gRPC carries the message, percent-encoded, in metadata that clients limit to 8 KiB.
_MAX_DETAILS_BYTES = 2000
_STREAM_IDLE_SECONDS = 300


def handler_of(service: ShardService) -> grpc.GenericRpcHandler:
    methods = {method.name: _Method(service, method).handler() for method in SERVICE.methods}
    return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)


class _Method:
    def __init__(self, service: ShardService, descriptor: Any) -> None:
        self._service, self._descriptor = service, descriptor
        self._call = getattr(service, descriptor.name)
        self._request_type = getattr(pb, descriptor.input_type.name)

    def handler(self) -> Any:
        if self._descriptor.client_streaming:
            return grpc.stream_unary_rpc_method_handler(self._stream_unary)
        if self._descriptor.server_streaming:
            return grpc.unary_stream_rpc_method_handler(self._unary_stream)
        return grpc.unary_unary_rpc_method_handler(self._unary_unary)

    async def _unary_unary(self, data: bytes, context: Any) -> Any:
        async with self._reporting(context):
            if inspect.iscoroutinefunction(self._call):
                return (await self._call(self._parse(data))).SerializeToString()
            return await asyncio.get_running_loop().run_in_executor(
                self._service.pool, lambda: self._call(self._parse(data)).SerializeToString()
            )

    async def _unary_stream(self, data: bytes, context: Any) -> None:
        async with (
            self._reporting(context),
            contextlib.aclosing(self._call(self._parse(data))) as replies,
        ):
            async for reply in replies:
                await context.write(reply.SerializeToString())

    async def _stream_unary(self, _: Any, context: Any) -> Any:
        async def receive() -> Any:
            try:
                data = await asyncio.wait_for(context.read(), _STREAM_IDLE_SECONDS)
            except TimeoutError:
                raise Unavailable("the client's stream fell silent") from None
            return self._parse(data) if isinstance(data, bytes) else None

        async with self._reporting(context):
            return (await self._call(receive)).SerializeToString()

    def _parse(self, data: bytes) -> Any:
        try:
            return self._request_type.FromString(data)
        except DecodeError:
            name = self._descriptor.input_type.full_name
            raise InvalidInput(f"the request is no valid {name}; see shard.proto") from None

    @contextlib.asynccontextmanager
    async def _reporting(self, context: Any) -> AsyncIterator[None]:
        try:
            yield
        except Exception as cause:
            error = cause
            if isinstance(cause, MemoryError):
                error = OutOfMemory("the worker has no memory for this request; split the batch")
            if not isinstance(error, ZchError):
                if context.done() or context.cancelled():  # A write to a client that has left.
                    return
                _log.exception("%s failed", self._descriptor.name)
                error = ZchError(f"internal error: {cause!r}; see the worker's log")
            details = str(error).encode(errors="replace")[:_MAX_DETAILS_BYTES]
            await context.abort(code_of(error), details.decode(errors="ignore"))
