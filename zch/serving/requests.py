"""How a server takes in a request: only once it has admitted the caller, and with clear errors."""

import asyncio
from typing import Any

from google.protobuf.message import DecodeError

from zch.errors import InvalidInput, Unavailable
from zch.transport.grpc import wire

_IDLE_SECONDS = 300


async def read_request(context: Any) -> bytes | None:
    """None at the end of the client's stream."""
    try:
        async with asyncio.timeout(_IDLE_SECONDS):
            data = await context.read()
    except TimeoutError:
        raise Unavailable("the client's stream fell silent") from None
    return data if isinstance(data, bytes) else None


def parse_request(kind: Any, data: bytes) -> Any:
    try:
        return wire.parsed(kind, data)
    except DecodeError:
        name, file = kind.DESCRIPTOR.full_name, kind.DESCRIPTOR.file.name.rpartition("/")[2]
        raise InvalidInput(f"the request is no valid {name}; see {file}") from None
