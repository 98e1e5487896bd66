"""The `zch train` command."""

import contextlib
import json
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from zch.checkpoint.places import location
from zch.cli.common import ByteSize, client_options, plain_warnings, with_options
from zch.cli.log_options import log_options
from zch.cli.train_text import as_text
from zch.tables import DTYPES
from zch.tools.command import Command
from zch.tools.logs.events import LogSpec
from zch.tools.options import OPTIMIZERS, read_toml
from zch.tools.train.settings import DENSE_OPTIMIZERS, MODELS, Settings, defaults
from zch.transport.grpc.credentials import Credentials

_DESCENT = ("optimizer", "lr", "momentum", "weight_decay")
_FROM_SAVE = "the directory of --save"


def _setting(flag: str, text: str, kind: Any) -> Any:
    """With no default of its own, so that one which is not given leaves a file's value alone."""
    name = flag[2:].replace("-", "_")
    default, to_retrieve = (vars(defaults(has_label)).get(name) for has_label in (True, False))
    if default != to_retrieve:
        default = f"{default}, or {to_retrieve} without --label"
    return click.option(
        flag, type=kind, help=text + (f"  [default: {default}]" * (default is not None))
    )


def _setting_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        _setting("--model", "The dense part.", click.Choice(MODELS, case_sensitive=False)),
        _setting("--dim", "Floats in a row.", int),
        _setting("--epochs", "Passes over the log, those before --resume included.", int),
        _setting("--batch-size", "Rows in a step, over all trainers.", int),
        _setting("--test-share", "With --label: the share of the rows that is held out.", float),
        _setting("--seed", "For the split, the order and the initial weights.", int),
        _setting("--capacity", "Room for at least so many IDs per table; the oldest go.", int),
        _setting("--min-count", "An ID gets a row once it has occurred so often.", int),
        _setting("--dtype", "How rows are kept.", click.Choice(DTYPES, case_sensitive=False)),
        _setting("--negatives", "Without --label: the items that are drawn for a step.", int),
        _setting("--history", "The latest items that sasrec looks at.", int),
        _setting("--dropout", "The share of sasrec's values that a step leaves out.", float),
    ]
    plain = Settings()
    for prefix, part, names, default in (
        ("--", "the tables", list(OPTIMIZERS), plain.tables.optimizer),
        ("--dense-", "the dense part", DENSE_OPTIMIZERS, plain.dense.optimizer),
    ):
        options += [
            _setting(
                f"{prefix}optimizer",
                f"Of {part}.  [default: {default}]",
                click.Choice(names, case_sensitive=False),
            ),
            _setting(f"{prefix}lr", f"Of {part}. By default it suits the optimizer.", float),
            _setting(f"{prefix}momentum", f"Of {part}: SGD's, or Adam's first beta.", float),
            _setting(f"{prefix}weight-decay", f"Of {part}.", float),
        ]
    return with_options(command, options)


@click.command("train", cls=Command)
@click.argument("log", type=click.Path(), nargs=-1, required=True)
@log_options
@_setting_options
@click.option("--config", type=click.Path(), help="A TOML file of the settings above.")
@click.option(
    "--compare-hashing", is_flag=True, help="Also train the hashing trick, with as many rows."
)
@click.option("--plot", type=click.Path(), help="Draw the loss and the test quality to this image.")
@click.option(
    "--export-items",
    type=click.Path(),
    help="Without --label: write the items' vectors to this Parquet file.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--save", type=click.Path(), help="Write a checkpoint here after each epoch.")
@click.option(
    "--resume",
    is_flag=False,
    flag_value=_FROM_SAVE,
    metavar="[CKPT]",
    help="Go on from this checkpoint, or from that of --save.",
)
@click.option("--world-size", type=int, help="Start so many workers. By default there are none.")
@click.option("--connect", metavar="ADDRESSES", help="Use these workers.")
@click.option("--max-memory", type=ByteSize(), help="The limit on each process's tables, as 8GiB.")
@click.option("--spill", type=click.Path(), help="Keep the rows beyond that in this directory.")
@client_options
def train(
    log: tuple[str, ...],
    log_spec: Callable[..., LogSpec],
    config: str | None,
    compare_hashing: bool,
    plot: str | None,
    export_items: str | None,
    as_json: bool,
    save: str | None,
    resume: str | None,
    world_size: int | None,
    connect: str | None,
    max_memory: int | None,
    spill: str | None,
    credentials: Credentials,
    **flags: Any,
) -> None:
    """Train a recommender on LOG, with a row for each ID, and report how good it is.

    LOG is CSV, TSV, Parquet or JSON Lines, compressed or not. It may be several files, a glob or a
    folder of parts. With --label, the model predicts that column. Without it, every row is a
    positive event, and the model retrieves the last of --ids for the first. For example:

    \b
    zch train ratings.csv --label rating --positive-from 4 --ids user,movie --compare-hashing
    zch train purchases/ --ids user,item --time day --model sasrec --export-items items.parquet
    """
    if (spec := log_spec(*log)).label is not None and export_items is not None:
        raise click.UsageError("--export-items writes a retrieval model's items; leave out --label")
    if resume == _FROM_SAVE and (resume := save) is None:
        raise click.UsageError("give --resume a checkpoint, or --save one")
    changes = [] if config is None else [(config, read_toml(config))]
    changes.append(("the flags", _changes(flags)))

    from zch.tools.train.placement import Placement  # The other commands need no torch.
    from zch.tools.train.run import Job, run

    plain_warnings()
    save_to, resume_from = (None if path is None else location(path) for path in (save, resume))
    placement = Placement(world_size, connect, credentials, max_memory, spill)
    image, items = (None if path is None else Path(path) for path in (plot, export_items))
    job = Job(spec, changes, placement, save_to, resume_from, compare_hashing, image, items)
    with _tidy_on_sigterm():
        report = run(job)
    if report is not None:
        click.echo(json.dumps(report, indent=2) if as_json else as_text(report))


@contextlib.contextmanager
def _tidy_on_sigterm() -> Iterator[None]:
    """Schedulers and torchrun end a job so. The parsed log, which may be huge, must not stay."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _changes(flags: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value is not None}
    for part, prefix in (("tables", ""), ("dense", "dense_")):
        given[part] = {
            name: given.pop(prefix + name) for name in _DESCENT if prefix + name in given
        }
    return given
