"""The `zch-server` command."""

import importlib
import os
import signal
import sys
from typing import Any

import click

from zch import checks, optional
from zch.cli.common import quiet_grpc, worker_options
from zch.core.routing import BUCKETS, check_world_size
from zch.errors import InvalidInput
from zch.serving import logs
from zch.serving.access import Access
from zch.tools.command import Command, at_end_of_input
from zch_server import resources
from zch_server.worker import Settings, run

_ACCESS_FLAGS = ("tls_cert", "tls_key", "tls_client_ca", "token_file", "read_token_file")


class _WorkerCommand(Command):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            if not ctx.params["launched"]:
                raise
            # All workers may fail alike, and their launcher shows one message.
            click.echo(" ".join(error.message.splitlines()))
            ctx.exit(1)


@click.command("zch-server", cls=_WorkerCommand)
@click.option(
    "--rank",
    type=int,
    envvar=["ZCH_RANK", "RANK"],
    show_envvar=True,
    help="This worker's rank; required unless the world size is 1.",
)
@worker_options(
    world_size_variables=["ZCH_WORLD_SIZE", "WORLD_SIZE"],
    port_help="The port, or 0 for any free one. Under torchrun, LOCAL_RANK is added to it.",
)
@click.option("--launched", is_flag=True, hidden=True)
def main(
    rank: int | None,
    world_size: int,
    host: str,
    port: int,
    metrics_port: int | None,
    health_port: int | None,
    device: str,
    backend: str | None,
    max_memory: int | None,
    log_level: str,
    insecure: bool,
    launched: bool,
    plugin: tuple[str, ...],
    **flags: Any,
) -> None:
    """Serve one shard of a store over gRPC."""
    # Until the server takes the signal over, there is nothing to finish.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # Raised while Python is exiting already, that SystemExit would be printed as a traceback.
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    if launched:
        at_end_of_input(lambda: os.kill(os.getpid(), signal.SIGTERM))
    check_world_size(world_size)
    if rank is None and world_size > 1:
        raise click.UsageError(f"give this worker's --rank, from 0 to {world_size - 1}")
    rank = checks.integer(f"at world size {world_size}, --rank", rank or 0, 0, world_size - 1)
    quiet_grpc()
    logs.configure(rank, log_level)
    access = Access.load(**{name: flags.pop(name) for name in _ACCESS_FLAGS})
    for module in plugin:
        _import_plugin(module)

    if launched:
        local_rank, neighbours = rank, world_size
    else:
        local_rank = _variable("LOCAL_RANK", 0, BUCKETS - 1)
        neighbours = _variable("LOCAL_WORLD_SIZE", 1, BUCKETS)
    source = click.get_current_context().get_parameter_source("rank")
    # torchrun gives every worker the same flags.
    if source != click.core.ParameterSource.COMMANDLINE and "ZCH_RANK" not in os.environ:
        port = port and port + local_rank
        metrics_port = metrics_port and metrics_port + local_rank
        health_port = health_port and health_port + local_rank
    device, sharers = resources.place(device, local_rank, neighbours, spread=launched)
    max_memory = max_memory or resources.default_max_memory(device, sharers)
    on_host = resources.default_max_memory("cpu", sharers) // 4
    settings = Settings(
        rank=rank,
        world_size=world_size,
        host=host,
        port=port,
        metrics_port=metrics_port,
        health_port=health_port,
        device=device,
        backend=backend,
        max_memory=max_memory,
        host_budget=min(max_memory, on_host),
        access=access,
        insecure=insecure,
        **flags,
    )
    run(settings)


def _import_plugin(module: str) -> None:
    """The one way in which a user's code enters a worker."""
    try:
        importlib.import_module(module)
    except Exception as error:  # Whatever its own code raises.
        raise InvalidInput(
            f"cannot import --plugin {module} ({optional.causes(error)}). Give a module's name, as "
            "for import, and install it or put its directory on PYTHONPATH"
        ) from error


def _variable(name: str, least: int, most: int) -> int:
    text = os.environ.get(name) or str(least)
    return checks.integer(name, int(text) if text.isdecimal() else text, least, most)
