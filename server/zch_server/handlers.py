"""Binds a Service to gRPC, from the .proto's own description of its methods.

Messages are parsed here, not by gRPC, so that a malformed one gets a clear INVALID_ARGUMENT and
a large one is copied off the event loop. Every method is bound as if its client streamed, which
is the same on the wire: gRPC would else take a stranger's whole request into memory first.
"""

import asyncio
import contextlib
import inspect
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from zch.errors import OutOfMemory, Unauthorized, Unavailable, ZchError
from zch.serving import logs
from zch.serving.access import READ_METHODS, Access
from zch.serving.requests import parse_request, read_request
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.status import Forbidden, TrainersMissing, code_of, details_of
from zch_server.admission import Call
from zch_server.service import SERVICE, Service

# An operator can act on these. Other refusals are the caller's business.
_WORTH_A_WARNING = (Unauthorized, OutOfMemory, TrainersMissing)


def handler_of(service: Service, access: Access) -> grpc.GenericRpcHandler:
    methods = {m.name: _Method(service, access, m).handler() for m in SERVICE.methods}
    return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)


def _refuse_write(*_: object) -> Any:
    raise Forbidden("it is a read-only replica (--follow); train on the store's own workers")


class _Method:
    def __init__(self, service: Service, access: Access, descriptor: Any) -> None:
        self._service, self._access, self._descriptor = service, access, descriptor
        self._answer: Any = service.answers.get(descriptor.name, _refuse_write)
        self._request_type = getattr(pb, descriptor.input_type.name)
        # In logs and metrics, a call has one name in both of its forms.
        self._label = descriptor.name.removesuffix("Batch")
        self._lane = service.lanes.writes
        if descriptor.name in READ_METHODS:
            self._lane = (
                service.lanes.streams if descriptor.server_streaming else service.lanes.reads
            )

    def handler(self) -> Any:
        if self._descriptor.client_streaming:
            return grpc.stream_unary_rpc_method_handler(self._stream_unary)
        if self._descriptor.server_streaming:
            return grpc.stream_stream_rpc_method_handler(self._unary_stream)
        return grpc.stream_unary_rpc_method_handler(self._unary_unary)

    async def _unary_unary(self, _: Any, context: Any) -> Any:
        async with self._reporting(context):
            call, data = await self._begin_unary(context)
            if inspect.iscoroutinefunction(self._answer):
                return (await self._answer(self._parse(data), call)).SerializeToString()
            return await asyncio.get_running_loop().run_in_executor(
                self._service.context.pool,
                lambda: self._answer(self._parse(data), call).SerializeToString(),
            )

    async def _unary_stream(self, _: Any, context: Any) -> None:
        async with self._reporting(context):
            call, data = await self._begin_unary(context)
            async with contextlib.aclosing(self._answer(self._parse(data), call)) as replies:
                async for reply in replies:
                    await context.write(reply.SerializeToString())

    async def _stream_unary(self, _: Any, context: Any) -> Any:
        async def receive() -> Any:
            data = await read_request(context)
            return None if data is None else self._parse(data)

        async with self._reporting(context):
            return (await self._answer(receive, self._begin(context))).SerializeToString()

    def _begin(self, context: Any) -> Call:
        may_write = self._access.admit(self._descriptor.name, context.invocation_metadata() or ())
        if self._descriptor.name not in self._service.answers:
            self._answer()
        if not self._service.ready:
            raise Unavailable("it is still loading its checkpoint or journal")
        lanes = self._service.lanes
        lane = lanes.guest_reads if self._lane is lanes.reads and not may_write else self._lane
        call, task = Call(lane, may_write), asyncio.current_task()
        assert task is not None
        lane.enter(call)
        # The task goes on until the reply has been sent, and holds its bytes that long.
        task.add_done_callback(lambda _: lane.leave(call))
        return call

    async def _begin_unary(self, context: Any) -> tuple[Call, bytes]:
        call = self._begin(context)
        if (data := await read_request(context)) is None:
            raise Unavailable("the call ended before its request came")
        call.hold(len(data))
        return call, data

    def _parse(self, data: bytes) -> Any:
        return parse_request(self._request_type, data)

    @contextlib.asynccontextmanager
    async def _reporting(self, context: Any) -> AsyncIterator[None]:
        method, code, began = self._label, grpc.StatusCode.CANCELLED, time.monotonic()
        try:
            yield
            code = grpc.StatusCode.OK
        except Exception as cause:
            error = cause
            if isinstance(cause, MemoryError):
                error = OutOfMemory("the worker has no memory for this request; split the batch")
            if not isinstance(error, ZchError):
                if context.done() or context.cancelled():  # A write to a client that has left.
                    return
                logs.event(logging.ERROR, "call failed", error=cause, method=method)
                error = ZchError(f"internal error: {cause!r}; see the worker's log")
            code, details = code_of(error), details_of(error)
            level = logging.WARNING if isinstance(error, _WORTH_A_WARNING) else logging.INFO
            logs.refusal(level, method, code.name, details, context.peer())
            await context.abort(code, details)
        finally:
            self._service.metrics.called(method, code.name, time.monotonic() - began)
