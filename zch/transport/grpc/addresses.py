"""Workers' addresses, which are `host:port` and nothing else that gRPC might make of them."""

import re
from collections.abc import Iterable

from zch.checks import show
from zch.core.routing import BUCKETS
from zch.errors import InvalidInput

_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]{1,253}):(\d{1,5})", re.ASCII)


def is_address(text: object) -> bool:
    match = _ADDRESS.fullmatch(text) if isinstance(text, str) else None
    return match is not None and 0 < int(match[2]) < 65536


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def parse_addresses(addresses: str | Iterable[str]) -> list[str]:
    """A list, or one text with commas."""
    if isinstance(addresses, str):
        addresses = [part for part in addresses.split(",") if part.strip()]
    listed = list(addresses) if isinstance(addresses, Iterable) else [addresses]
    listed = [address.strip() if isinstance(address, str) else address for address in listed]
    if not 0 < len(listed) <= BUCKETS:
        raise InvalidInput(f"give 1 to {BUCKETS} addresses, one per worker, not {len(listed)}")
    for address in listed:
        if not is_address(address):
            raise InvalidInput(f"{show(address)} is no address; write host:port, as in a:50051")
        if listed.count(address) > 1:
            raise InvalidInput(f"address {address} is duplicated; list each worker once")
    return listed
