"""Checks of the address on which a server is to listen."""

import ipaddress
import socket
from typing import Any

from zch.errors import InvalidInput
from zch.transport.grpc.addresses import is_address, join_address


def is_loopback(host: str) -> bool:
    return all(ipaddress.ip_address(place[0]).is_loopback for *_, place in _resolve(host, 0))


def check_can_bind(host: str, port: int, flag: str) -> None:
    """gRPC would log its own failure to bind at length, and not raise the reason."""
    if port > 65535:
        raise InvalidInput(f"{flag} plus LOCAL_RANK is {port}, which is no port; lower it")
    family, _, _, _, place = _resolve(host, port)[0]
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(place)
    except OSError as error:
        raise cannot_listen(host, port, flag, error.strerror) from None


def cannot_listen(host: str, port: int, flag: str, reason: object) -> InvalidInput:
    return InvalidInput(
        f"cannot listen on {join_address(host, port)}: {reason}. Stop what uses the port, or "
        f"choose another {flag} or --host"
    )


def _resolve(host: str, port: int) -> list[Any]:
    if not is_address(join_address(host, 1)):
        raise InvalidInput(f"{host!r} is no host name or IP address; check --host")
    try:
        return socket.getaddrinfo(host.strip("[]"), port, 0, socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidInput(f"cannot listen on {host}: {reason}; check --host") from None
