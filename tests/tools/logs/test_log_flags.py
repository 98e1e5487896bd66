"""From flags to a `LogSpec`."""

import subprocess
import sys
from pathlib import Path

import click
import pytest

from zch.cli.log_options import log_options
from zch.tools.logs.events import LogSpec


@click.command()
@log_options
def command(log_spec):
    return log_spec("log")


def spec_of(*flags):
    return command.main(list(flags), standalone_mode=False)


def test_the_defaults_are_those_of_the_spec():
    assert spec_of("--ids", "a") == LogSpec(Path("log"), ("a",))


def test_lists_take_commas_and_repeats_and_separators_take_names():
    spec = spec_of("--ids=a, b c", "--ids=d", "--columns=a,,d", "--separator=tab", "--no-quotes")
    assert (spec.ids, spec.columns) == (("a", "b c", "d"), ("a", "", "d"))
    assert (spec.separator, spec.quotes) == ("\t", False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label y", "--ids user,item"),
        ("--ids a,a", "twice"),
        ("--ids a --positive-from 4", "needs --label"),
        ("--ids a --label y --positive-from nan", "finite"),
        ("--ids a --label y --dense Y", "is the label"),
        ("--ids a --text-ids b", "not among --ids"),
        ("--ids a --time-format DD/MM", "day-first"),
        ("--ids a --time-format day-first", "needs --time"),
        ("--ids a --label y --time Y", "is the label"),
    ],
)
def test_a_usage_error(flags, message):
    with pytest.raises(click.UsageError, match=message):
        spec_of(*flags.split())


def test_without_pyarrow_the_flags_load_and_reading_names_the_extra():
    script = """
import sys
sys.modules["pyarrow"] = sys.modules["torch"] = None
from zch.cli.log_options import LogSpec
from zch.tools.logs.reading import read_log
next(read_log(LogSpec("log", ("a",))))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "InvalidInput" in run.stderr and "zch[train]" in run.stderr.splitlines()[-1]
