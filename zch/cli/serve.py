"""The `zch serve` command."""

import contextlib
import os
import signal
import time
from typing import Any

import click

from zch.cli.common import worker_options
from zch.errors import Unavailable
from zch.serving.launch import local_workers
from zch.tools.command import Command
from zch.transport.grpc.credentials import read_token


@click.command("serve", cls=Command)
@worker_options(
    world_size_variables=["ZCH_WORLD_SIZE"],
    port_help="The first of the workers' consecutive ports, or 0 for any free ones.",
)
def serve(
    world_size: int,
    port: int,
    metrics_port: int | None,
    health_port: int | None,
    checkpoint: str | None,
    plugin: tuple[str, ...],
    **shared: Any,
) -> None:
    """Run all workers of a store on this machine, until Ctrl-C or SIGTERM."""
    for number in (signal.SIGINT, signal.SIGTERM):  # A shell's `&` starts us with SIGINT ignored.
        signal.signal(number, signal.default_int_handler)
    # Read here, once: the file may be a pipe that the workers do not have.
    for name in ("token", "read_token"):
        variable = f"ZCH_{name.upper()}"
        os.environ[variable] = read_token(shared.pop(f"{name}_file"), variable) or ""
        os.environ.pop(f"{variable}_FILE", None)
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in shared.items()
        if value is not None and value is not False
    ]
    flags += [f"--plugin={module}" for module in plugin]
    lasting = shared["journal"] or shared["follow"]
    with (
        contextlib.suppress(KeyboardInterrupt),
        local_workers(
            world_size,
            port=port,
            metrics_port=metrics_port,
            health_port=health_port,
            checkpoint=checkpoint,
            flags=flags,
        ) as workers,
    ):
        click.echo(f"serving on {','.join(workers.addresses)}")
        while True:
            for rank, process in enumerate(workers.processes):
                if (status := process.poll()) is not None:
                    raise Unavailable(
                        f"worker {rank} ended with status {status}, so the others were stopped; "
                        f"start again with {'the same flags' if lasting else '--checkpoint'}"
                    )
            time.sleep(0.2)
