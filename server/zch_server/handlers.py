"""Binds a Service to gRPC, from the .proto's own description of its methods.

Messages are parsed here, not by gRPC, so that a malformed one gets a clear INVALID_ARGUMENT.
Every method is bound as if its client streamed, which is the same on the wire: gRPC would else
take a stranger's whole request into memory first.
"""

import asyncio
import contextlib
import inspect
import logging
import time
from typing import Any

import grpc

from zch.errors import OutOfMemory, Unauthorized, Unavailable, ZchError
from zch.serving import logs
from zch.serving.access import LOOKUP_METHODS, READ_METHODS, Access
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


class _ClientLeft(Exception):
    pass


def _refuse_write(*_: object) -> Any:
    raise Forbidden("it is a read-only replica (--follow); train on the store's own workers")


class _Method:
    def __init__(self, service: Service, access: Access, descriptor: Any) -> None:
        self._service, self._access, self._descriptor = service, access, descriptor
        self._name: str = descriptor.name
        self._answer: Any = service.answers.get(descriptor.name, _refuse_write)
        self._request_type = getattr(pb, descriptor.input_type.name)
        # In logs and metrics, a call has one name in all of its forms.
        self._label = descriptor.name.removesuffix("Batch").removesuffix("Pieces")
        self._is_coroutine = inspect.iscoroutinefunction(self._answer)
        self._shape = self._unary_stream if descriptor.server_streaming else self._unary_unary
        if descriptor.client_streaming:
            self._shape = self._stream_unary
        self._lane = service.lanes.writes
        if descriptor.name in READ_METHODS:
            is_stream = descriptor.server_streaming and descriptor.name not in LOOKUP_METHODS
            self._lane = service.lanes.streams if is_stream else service.lanes.reads

    def handler(self) -> Any:
        if self._descriptor.server_streaming:
            return grpc.stream_stream_rpc_method_handler(self._handle)
        return grpc.stream_unary_rpc_method_handler(self._handle)

    async def _handle(self, _: Any, context: Any) -> Any:
        code, began = grpc.StatusCode.CANCELLED, time.monotonic()
        try:
            reply = await self._shape(context, self._begin(context))
            code = grpc.StatusCode.OK
            return reply
        except Exception as cause:
            if (error := self._error_of(cause, context)) is not None:
                code, details = code_of(error), details_of(error)
                level = logging.WARNING if isinstance(error, _WORTH_A_WARNING) else logging.INFO
                logs.refusal(level, self._label, code.name, details, context.peer())
                # gRPC keeps the error in a cycle, which must not keep a region or a step's rows.
                cause.__traceback__ = cause.__context__ = None
                await context.abort(code, details)
        finally:
            self._service.metrics.called(self._label, code.name, time.monotonic() - began)

    async def _unary_unary(self, context: Any, call: Call) -> Any:
        request = await self._only_request(context, call)
        if self._is_coroutine:
            return (await self._answer(request, call)).SerializeToString()
        return await self._service.context.in_thread(
            lambda: self._answer(request, call).SerializeToString()
        )

    async def _unary_stream(self, context: Any, call: Call) -> None:
        request = await self._only_request(context, call)
        async with contextlib.aclosing(self._answer(request, call)) as replies:
            async for reply in replies:
                data = reply.SerializeToString()
                try:
                    await context.write(data)
                except Exception:  # gRPC has no one error for this, and may not know it yet itself.
                    raise _ClientLeft from None

    async def _stream_unary(self, context: Any, call: Call) -> Any:
        async def receive() -> Any:
            data = await read_request(context)
            return None if data is None else parse_request(self._request_type, data)

        return (await self._answer(receive, call)).SerializeToString()

    def _begin(self, context: Any) -> Call:
        may_write = self._access.admit(self._name, context.invocation_metadata() or ())
        if self._answer is _refuse_write:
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

    async def _only_request(self, context: Any, call: Call) -> Any:
        if (data := await read_request(context)) is None:
            raise Unavailable("the call ended before its request came")
        call.hold(len(data))
        return parse_request(self._request_type, data)

    def _error_of(self, cause: Exception, context: Any) -> ZchError | None:
        """What to tell the caller, if it is still there."""
        if isinstance(cause, MemoryError):
            return OutOfMemory("the worker has no memory for this request; split the batch")
        if isinstance(cause, ZchError):
            return cause
        if isinstance(cause, _ClientLeft) or context.done() or context.cancelled():
            return None
        logs.event(logging.ERROR, "call failed", error=cause, method=self._label)
        return ZchError(f"internal error: {cause!r}; see the worker's log")
