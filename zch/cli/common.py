"""What the commands share: options."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from zch import checks
from zch.engine.host import SERVE_DTYPES
from zch.errors import InvalidInput
from zch.transport.grpc.credentials import Credentials

F = TypeVar("F", bound=Callable[..., Any])


class ByteSize(click.ParamType):  # type: ignore[type-arg]  # Generic only in newer versions.
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return checks.byte_size(value)
        except InvalidInput as error:
            self.fail(str(error), param, ctx)


def worker_options(world_size_variables: list[str], port_help: str) -> Callable[[F], F]:
    """The options that `zch-server` and `zch serve` have in common."""
    options = [
        _option(
            "--world-size",
            "The number of workers, which divides 768.",
            type=int,
            default=1,
            envvar=world_size_variables,
        ),
        _option("--host", "The address to listen on.", default="127.0.0.1"),
        _option("--port", port_help, type=click.IntRange(0, 65535), default=50051),
        _option(
            "--device",
            "Where the rows live: cpu, cuda:N, or cuda for a GPU by local rank.",
            default="cpu",
        ),
        _option("--backend", "Force native, torch or fbgemm. On a GPU, native has the CPU's bits."),
        _option(
            "--max-memory",
            "The limit on each worker's tables, in bytes or as 8GiB. By default a share of the "
            "cgroup's, the machine's or the GPU's memory.",
            type=ByteSize(),
        ),
        _path_option(
            "--spill",
            "Keep the rows that --max-memory has no room for in this directory; or with the native "
            "backend on a GPU, give `host` to keep them in the host's memory.",
        ),
        _option(
            "--plugin",
            "Import this module, for its zch.optim.Custom optimizers. Repeatable.",
            metavar="MODULE",
            multiple=True,
            envvar=None,
        ),
        _path_option("--checkpoint", "Start from this checkpoint, of any world size."),
        _path_option(
            "--checkpoint-root",
            "A shared directory, under which the worker writes and reads its own files.",
        ),
        _path_option("--journal", "Log each step in this directory, and recover from it."),
        _option(
            "--journal-fsync",
            "Wait for the disk at each step, to survive power loss.",
            is_flag=True,
        ),
        _option(
            "--journal-compact-at",
            "The log's size at which a snapshot replaces it. By default three times the tables'.",
            type=ByteSize(),
        ),
        _path_option("--follow", "Be a read-only replica of this checkpoint, as it changes."),
        _option(
            "--serve-dtype",
            "How a replica stores its rows. By default float32.",
            type=click.Choice(SERVE_DTYPES),
        ),
        _option(
            "--metrics-port",
            "Serve Prometheus metrics on this port. It moves with the rank as --port does.",
            type=click.IntRange(1, 65535),
        ),
        _option(
            "--health-port",
            "Serve health checks and reflection on this port instead, without TLS. It moves with "
            "the rank as --port does.",
            type=click.IntRange(1, 65535),
        ),
        _option(
            "--log-level",
            "The least severe events to log, as JSON lines on stderr.",
            type=click.Choice(["info", "warning", "error"], case_sensitive=False),
            default="warning",
        ),
        _path_option("--tls-cert", "Serve TLS with this PEM certificate chain."),
        _path_option("--tls-key", "The PEM key of --tls-cert."),
        _path_option("--tls-client-ca", "Admit only clients with a certificate from this CA."),
        _path_option("--token-file", "Require the token in this file, in place of ZCH_TOKEN."),
        _path_option("--read-token-file", "A token that only reads, in place of ZCH_READ_TOKEN."),
        _option(
            "--insecure", "Listen beyond loopback with neither token nor mutual TLS.", is_flag=True
        ),
    ]
    return lambda command: with_options(command, options)


def client_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags for reaching workers, and passes `command` one `credentials` for them."""

    @functools.wraps(command)
    def with_credentials(*args: Any, **flags: Any) -> Any:
        quiet_grpc()
        given = {name: flags.pop(name) for name in ("token_file", "tls_ca", "tls_cert", "tls_key")}
        if given["tls_ca"] == "system":
            given["tls_ca"] = True
        return command(*args, credentials=Credentials.load(**given), **flags)

    options = [
        _path_option(
            "--tls-ca", "Use TLS, and trust this PEM file's CA, or `system` for the roots."
        ),
        # ZCH_TLS_CERT and ZCH_TLS_KEY name a worker's own pair.
        _path_option("--tls-cert", "This client's PEM certificate, for mutual TLS.", envvar=None),
        _path_option("--tls-key", "The PEM key of --tls-cert.", envvar=None),
        _path_option("--token-file", "Send the token in this file, in place of ZCH_TOKEN."),
    ]
    return with_options(with_credentials, options)


def network_options(default: tuple[float, float] | None = None) -> Callable[[F], F]:
    gbits, round_trip_ms = default or (None, None)

    def within(least: float, most: float) -> Callable[..., float | None]:
        def check(_: click.Context, flag: click.Parameter, value: float | None) -> float | None:
            if value is not None and not least <= value <= most:  # FloatRange lets NaN pass.
                raise click.BadParameter(f"it must be from {least:g} to {most:,g}")
            return value

        return check

    options = [
        click.option(
            "--gbits",
            type=float,
            default=gbits,
            callback=within(0.01, 100_000),
            help="The bandwidth between trainers and workers, in Gbit/s.",
        ),
        click.option(
            "--round-trip-ms",
            type=float,
            default=round_trip_ms,
            callback=within(0, 1000),
            help="The delay between them, there and back.",
        ),
    ]
    return lambda command: with_options(command, options)


def plain_warnings() -> None:
    """A command's user has no use for the line of code that warned."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"


def quiet_grpc() -> None:
    """It would print a line of its own for every failed handshake. Call this before using it."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


def _option(flag: str, text: str, **settings: Any) -> Any:
    settings.setdefault("envvar", "ZCH_" + flag[2:].upper().replace("-", "_"))
    return click.option(flag, help=text, show_envvar=bool(settings["envvar"]), **settings)


def _path_option(flag: str, text: str, **settings: Any) -> Any:
    return _option(flag, text, type=click.Path(), **settings)


def with_options(command: F, options: Sequence[Callable[[F], F]]) -> F:
    for add in reversed(options):
        command = add(command)
    return command
