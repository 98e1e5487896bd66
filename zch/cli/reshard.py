"""The `zch-reshard` command."""

import click

from zch.checkpoint.reshard import reshard
from zch.core.native import core
from zch.tools.command import Command
from zch.tools.progress import progress_bar


@click.command("zch-reshard", cls=Command)
@click.argument("checkpoint", type=click.Path())
@click.option("--to-world-size", type=int, required=True, help="A divisor of 768.")
@click.option("--out", type=click.Path(), help="Write here, instead of in place.")
def main(checkpoint: str, to_world_size: int, out: str | None) -> None:
    """Rewrite CHECKPOINT with one file per worker of another world size.

    No record changes. If the command is interrupted, the checkpoint stays as it was.
    """
    core.keep_freed_memory()
    with progress_bar("resharding") as progress:
        manifest = reshard(checkpoint, to_world_size, out, progress)
    name = click.format_filename(out or checkpoint)
    click.echo(f"{name}: world size {manifest.world_size}, step {manifest.state.step}")
