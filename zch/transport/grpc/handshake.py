"""Finds out whether TLS is why a worker cannot be reached. gRPC says only UNAVAILABLE."""

import socket
import ssl

from zch.transport.grpc.credentials import Credentials


def tls_fault(address: str, credentials: Credentials, seconds: float) -> str | None:
    """Shakes hands as the channel would. None if that works, or the cause may be another."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    try:
        with (
            socket.create_connection((host, int(port)), seconds) as plain,
            _context(credentials).wrap_socket(plain, server_hostname=host) as secured,
        ):
            if credentials.tls is None:
                return "it speaks TLS; pass tls_ca= (--tls-ca)"
            return None if _is_greeted(secured) else _refused(credentials)
    except ssl.SSLCertVerificationError as error:
        return (
            f"its TLS certificate is not trusted ({error.verify_message}); check tls_ca "
            f"(--tls-ca), and that the certificate names {host}"
        )
    except ssl.SSLError as error:
        if credentials.tls is not None and error.reason == "WRONG_VERSION_NUMBER":
            return "it does not speak TLS; start it with --tls-cert, or leave out tls_ca (--tls-ca)"
        return None
    except (OSError, UnicodeError):
        return None


def _context(credentials: Credentials) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if credentials.roots is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context.load_verify_locations(cadata=credentials.roots.decode("ascii", errors="ignore"))
    if credentials.certificate is not None:
        context.load_cert_chain(*credentials.certificate, password="")
    return context


def _is_greeted(secured: ssl.SSLSocket) -> bool:
    """In TLS 1.3 a client hears only after the handshake that its certificate was refused."""
    try:
        return bool(secured.recv(1))
    except (ssl.SSLError, ConnectionError):
        return False


def _refused(credentials: Credentials) -> str:
    if credentials.certificate is None:
        return "it requires a TLS client certificate; pass tls_cert= (--tls-cert) and its key"
    return "it refused this TLS client certificate; use a valid one that its --tls-client-ca signed"
