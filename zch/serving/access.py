"""Who may call a worker or a gateway, and to do what."""

import hashlib
import hmac
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import grpc

from zch.errors import InvalidInput, Unauthorized
from zch.transport.grpc.credentials import read_authorities, read_key_pair, read_token
from zch.transport.grpc.status import Forbidden

# A list of what is allowed, so that a new method is closed to readers until it is added here.
LOOKUP_METHODS = frozenset({"LookupBatch", "LookupPieces", "Lookup"})
_STREAMS = {"Dump", "Digest", "Records"}
READ_METHODS = LOOKUP_METHODS | _STREAMS | {"Describe", "Open", "Status", "OpenRegion"}


@dataclass(frozen=True)
class Access:
    tls: grpc.ServerCredentials | None = None
    mutual: bool = False
    # Hashes have one length, so a comparison does not tell of a token's.
    write_hash: bytes = field(default=b"", repr=False)
    read_hash: bytes = field(default=b"", repr=False)

    @classmethod
    def load(
        cls,
        tls_cert: str | None,
        tls_key: str | None,
        tls_client_ca: str | None,
        token_file: str | None,
        read_token_file: str | None,
    ) -> "Access":
        write = read_token(token_file, "ZCH_TOKEN")
        read = read_token(read_token_file, "ZCH_READ_TOKEN")
        if read is not None and read == write:
            raise InvalidInput("the read-only token is the same as the full one; make them differ")
        return cls.of(tls_cert, tls_key, tls_client_ca, write, read)

    @classmethod
    def of(
        cls,
        tls_cert: str | None,
        tls_key: str | None,
        tls_client_ca: str | None,
        write: str | None,
        read: str | None = None,
    ) -> "Access":
        pair, mutual, tls = read_key_pair(tls_cert, tls_key), tls_client_ca is not None, None
        if pair is not None:
            clients = None if tls_client_ca is None else read_authorities(tls_client_ca)
            tls = grpc.ssl_server_credentials([pair], clients, require_client_auth=mutual)
        elif mutual:
            raise InvalidInput("--tls-client-ca needs TLS; also give --tls-cert and --tls-key")
        return cls(tls, mutual, _hash(write) if write else b"", _hash(read) if read else b"")

    @property
    def needs_token(self) -> bool:
        return bool(self.write_hash or self.read_hash)

    @property
    def guarded(self) -> bool:
        """Whether it is safe to listen beyond loopback."""
        return self.needs_token or self.mutual

    def admit(self, method: str, metadata: Iterable[tuple[str, Any]]) -> bool:
        """Raises unless the caller may use `method`. True if it may write too."""
        if not self.needs_token:
            return True
        header = next((value for key, value in metadata if key == "authorization"), "")
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized(
                "it requires a token; set ZCH_TOKEN, or pass token= or token_file= (--token-file)"
            )
        given = _hash(token.strip())
        writes, reads = (hmac.compare_digest(given, h) for h in (self.write_hash, self.read_hash))
        if not (writes or reads):
            raise Unauthorized("it does not accept this token; use the one that it started with")
        if not writes and method not in READ_METHODS:
            raise Forbidden(
                f"this token is read-only, and {method.removesuffix('Batch')} needs the full one"
            )
        return writes


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
