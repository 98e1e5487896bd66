"""Binds the gateway's answers to gRPC: who may call, how many at once, and how errors are told.

As in a worker, methods are bound as if their client streamed, so that a caller is admitted before
its request is read.
"""

import asyncio
import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from zch.errors import OutOfMemory, Unauthorized, Unavailable, ZchError
from zch.limits import MAX_GATEWAY_ROW_BYTES
from zch.serving import logs
from zch.serving.access import Access
from zch.serving.gateway import answers
from zch.serving.gateway.upstream import Upstream
from zch.serving.lane import Lane
from zch.serving.requests import parse_request, read_request
from zch.transport.deadlines import Deadline
from zch.transport.grpc import gateway_pb2 as pb
from zch.transport.grpc.status import code_of, details_of

SERVICE = pb.DESCRIPTOR.services_by_name["Gateway"]

_THREADS = 32
_MOST_CALLS = 1024
_MOST_BYTES = 2 * MAX_GATEWAY_ROW_BYTES
# The call to a worker gives up first, so that the error can name that worker.
_GRACE_SECONDS = 2.0


class Handlers:
    def __init__(self, upstream: Upstream, access: Access) -> None:
        self._upstream, self._access = upstream, access
        self._lane = Lane("calls", _MOST_CALLS, _MOST_BYTES)
        self._pool = ThreadPoolExecutor(_THREADS, "zch-gateway")

    def generic(self) -> grpc.GenericRpcHandler:
        methods = {
            "Lookup": self._handler("Lookup", pb.GatewayLookupRequest, answers.lookup),
            "Tables": self._handler("Tables", pb.GatewayTablesRequest, answers.tables),
        }
        return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _handler(self, method: str, request_type: Any, answer: Callable[..., Any]) -> Any:
        def reply_to(data: bytes, hold: answers.Hold) -> Any:
            request = parse_request(request_type, data)
            return answer(self._upstream, request, hold).SerializeToString()

        async def handle(_: Any, context: Any) -> Any:
            try:
                hold = self._admit(method, context)
                if (data := await read_request(context)) is None:
                    raise Unavailable("the call ended before its request came")
                hold(len(data))
                return await self._in_time(lambda: reply_to(data, hold))
            except Exception as cause:
                await _refuse(method, cause, context)

        return grpc.stream_unary_rpc_method_handler(handle)

    def _admit(self, method: str, context: Any) -> answers.Hold:
        try:
            self._access.admit(method, context.invocation_metadata() or ())
        except Unauthorized:
            raise Unauthorized(
                "the gateway's token is missing or wrong; send `authorization: Bearer TOKEN`"
            ) from None
        task = asyncio.current_task()
        assert task is not None
        self._lane.enter(task)
        # The task goes on until the reply has been sent, and holds its bytes that long.
        task.add_done_callback(self._lane.leave)
        return functools.partial(self._lane.hold, task)

    async def _in_time(self, work: Callable[[], Any]) -> Any:
        """Calls queue up behind those that wait for a dead worker, and that time counts too."""
        seconds = self._upstream.timeout
        work = functools.partial(Deadline(seconds).run, work)
        try:
            async with asyncio.timeout(seconds + _GRACE_SECONDS):
                return await asyncio.get_running_loop().run_in_executor(self._pool, work)
        except TimeoutError:
            raise Unavailable(
                f"the workers did not answer within {seconds:g} s; check that they are running, "
                "or raise the gateway's --timeout"
            ) from None


async def _refuse(method: str, cause: Exception, context: Any) -> None:
    if isinstance(cause, ZchError):
        error = cause
    elif isinstance(cause, MemoryError):
        error = OutOfMemory("the gateway has no memory for this request; split the batch")
    else:
        logs.event(logging.ERROR, "call failed", error=cause, method=method)
        error = ZchError(f"internal error: {cause!r}; see the gateway's log")
    code, details = code_of(error), details_of(error)
    level = logging.INFO if code == grpc.StatusCode.INVALID_ARGUMENT else logging.WARNING
    logs.refusal(level, method, code.name, details, context.peer())
    await context.abort(code, details)
