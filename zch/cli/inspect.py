"""The `zch inspect` and `zch verify` commands."""

import contextlib
import json
import os
from typing import Any

import click

from zch.checkpoint import reshard
from zch.checkpoint.reader import open_checkpoint
from zch.cli.common import progress_bar
from zch.command import Command
from zch.records import StoreState
from zch.rpc.addresses import is_address
from zch.store import reads
from zch.store.fleet import Fleet
from zch.tables import to_json


@click.command("inspect", cls=Command)
@click.argument("target", metavar="CKPT_OR_ADDRESSES")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--timeout",
    type=click.FloatRange(0.001, 1e6),
    default=10.0,
    help="Seconds to wait for a worker.",
)
def inspect(target: str, as_json: bool, timeout: float) -> None:
    """Show a checkpoint, or the store of the workers at comma-separated addresses."""
    # Path.exists would raise for a list of addresses that is too long to be a file's name.
    if is_address(target.partition(",")[0].strip()) and not os.path.exists(target):
        report = _of_workers(target, timeout)
    else:
        report = _of_checkpoint(target)
    click.echo(json.dumps(report, indent=2) if as_json else _as_text(report))


@click.command("verify", cls=Command)
@click.argument("checkpoint", type=click.Path())
def verify(checkpoint: str) -> None:
    """Read all of CHECKPOINT, and check it against its checksums."""
    with open_checkpoint(checkpoint) as opened:
        with progress_bar("verifying") as progress:
            reshard.verify(opened, progress)
        name = click.format_filename(checkpoint)
        click.echo(f"{name} is whole: step {opened.state.step}, digest {opened.digest()}")


def _of_checkpoint(path: str) -> dict[str, Any]:
    with open_checkpoint(path) as checkpoint:
        checkpoint.check_sizes()
        rows = {name: size.rows for name, size in checkpoint.sizes().items()}
        return _report(checkpoint.state, checkpoint.manifest.world_size, checkpoint.digest(), rows)


def _of_workers(addresses: str, timeout: float) -> dict[str, Any]:
    with contextlib.closing(Fleet.dial(addresses, timeout)) as fleet:
        # To open empty workers would fix their seed before the trainer has chosen it.
        if all(info.state is None for info in fleet.describe()):
            return {"step": 0, "world_size": len(fleet.shards), "digest": None, "tables": {}}
        fleet.open({}, None)
        state, digest, rows = reads.digest(fleet)
        return _report(state, len(fleet.shards), digest, rows)


def _report(
    state: StoreState, world_size: int, digest: str, rows: dict[str, int]
) -> dict[str, Any]:
    return {
        "step": state.step,
        "clock": state.clock,
        "seed": state.seed,
        "world_size": world_size,
        "digest": digest,
        "tables": {
            name: {**to_json(state.tables[name]), "rows": rows.get(name, 0)}
            for name in sorted(state.tables)
        },
    }


def _as_text(report: dict[str, Any]) -> str:
    facts = {key: value for key, value in report.items() if key != "tables" and value is not None}
    lines = [f"{key.replace('_', ' '):<12}{value}" for key, value in facts.items()]
    cells = [("table", "rows", "dim", "capacity", "optimizer")]
    for name, table in report["tables"].items():
        capacity = f"{table['capacity']:,}" if table["capacity"] else "-"
        kind = table["optimizer"]["kind"]
        cells.append((name, f"{table['rows']:,}", str(table["dim"]), capacity, kind))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    grid = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([*lines, "", *(grid if report["tables"] else ["no tables yet"])])
