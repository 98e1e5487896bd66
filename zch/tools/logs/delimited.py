"""CSV and its kin. The standard library splits them: Arrow's reader cannot tell a row's line."""

import csv
import itertools
import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from zch.checks import show
from zch.errors import InvalidInput
from zch.tools.logs.cells import BLOCK_CHARACTERS, BLOCK_ROWS, Block
from zch.tools.logs.events import LogSpec
from zch.tools.logs.layout import STAND_IN, Layout, find_layout, split_rows
from zch.tools.logs.names import folded
from zch.tools.logs.source import Source

_TOTAL = re.compile(
    r"((grand |sub)?totals?|sum|(gesamt)?summe|gesamt(ergebnis)?|totaal|totale) ?:?", re.IGNORECASE
)


def delimited_blocks(
    spec: LogSpec, source: Source, head: list[str], rest: Iterator[str]
) -> Iterator[Block]:
    layout = find_layout(spec, head)
    rows = _data_rows(spec, layout, itertools.chain(head[layout.lines_to_skip :], rest))
    while True:
        # One flat list of strings: a list per row would keep the garbage collector busy.
        flat: list[str] = []
        places = []
        limit = source.characters_read + BLOCK_CHARACTERS
        for line, row in itertools.islice(rows, BLOCK_ROWS):
            flat += row
            places.append(line)
            if source.characters_read > limit:
                break
        if not places:
            return
        cells = {}
        for name, position in zip(spec.wanted, layout.positions, strict=True):
            cells[name] = pa.array(flat[position :: len(layout.names)], pa.string())
            if len(layout.separator) > 1:
                cells[name] = pc.replace_substring(cells[name], STAND_IN, layout.separator)
        yield Block(cells, places, source.bytes_read(), separator=layout.separator)


def _data_rows(
    spec: LogSpec, layout: Layout, lines: Iterator[str]
) -> Iterator[tuple[int, list[str]]]:
    """Each row with its first line. A row is held back until it is known not to be the footer."""
    reader = split_rows(lines, layout.separator, spec.quotes)
    width, header = len(layout.names), list(map(folded, layout.names))
    spellings = {*header, *(name.lower() for name in layout.names)}  # Folding each row is slow.
    offset = following = layout.lines_to_skip + 1
    held = None
    try:
        for row in reader:
            line, following = following, offset + reader.line_num
            if len(row) != width or not row[0].strip() or row[0].lower() in spellings:
                names = list(map(folded, row[:width])) if "".join(row).strip() else header
                if names == header:
                    continue  # Empty, or the header again where files were joined.
                if spec.columns is None and sorted(names) == sorted(header):
                    raise InvalidInput(
                        f"{spec.path}, line {line}: the header comes again with its columns in "
                        "another order; give all rows the same order"
                    )
                if len(row) != width:
                    row = _fitted(spec, layout, line, row)
            if following > line + 1:
                _refuse_swallowed_rows(spec, layout, line, row)
            if held:
                yield held
            held = line, row
    except csv.Error as error:
        raise InvalidInput(
            f"{spec.path}, line {following}: a quoted cell does not end properly ({error}); "
            'close it and write each " inside it twice, or pass --no-quotes if " is plain text'
        ) from None
    if held:
        _refuse_footer(spec, *held)
        yield held


def _fitted(spec: LogSpec, layout: Layout, line: int, row: list[str]) -> list[str]:
    width = len(layout.names)
    may_trail = len(row) in layout.widths or layout.separator == " "
    if len(row) > width and may_trail and not "".join(row[width:]).strip():
        return row[:width]
    if spec.columns is not None and len(row) in layout.widths and len(row) > 1:
        fix = "give --columns a name for each, also for those that are not used"
    elif len(row) == 1:
        fix = "delete the line if it is a title or a note, or else pass --separator"
    elif len(row) < width:
        fix = f"column {show(layout.names[len(row)])} is lacking; complete or delete the line"
    else:
        fix = f"put quotes around a cell that contains {layout.separator!r}"
    raise InvalidInput(
        f"{spec.path}, line {line}: {show(layout.separator.join(row))} has {len(row)} "
        f"{'cell' if len(row) == 1 else 'cells'}, but "
        f"{'the header' if spec.columns is None else '--columns'} names {width}; {fix}"
    )


def _refuse_swallowed_rows(spec: LogSpec, layout: Layout, line: int, row: list[str]) -> None:
    """Two stray quotes make one cell of all the rows between them."""
    if layout.separator in (",", ";") or len(row) == 1:
        return  # Prose has these too, and programs that separate by them quote properly.
    mark = layout.separator if len(layout.separator) == 1 else STAND_IN
    lines = [text for text in mark.join(row).split("\n") if text.strip()]
    if len(lines) > 1 and all(text.count(mark) == len(row) - 1 for text in lines):
        raise InvalidInput(
            f"{spec.path}, line {line}: a quoted cell runs over {len(lines)} lines that each look "
            'like a row; pass --no-quotes if " is plain text'
        )


def _refuse_footer(spec: LogSpec, line: int, row: list[str]) -> None:
    first, *others = (cell.strip() for cell in row if cell.strip())
    is_note = len(row) > 2 and not others and row[0].strip() and " " in first
    if is_note or _TOTAL.fullmatch(first):
        raise InvalidInput(
            f"{spec.path}, line {line}: {show(first)} looks like a total or a note below the rows; "
            "delete the line, or move it up if it is an event"
        )
