"""The `zch bench` command."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from zch import limits
from zch.checkpoint.files import naming
from zch.cli.common import network_options
from zch.cli.log_options import log_options
from zch.core.routing import check_world_size
from zch.engine.placement import BACKENDS, place
from zch.errors import ZchError
from zch.tools.bench import chart, report
from zch.tools.bench.catalog import CASES
from zch.tools.bench.runs import Run, plan
from zch.tools.bench.settings import POOLINGS
from zch.tools.command import Command
from zch.tools.logs.events import LogSpec
from zch.tools.logs.reading import read_log
from zch.tools.options import OPTIMIZERS
from zch.tools.train.settings import LABEL_MODELS

# Of the flags for reading a log, those for other columns than its IDs.
_NOT_FOR_IDS = ("label", "positive", "positive_from", "dense", "time", "time_format", "decimal")
_FOR_IDS = ("ids", "columns", "separator", "no_quotes", "encoding", "list_separator", "text_ids")
_MOST_POOLINGS = 64

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _list_option(flag: str, text: str, kind: Callable[..., Any], unique: bool = True) -> _Decorator:
    def values(context: click.Context, option: click.Parameter, given: str | None) -> Any:
        if given is None:
            return None
        found = [kind(part.strip(), option, context) for part in given.split(",")]
        return tuple(dict.fromkeys(found) if unique else found)

    return click.option(flag, metavar="A,B", callback=values, help=text)


def _poolings(text: str, *where: Any) -> tuple[str, ...]:
    if text.isdecimal():
        return ("sum",) * click.IntRange(1, _MOST_POOLINGS)(text, *where)
    return tuple(click.Choice(POOLINGS)(part, *where) for part in text.split("+"))


def _count(flag: str, text: str, most: int, least: int = 1) -> _Decorator:
    return click.option(flag, type=click.IntRange(least, most), metavar="N", help=text)


def _output(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise click.BadParameter(f"{path} is no file in a directory that exists")
    return path


def _case_names(by_default: bool) -> str:
    return ", ".join(name for name, case in CASES.items() if case.by_default == by_default)


@click.command(
    "bench",
    cls=Command,
    epilog=f"The default cases are: {_case_names(True)}. The others are: {_case_names(False)}.",
)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)), metavar="[CASES]...")
@_count("--tables", "The number of tables.", limits.MAX_TABLES)
@_count("--rows", "Live IDs, over all tables.", 2**31 - 1, least=100)
@_count("--dim", "Floats in a row.", limits.MAX_DIM)
@_list_option("--batch-sizes", "IDs in a batch, over all tables.", click.IntRange(1, 2**24))
@_list_option("--pooling-factors", "IDs in a bag, by table.", click.IntRange(1), unique=False)
@_list_option(
    "--poolings",
    "By table, its pooled features: sum, mean, sum+mean, or a number of sums.",
    _poolings,
    unique=False,
)
@_list_option(
    "--distributions", "Of the IDs: uniform, zipf, log.", click.Choice(["uniform", "zipf", "log"])
)
@click.option("--log", type=click.Path(), help="Replay the --ids of this log.")
@click.option("--optimizer", type=click.Choice(list(OPTIMIZERS)), help="Of the tables.")
@click.option("--lr", type=float, help="By default that of zch train.")
@click.option("--momentum", type=float, help="SGD's, or Adam's first beta.")
@click.option("--weight-decay", type=float, help="Of the tables.")
@_list_option(
    "--models", f"Those of zch train: {', '.join(LABEL_MODELS)}.", click.Choice(LABEL_MODELS)
)
@click.option("--backend", type=click.Choice(BACKENDS), help="Of zch's rows.")
@click.option("--device", help="Where the rows live: cpu or cuda:N.")
@_count("--threads", "Of each process.", 1024)
@click.option("--world-size", type=int, metavar="N", help="Shards, or workers.")
@_count("--trainers", "Processes that share each batch.", limits.MAX_TRAINERS)
@_count("--rounds", "Timed turns of each side.", 10**4)
@_count("--seconds", "Of the soak.", 10**7)
@network_options()
@click.option(
    "--json",
    "json_file",
    type=click.Path(path_type=Path),
    callback=_output,
    help="Write the results, hardware, versions and options here.",
)
@click.option(
    "--chart",
    "image",
    type=click.Path(path_type=Path),
    callback=_output,
    help="Draw the ratios to this PNG or SVG file.",
)
@log_options
def bench(
    cases: tuple[str, ...],
    json_file: Path | None,
    image: Path | None,
    log_spec: Callable[[str], LogSpec],
    **flags: Any,
) -> None:
    """Time zch beside its peers, in turns, and print the ratios.

    Without CASES, it runs the default ones. Each case has its own settings; an option replaces
    them in every case that takes it. For example:

    \b
    zch bench train bag --dim 128 --batch-sizes 4096,65536 --chart ratios.png
    """
    runs, notices = plan(cases, _given(flags, log_spec))
    if image is not None:
        chart.check_can_draw(image, runs)
    for notice in notices:
        click.echo(f"Note: {notice}", err=True)
    outcomes = [_outcome(run) for run in runs]
    click.echo(report.as_markdown(outcomes))
    if json_file is not None:
        with naming(json_file, "write"):
            json_file.write_text(json.dumps(report.as_json(outcomes, notices), indent=2) + "\n")
    if image is not None and any(run.case.gives_ratios for run, results, _ in outcomes if results):
        chart.draw(image, outcomes)
    if failures := [f"case {run.name}: {error}" for run, _, error in outcomes if error]:
        raise click.ClickException("\n".join(failures))


for _option in bench.params:
    if isinstance(_option, click.Option) and _option.name in _NOT_FOR_IDS:
        _option.hidden = True


def _given(flags: dict[str, Any], log_spec: Callable[[str], LogSpec]) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value is not None}
    source = click.get_current_context().get_parameter_source
    for name in _NOT_FOR_IDS if "log" in given else _NOT_FOR_IDS + _FOR_IDS:
        if source(name) != click.core.ParameterSource.DEFAULT:
            why = "needs --log" if name in _FOR_IDS else "is of no use: only a log's IDs are read"
            raise click.UsageError(f"--{name.replace('_', '-')} {why}")
    if "log" in given:
        given["log"] = log_spec(given["log"])
        next(read_log(given["log"]))  # A bad file is refused before any case runs.
        given.setdefault("distributions", ("log",))
    if ("log" in given) != ("log" in given.get("distributions", ())):
        raise click.UsageError("--log and the distribution log go together; give both or neither")
    if "world_size" in given:
        check_world_size(given["world_size"])
    place(given.get("device", "cpu"), given.get("backend"))
    return given


def _outcome(run: Run) -> report.Outcome:
    """One case's failure must not cost the results of the others."""
    click.echo(f"{run.name}: ", nl=False, err=True)
    began = time.monotonic()
    try:
        outcome = report.Outcome(run, run.measure_afresh())
    except ZchError as error:
        outcome = report.Outcome(run, error=str(error))
    click.echo("failed" if outcome.error else f"{time.monotonic() - began:.0f} s", err=True)
    return outcome
