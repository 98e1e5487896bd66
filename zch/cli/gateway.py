"""The `zch gateway` command."""

from collections.abc import Callable
from typing import Any

import click

from zch import checks
from zch.cli.common import F, client_options
from zch.errors import InvalidInput
from zch.serving import logs
from zch.serving.access import Access
from zch.serving.gateway.server import run
from zch.serving.gateway.upstream import Upstream
from zch.serving.listening import is_loopback
from zch.tools.command import Command
from zch.transport.grpc.credentials import Credentials, read_token


def _option(flag: str, text: str, **settings: Any) -> Callable[[F], F]:
    """Its variable has a prefix of its own, so that a gateway can share a worker's environment."""
    name = flag.removeprefix("--").removeprefix("serve-").upper().replace("-", "_")
    return click.option(flag, help=text, envvar=f"ZCH_GATEWAY_{name}", show_envvar=True, **settings)


@click.command("gateway", cls=Command)
@click.argument("addresses", envvar="ZCH_GATEWAY_ADDRESSES")
@_option("--host", "The address to listen on.", default="127.0.0.1")
@_option("--port", "The port, or 0 for any free one.", type=click.IntRange(0, 65535), default=50050)
@_option(
    "--health-port",
    "Serve health checks and reflection on this port instead, without TLS.",
    type=click.IntRange(1, 65535),
)
@_option("--timeout", "The seconds for which a call waits for a worker.", default=10.0)
@_option(
    "--log-level",
    "The least severe events to log, as JSON lines on stderr.",
    type=click.Choice(["info", "warning", "error"], case_sensitive=False),
    default="warning",
)
@_option("--serve-tls-cert", "Serve TLS with this PEM certificate chain.", type=click.Path())
@_option("--serve-tls-key", "The PEM key of --serve-tls-cert.", type=click.Path())
@_option(
    "--serve-tls-client-ca",
    "Admit only callers with a certificate from this CA.",
    type=click.Path(),
)
@_option(
    "--serve-token-file",
    "Require the token in this file of callers, in place of ZCH_GATEWAY_TOKEN.",
    type=click.Path(),
)
@_option("--insecure", "Listen beyond loopback with neither token nor mutual TLS.", is_flag=True)
@client_options
def gateway(
    addresses: str,
    host: str,
    port: int,
    health_port: int | None,
    timeout: float,
    log_level: str,
    insecure: bool,
    credentials: Credentials,
    **secrets: str | None,
) -> None:
    """Answer lookups, plain or pooled, for any ID of the store at ADDRESSES.

    ADDRESSES is every worker's host:port, with commas. The --serve-* options guard the gateway.
    --tls-* and --token-file are for reaching the workers.
    """
    logs.configure(None, log_level)
    timeout = checks.real("--timeout", timeout, low=0.001, below=10**6)
    access = _access(**secrets)
    if not (is_loopback(host) or access.guarded or insecure):
        raise InvalidInput(
            f"anyone who can reach {host} could read every row. Set ZCH_GATEWAY_TOKEN or "
            "--serve-token-file, or require mutual TLS with --serve-tls-client-ca, or pass "
            "--insecure"
        )
    run(Upstream(addresses, timeout, credentials), host, port, access, health_port)


def _access(
    serve_tls_cert: str | None,
    serve_tls_key: str | None,
    serve_tls_client_ca: str | None,
    serve_token_file: str | None,
) -> Access:
    tls = (serve_tls_cert, serve_tls_key, serve_tls_client_ca)
    if any(path is not None for path in tls) and None in tls[:2]:
        raise InvalidInput("to serve TLS, give both --serve-tls-cert and --serve-tls-key")
    return Access.of(*tls, read_token(serve_token_file, "ZCH_GATEWAY_TOKEN"))
