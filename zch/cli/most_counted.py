"""`zch inspect --top`: each table's most counted IDs."""

import itertools
from collections.abc import Mapping
from typing import Any

from zch.checkpoint.reader import Checkpoint
from zch.cli.inspect_text import as_grid
from zch.client import records
from zch.client.session import Session
from zch.core.native import Int64s
from zch.core.records import most_counted, top_lines
from zch.tables import Tables, find_table


def in_checkpoint(checkpoint: Checkpoint, most: int, table: str | None) -> dict[str, Any]:
    best = {name: most_counted([], most) for name in _names(checkpoint.state.tables, table)}
    for name, chunks in itertools.groupby(checkpoint.chunks(), lambda chunk: chunk.table):
        if name in best:
            best[name] = top_lines([best[name], most_counted(chunks, most)], most)
    return _report(best)


def in_fleet(session: Session, most: int, table: str | None) -> dict[str, Any]:
    session.open({}, None)
    names = _names(session.schema.tables, table)
    return _report({name: records.top(session, name, most) for name in names})


def _names(tables: Tables, chosen: str | None) -> list[str]:
    return sorted(tables) if chosen is None else [find_table(tables, chosen).name]


def _report(best: Mapping[str, Int64s]) -> dict[str, Any]:
    lines = {name: found.tolist() for name, found in best.items()}
    return {"top": {n: [{"id": i, "count": c} for i, c in own] for n, own in lines.items()}}


def as_text(report: dict[str, Any]) -> str:
    cells = [("table", "id", "count")]
    for name, lines in report["top"].items():
        cells += [(name, str(line["id"]), f"{line['count']:,}") for line in lines]
    return as_grid(cells)
