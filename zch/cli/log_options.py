"""The flags that say how to read a log."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from zch.tools.logs.events import LogSpec
from zch.tools.logs.names import folded, positions_of

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "none": ""}


def _names(context: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> Any:
    names = tuple(name.strip() for value in given for name in value.split(","))
    if flag.name == "columns":  # Those that are not read need no name.
        return names or None
    names = tuple(filter(None, names))
    for name in names:
        if names.count(name) > 1:
            raise click.BadParameter(f"it names {name!r} twice")
    return names


def _name(context: click.Context, flag: click.Parameter, given: str | None) -> str | None:
    if given is not None and not given.strip():
        raise click.BadParameter("it needs a column's name")
    return given and given.strip()


def _separator(context: click.Context, flag: click.Parameter, given: str | None) -> str | None:
    if given and set(given) & set('"\r\n'):
        raise click.BadParameter("it cannot be a quote or a line end")
    return given and _SEPARATOR_NAMES.get(given.lower(), given)


def _time_format(context: click.Context, flag: click.Parameter, given: str | None) -> str | None:
    if given not in (None, "day-first", "month-first") and "%" not in str(given):
        raise click.BadParameter("write day-first, month-first or a pattern such as '%d/%m/%Y'")
    return given


def _list_option(flag: str, text: str) -> Any:
    return click.option(flag, multiple=True, metavar="A,B", callback=_names, help=text)


_OPTIONS = [
    _list_option("--ids", "The columns of IDs: integers or text, none or several to a cell."),
    click.option(
        "--label",
        metavar="COLUMN",
        callback=_name,
        help="The column to predict: 0 or 1, true or false, yes or no.",
    ),
    click.option("--positive-from", type=float, help="Labels from this number up are positive."),
    _list_option("--positive", "The events in the label's column that are positive, as buy,cart."),
    _list_option("--dense", "The columns of numbers."),
    click.option(
        "--time", metavar="COLUMN", callback=_name, help="The column of dates or timestamps."
    ),
    _list_option("--columns", "The names of all columns, for a file with no header."),
    click.option(
        "--separator",
        callback=_separator,
        help="What stands between cells, such as ';', tab or space. By default it is detected.",
    ),
    click.option("--no-quotes", is_flag=True, help='Take " as plain text.'),
    click.option("--encoding", help="For a file not in UTF-8, UTF-16 or Windows-1252."),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="The decimal mark, where it is ambiguous."
    ),
    click.option(
        "--list-separator",
        default="|",
        show_default=True,
        callback=_separator,
        help="What stands between the IDs of one cell, or none.",
    ),
    _list_option("--text-ids", "Those of --ids whose cells are each one text, whatever they hold."),
    click.option(
        "--time-format",
        callback=_time_format,
        help="day-first, month-first, or a pattern such as '%d/%m/%Y %H:%M'.",
    ),
]


def log_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags, and passes `command` one `log_spec`, which makes paths a `LogSpec`."""

    @functools.wraps(command)
    def with_log_spec(*args: Any, **flags: Any) -> Any:
        flags["quotes"] = not flags.pop("no_quotes")
        names = {field.name for field in dataclasses.fields(LogSpec)} - {"path", "more_paths"}
        given = {name: flags.pop(name) for name in names}

        def log_spec(path: str, *more: str) -> LogSpec:
            return _checked(LogSpec(Path(path), more_paths=tuple(map(Path, more)), **given))

        return command(*args, log_spec=log_spec, **flags)

    for add in reversed(_OPTIONS):
        with_log_spec = add(with_log_spec)
    return with_log_spec


def _checked(spec: LogSpec) -> LogSpec:
    if not spec.ids:
        raise click.UsageError("name the log's columns of IDs, as in --ids user,item")
    if spec.positive_from is not None and spec.label is None:
        raise click.UsageError("--positive-from needs --label")
    if spec.positive and (spec.label is None or spec.positive_from is not None):
        raise click.UsageError("--positive needs --label, and takes the place of --positive-from")
    if spec.positive_from is not None and not math.isfinite(spec.positive_from):
        raise click.UsageError("--positive-from must be a finite number")
    if spec.label is not None and folded(spec.label) in map(folded, spec.ids + spec.dense):
        raise click.UsageError(
            f"{spec.label!r} is the label, so a model must not see it; "
            "take it out of --ids and --dense"
        )
    if spec.time_format is not None and spec.time is None:
        raise click.UsageError("--time-format needs --time")
    if spec.time is not None and spec.label is not None and folded(spec.time) == folded(spec.label):
        raise click.UsageError(f"{spec.label!r} is the label; give --time the column of times")
    for name in spec.text_ids:
        if not positions_of(name, spec.ids):
            raise click.UsageError(f"--text-ids names {name!r}, which is not among --ids")
    return spec
