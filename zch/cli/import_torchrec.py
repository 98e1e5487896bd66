"""The `zch import-torchrec` command."""

import click

from zch.tools.command import Command
from zch.tools.options import OPTIMIZERS
from zch.tools.progress import progress_bar


@click.command("import-torchrec", cls=Command)
@click.argument("source", metavar="SRC", type=click.Path())
@click.argument("out", type=click.Path())
@click.option("--world-size", type=int, default=1, help="A divisor of 768.")
@click.option(
    "--table", "names", multiple=True, metavar="NAME", help="Only this table; repeatable."
)
@click.option(
    "--optimizer",
    type=click.Choice(list(OPTIMIZERS)),
    help="For the tables that bring no optimizer state. By default their SGD, or rowwise-adagrad.",
)
@click.option("--lr", type=float, help="By default the saved one, or else the optimizer's own.")
@click.option(
    "--rows-are-ids", is_flag=True, help="Also take the plain tables: their row n is ID n."
)
def import_torchrec(
    source: str,
    out: str,
    world_size: int,
    names: tuple[str, ...],
    optimizer: str | None,
    lr: float | None,
    rows_are_ids: bool,
) -> None:
    """Turn the tables of a TorchRec checkpoint into a zch checkpoint.

    SRC is a file from torch.save, or the directory of a distributed checkpoint. It may hold MCH
    and hash-ZCH tables, and with --rows-are-ids plain ones.
    """
    from zch.torchrec.importing import import_checkpoint  # The other commands need no torch.

    chosen = OPTIMIZERS[optimizer]() if optimizer else None
    with progress_bar("importing") as progress:
        tables = import_checkpoint(
            source, out, world_size, progress, names, chosen, lr, rows_are_ids
        )
    for done in tables:
        repeated = f", {done.repeated:,} further slots of repeated IDs" if done.repeated else ""
        click.echo(
            f"{done.table.name} ({done.saved.kind}, dim {done.table.dim}): {done.ids:,} IDs; left "
            f"out {done.empty:,} empty slots{repeated} and {done.shared:,} shared rows\n"
            f"  {done.state.note}; it trains on with {done.table.optimizer}"
        )
        if done.doubt:
            click.echo(f"  {done.doubt}")
    click.echo(f"{click.format_filename(out)}: world size {world_size}")
