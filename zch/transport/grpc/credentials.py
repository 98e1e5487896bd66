"""Tokens and certificates, read and checked. No message here quotes a secret."""

import codecs
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from zch.errors import InvalidInput

FilePath = str | os.PathLike[str]

_MAX_FILE_BYTES = 2**22
# What gRPC can carry in a header, well within its 8 KiB for all of them.
_TOKEN = re.compile(r"[ -~]{1,4096}")
# How PKCS #8 begins, in base64, for those two algorithms.
_EDWARDS_KEY = re.compile(rb"PRIVATE KEY-----\s+(MC4CAQAwBQYDK2Vw|MEcCAQAwBQYDK2Vx)")


@dataclass(frozen=True)
class Credentials:
    """What a client shows to workers. With no `tls`, it speaks plain text."""

    token: str | None = field(default=None, repr=False)
    tls: grpc.ChannelCredentials | None = None
    # What `tls` was made of, to explain a failed handshake.
    roots: bytes | None = field(default=None, repr=False)
    certificate: tuple[FilePath, FilePath] | None = None

    @classmethod
    def load(
        cls,
        token: str | None = None,
        token_file: FilePath | None = None,
        tls_ca: FilePath | bool | None = None,
        tls_cert: FilePath | None = None,
        tls_key: FilePath | None = None,
    ) -> "Credentials":
        if token is not None and token_file is not None:
            raise InvalidInput("give a token or a token file, not both")
        if token is None:
            token = read_token(token_file, "ZCH_TOKEN")
        else:
            token = _checked_token(token, "token=")
        key, chain = read_key_pair(tls_cert, tls_key) or (None, None)
        if tls_ca is None or tls_ca is False:
            if key:
                raise InvalidInput("a client certificate needs TLS; also give tls_ca (--tls-ca)")
            return cls(token)
        roots = _system_roots() if tls_ca is True else read_authorities(tls_ca)
        files = (tls_cert, tls_key) if tls_cert and tls_key else None
        return cls(token, grpc.ssl_channel_credentials(roots, key, chain), roots, files)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()


def read_token(path: FilePath | None, variable: str) -> str | None:
    """From the file if one is named, and else from the variable, where empty means none."""
    if path is None:
        return _checked_token(os.environ.get(variable, ""), variable)
    # The path is not shown, as it may be a token in the wrong argument.
    data = _read(path, "the token file")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>`.
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    token = _checked_token(text, f"the token in {path}")
    if token is None:  # Or a secret that failed to mount would leave a worker open.
        raise InvalidInput(f"the token file {path} is empty; put a token in it")
    return token


def read_key_pair(cert: FilePath | None, key: FilePath | None) -> tuple[bytes, bytes] | None:
    """(key, chain), checked here because gRPC would only log what is wrong with them."""
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise InvalidInput("give both tls_cert and tls_key (--tls-cert, --tls-key), or neither")
    pair = _read(key, _named("TLS key", key)), _read(cert, _named("TLS certificate", cert))
    try:
        # Without a password, an encrypted key would prompt on the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, key, password="")
    except OSError:
        raise InvalidInput(
            f"{cert} and {key} must be a PEM certificate and its own unencrypted key"
        ) from None
    if _EDWARDS_KEY.search(pair[0]):  # gRPC would accept it, and then fail every handshake.
        raise InvalidInput(f"gRPC cannot use the Ed25519 or Ed448 key in {key}; use RSA or ECDSA")
    return pair


def read_authorities(path: FilePath) -> bytes:
    data = _read(path, _named("CA file", path))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(
            cadata=data.decode("ascii", errors="ignore")
        )
    except (OSError, ValueError):
        raise InvalidInput(f"the CA file {path} must hold PEM certificates") from None
    return data


def _system_roots() -> bytes | None:
    """None, where the system has no bundle, selects the one that comes with gRPC."""
    bundle = ssl.get_default_verify_paths().cafile
    return Path(bundle).read_bytes() if bundle else None


def _checked_token(text: object, source: str) -> str | None:
    if isinstance(text, str) and not text.strip():
        return None
    if not isinstance(text, str) or not _TOKEN.fullmatch(text.strip()):
        raise InvalidInput(f"{source} must be one line of at most 4,096 printable ASCII characters")
    return text.strip()


def _named(what: str, path: object) -> str:
    """A key's content may be given by mistake for its path."""
    # PEM has dashes, and even a short key in base64 is longer than this.
    is_path = isinstance(path, str | os.PathLike) and "-----" not in str(path)
    is_path = is_path and len(str(path)) < 160
    return f"the {what} {path}" if is_path else f"the {what}"


def _read(path: FilePath, what: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_MAX_FILE_BYTES)
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", "that is no path")
        raise InvalidInput(f"cannot read {what}: {reason}; check its path") from None
