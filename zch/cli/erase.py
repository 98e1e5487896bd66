"""The `zch erase` command."""

from typing import TextIO

import click
import numpy as np

from zch.checkpoint import erase as erasing
from zch.checks import show
from zch.core.ids import hash_text
from zch.core.native import Int64s
from zch.errors import InvalidInput
from zch.tools.command import Command


@click.command("erase", cls=Command)
@click.argument("checkpoint", type=click.Path())
@click.option("--table", metavar="NAME", required=True, help="The table that has the IDs.")
@click.option(
    "--ids-file",
    type=click.File(encoding="utf-8-sig"),
    required=True,
    help="One ID a line, in UTF-8; - reads them from the standard input.",
)
@click.option("--text-ids", is_flag=True, help="The lines are text, as given to zch.ids_of.")
def erase(checkpoint: str, table: str, ids_file: TextIO, text_ids: bool) -> None:
    """Rewrite CHECKPOINT, its deltas and all its kept saves without some IDs.

    If the command is interrupted, each checkpoint is either the old one or the new; run it again.
    """
    ids = _read_ids(ids_file, text_ids)
    unseen = set(ids.tolist())
    for directory, rows, pending, found in erasing.erase(checkpoint, table, ids):
        unseen -= found
        name = click.format_filename(str(directory))
        click.echo(f"{name}: removed {rows:,} rows and {pending:,} pending counts")
    if unseen:
        hint = "; spaces and quotes on a line are part of its ID" if text_ids else ""
        click.echo(f"{len(unseen):,} of the IDs had no record in any of these checkpoints{hint}.")
    click.echo(f"No file of it now holds a record of those {ids.size:,} IDs in table {table!r}.")


def _read_ids(file: TextIO, as_text: bool) -> Int64s:
    try:
        lines = [(n, line.rstrip("\n")) for n, line in enumerate(file, start=1) if line.strip()]
    except UnicodeDecodeError:
        raise InvalidInput(f"{file.name} is not UTF-8; save it in that encoding") from None
    for number, line in lines:
        if "\0" in line or "\ufeff" in line:  # As text it would hash, to an ID that no one has.
            raise InvalidInput(
                f"{file.name}, line {number} has a NUL or a byte-order mark; save it as UTF-8"
            )
    if not lines:
        raise InvalidInput(f"{file.name} has no IDs; give it one on each line")
    ids = [hash_text(line) if as_text else _integer(file, number, line) for number, line in lines]
    return np.unique(np.array(ids, np.uint64).view(np.int64))


def _integer(file: TextIO, number: int, line: str) -> int:
    try:
        if -(2**63) <= (value := int(line)) < 2**64:
            return value % 2**64
    except ValueError:
        pass
    raise InvalidInput(
        f"{file.name}, line {number}: {show(line)} is no 64-bit integer. Remove a header; for IDs "
        "that are text, give --text-ids"
    )
