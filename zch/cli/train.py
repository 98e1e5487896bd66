"""The `zch train` command."""

import contextlib
import json
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from zch.checkpoint.places import location
from zch.cli.common import ByteSize, client_options, with_options
from zch.cli.inspect_text import as_size
from zch.cli.log_options import log_options
from zch.tables import DTYPES
from zch.tools.command import Command
from zch.tools.logs.events import LogSpec
from zch.tools.options import OPTIMIZERS, read_toml
from zch.tools.train.settings import DENSE_OPTIMIZERS, MODELS, Settings
from zch.transport.grpc.credentials import Credentials

_DESCENT = ("optimizer", "lr", "momentum", "weight_decay")
_FROM_SAVE = "the directory of --save"


def _setting(flag: str, text: str, kind: Any) -> Any:
    """With no default of its own, so that one which is not given leaves a file's value alone."""
    default = vars(Settings()).get(flag[2:].replace("-", "_"))
    return click.option(
        flag, type=kind, help=text + (f"  [default: {default}]" * (default is not None))
    )


def _setting_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        _setting("--model", "The dense part.", click.Choice(MODELS, case_sensitive=False)),
        _setting("--dim", "Floats in a row.", int),
        _setting("--epochs", "Passes over the log, those before --resume included.", int),
        _setting("--batch-size", "Rows in a step, over all trainers.", int),
        _setting("--test-share", "The share of the rows that is held out.", float),
        _setting("--seed", "For the split, the order and the initial weights.", int),
        _setting("--capacity", "Room for at least so many IDs per table; the oldest go.", int),
        _setting("--min-count", "An ID gets a row once it has occurred so often.", int),
        _setting("--dtype", "How rows are kept.", click.Choice(DTYPES, case_sensitive=False)),
    ]
    defaults = Settings()
    for prefix, part, names, default in (
        ("--", "the tables", list(OPTIMIZERS), defaults.tables.optimizer),
        ("--dense-", "the dense part", DENSE_OPTIMIZERS, defaults.dense.optimizer),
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
@click.argument("log", type=click.Path())
@log_options
@_setting_options
@click.option("--config", type=click.Path(), help="A TOML file of the settings above.")
@click.option(
    "--compare-hashing", is_flag=True, help="Also train the hashing trick, with as many rows."
)
@click.option("--plot", type=click.Path(), help="Draw the loss and the test AUC to this image.")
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
    log: str,
    log_spec: Callable[[str], LogSpec],
    config: str | None,
    compare_hashing: bool,
    plot: str | None,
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

    LOG is CSV, TSV, Parquet or JSON Lines, gzipped or not. For example:

    \b
    zch train ratings.csv --label rating --positive-from 4 --ids user,movie --compare-hashing
    """
    if (spec := log_spec(log)).label is None:
        raise click.UsageError("name the column to predict with --label")
    if resume == _FROM_SAVE and (resume := save) is None:
        raise click.UsageError("give --resume a checkpoint, or --save one")
    changes = [] if config is None else [(config, read_toml(config))]
    changes.append(("the flags", _changes(flags)))

    from zch.tools.train.placement import Placement  # The other commands need no torch.
    from zch.tools.train.run import Job, run

    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    save_to, resume_from = (None if path is None else location(path) for path in (save, resume))
    placement, image = (
        Placement(world_size, connect, credentials, max_memory, spill),
        None if plot is None else Path(plot),
    )
    with _tidy_on_sigterm():
        report = run(Job(spec, changes, placement, save_to, resume_from, compare_hashing, image))
    if report is not None:
        click.echo(json.dumps(report, indent=2) if as_json else _as_text(report))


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


def _as_text(report: Mapping[str, Any]) -> str:
    hashing = report.get("hashing")
    lines = [
        f"{report['rows']:,} rows, {report['positives'] / report['rows']:.1%} positive: "
        f"{report['train_rows']:,} train {report['model']}, and {report['test_rows']:,} test it",
        "",
    ]
    for name, table in report["tables"].items():
        lines.append(f"table {name}: {table['rows']:,} rows")
        if table.get("hit_rate") is not None:
            lines[-1] += (
                f", {as_size(table['spilled_bytes'])} on disk, hit rate {table['hit_rate']:.1%}"
            )
        if hashing:
            share = hashing["tables"][name]["collision_share"]
            lines[-1] += f"; hashed into as many, {share:.1%} of its IDs would share a row"
    lines += ["", f"{'':<18} test AUC  log loss"]
    for name, result in (("a row per ID", report), ("the hashing trick", hashing)):
        if result:
            lines.append(f"{name:<18} {result['auc']:<9.4f} {result['log_loss']:.4f}")
    return "\n".join([*lines, "", f"step {report['step']:,}, digest {report['digest']}"])
