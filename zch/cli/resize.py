"""The `zch resize` command."""

import contextlib

import click

from zch.cli.common import client_options
from zch.client import resize as resizing
from zch.core.native import core
from zch.tools.command import Command
from zch.tools.progress import progress_bar
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.transport import GrpcTransport


@click.command("resize", cls=Command)
@click.option("--from", "old", required=True, metavar="ADDRESSES", help="The store's workers.")
@click.option(
    "--to",
    "new",
    required=True,
    metavar="ADDRESSES",
    help="Empty workers of any world size, at addresses that the trainers can reach.",
)
@click.option(
    "--max-pause",
    type=click.FloatRange(0.001, 600),
    default=5.0,
    help="The most seconds for which a step is held. Keep it below the trainers' timeout.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0.001, 1e6),
    default=30.0,
    help="Seconds to wait for a worker.",
)
@client_options
def resize(old: str, new: str, max_pause: float, timeout: float, credentials: Credentials) -> None:
    """Move a running store to new workers. Training goes on, and clients follow by themselves.

    If the command is interrupted, run it again.
    """
    core.keep_freed_memory()
    with (
        contextlib.closing(GrpcTransport(old, timeout, credentials)) as source,
        contextlib.closing(GrpcTransport(new, timeout, credentials)) as target,
        progress_bar("copying") as progress,
    ):
        redirect, rounds, pause = resizing.resize(source, target, max_pause, progress)
    how = f"{rounds} rounds and a pause of {pause:.2f} s" if rounds else "an earlier run"
    click.echo(
        f"the store moved to {','.join(redirect.addresses)} at step {redirect.version.step}, after "
        f"{how}. Stop the old workers once every client has made a call"
    )
