"""The `zch inspect` and `zch verify` commands."""

import collections
import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

import click

from zch import limits
from zch.checkpoint import reshard
from zch.checkpoint.reader import Checkpoint, open_checkpoint
from zch.cli import find_id, inspect_text, most_counted
from zch.cli.common import client_options
from zch.cli.survey import Survey, skew, survey
from zch.client import reads
from zch.client.session import Session
from zch.core.declarations import to_json
from zch.core.records import StoreState
from zch.errors import ZchError
from zch.tools.command import Command
from zch.tools.progress import progress_bar
from zch.transport.grpc.addresses import is_address
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.transport import GrpcTransport


@click.command("inspect", cls=Command)
@click.argument("target", metavar="CKPT_OR_ADDRESSES")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--no-digest", is_flag=True, help="Skip the digest, for which workers read all rows.")
@click.option(
    "--id",
    "id_",
    type=click.IntRange(-(2**63), 2**64 - 1),
    metavar="N",
    help="Show this ID's bucket, owner and records instead.",
)
@click.option(
    "--top",
    type=click.IntRange(1, limits.MAX_RECORD_IDS),
    metavar="N",
    help="Show each table's N most counted IDs instead.",
)
@click.option("--table", metavar="NAME", help="With --id or --top: only this table.")
@click.option(
    "--timeout",
    type=click.FloatRange(0.001, 1e6),
    default=10.0,
    help="Seconds to wait for a worker.",
)
@client_options
def inspect(
    target: str,
    as_json: bool,
    no_digest: bool,
    id_: int | None,
    top: int | None,
    table: str | None,
    timeout: float,
    credentials: Credentials,
) -> None:
    """Show a checkpoint, or the workers at comma-separated addresses and their store.

    Workers that disagree or do not answer are shown too, and the exit status is then 1.
    """
    if table is not None and id_ is None and top is None:
        raise click.UsageError("--table chooses among an ID's records; give --id too, or --top")
    if id_ is not None and top is not None:
        raise click.UsageError("--id and --top each show something else; give one")
    # Path.exists would raise for a list of addresses that is too long to be a file's name.
    if is_address(target.partition(",")[0].strip()) and not os.path.exists(target):
        with contextlib.closing(GrpcTransport(target, timeout, credentials)) as transport:
            session = Session(transport)
            seen = survey(session)
            if top is not None:
                report = most_counted.in_fleet(session, top, table)
            elif id_ is None:
                report = _of_workers(session, seen, not no_digest)
            else:
                report = {**find_id.in_fleet(seen, id_, table), "problems": seen.problems}
    else:
        with open_checkpoint(target) as checkpoint:
            if top is not None:
                report = most_counted.in_checkpoint(checkpoint, top, table)
            elif id_ is None:
                report = _of_checkpoint(checkpoint, not no_digest)
            else:
                report = find_id.in_checkpoint(checkpoint, id_, table)
    as_text = inspect_text.of_store if id_ is None else inspect_text.of_id
    if top is not None:
        as_text = most_counted.as_text
    click.echo(json.dumps(report, indent=2) if as_json else as_text(report))
    if problems := report.get("problems"):
        raise click.ClickException("\n".join(problems))


@click.command("verify", cls=Command)
@click.argument("checkpoint", type=click.Path())
def verify(checkpoint: str) -> None:
    """Read all of CHECKPOINT, and check it against its checksums."""
    with open_checkpoint(checkpoint) as opened:
        with progress_bar("verifying") as progress:
            reshard.verify(opened, progress)
        name = click.format_filename(checkpoint)
        click.echo(f"{name} is whole: step {opened.state.step}, digest {opened.digest()}")


def _of_checkpoint(checkpoint: Checkpoint, with_digest: bool) -> dict[str, Any]:
    checkpoint.check_sizes()
    rows = {name: size.rows for name, size in checkpoint.sizes().items()}
    digest = checkpoint.digest() if with_digest else None
    return _report(checkpoint.state, checkpoint.manifest.world_size, digest, rows)


def _of_workers(session: Session, seen: Survey, with_digest: bool) -> dict[str, Any]:
    workers, problems = [worker.to_json() for worker in seen.workers], list(seen.problems)
    newest = max(seen.infos, key=lambda info: (info.state is not None, info.version))
    state, digest = newest.state, None
    rows: dict[str, int] = collections.Counter()
    for worker in workers:
        for name, share in worker["tables"].items():
            rows[name] += share["rows"]
    if seen.opened and with_digest and not session.position.on_replicas:
        try:
            state, digest, rows = reads.digest(session)
        except ZchError as error:
            problems.append(str(error))
    report: dict[str, Any] = {
        "step": 0,
        "world_size": newest.world_size,
        "digest": None,
        "tables": {},
    }
    if state is not None:
        report = _report(state, newest.world_size, digest, rows)
    if any(worker.absence for worker in seen.workers):  # Then the rows are not counted here.
        for table in report["tables"].values():
            table["rows"] = None
        report["step"] = state.step if state else None
    return {**report, "workers": workers, "skew": skew(workers), "problems": problems}


def _report(
    state: StoreState, world_size: int, digest: str | None, rows: Mapping[str, int]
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
