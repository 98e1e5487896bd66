"""Finds a delimited file's separator and header from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from zch.checks import show
from zch.errors import InvalidInput
from zch.tools.logs.cells import MISSING
from zch.tools.logs.events import LogSpec
from zch.tools.logs.names import folded, position_of, positions_of
from zch.tools.logs.source import MAX_LINE

_SEPARATORS = (",", "\t", ";", "::", "|", "\x01")
STAND_IN = "\0"  # For a separator of several characters, which `csv` lacks. No line has one.
_NUMERIC = re.compile(r"\s*[-+]?\d[\d.,:/ TZ+-]*")


@dataclass(frozen=True)
class Layout:
    separator: str
    names: Sequence[str]
    positions: Sequence[int]  # Of `LogSpec.wanted`.
    lines_to_skip: int
    widths: frozenset[int]  # A row may have empty cells past `names` only at these widths.


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        """Without the empty cells of trailing separators."""
        return max(index + 1 for index, cell in enumerate(self.cells) if cell.strip())

    def names_among(self, wanted: set[str]) -> int:
        """How many of those folded names it has."""
        return len(wanted.intersection(map(folded, self.cells)))


def split_rows(lines: Iterable[str], separator: str, quotes: bool, strict: bool = True) -> Any:
    """A `csv.reader`. It is strict, or else a stray quote would swallow the rows after it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    if len(separator) > 1:
        lines = (line.replace(separator, STAND_IN) for line in lines)
    return csv.reader(
        lines,
        delimiter=separator if len(separator) == 1 else STAND_IN,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


def find_layout(spec: LogSpec, head: list[str]) -> Layout:
    separators: Sequence[str] = _SEPARATORS
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n', head[0], re.IGNORECASE):
        head, separators = ["\n", *head[1:]], [declared[1]]
    if spec.separator:
        separators = [spec.separator]
    readings = {each: list(_filled_rows(head, each, spec.quotes)) for each in separators}
    if not all(readings.values()):
        raise InvalidInput(f"{spec.path} has no rows; check the path")
    if separators is _SEPARATORS and not any(map(_is_table, readings.values())):
        spaced = list(_filled_rows(head, " ", spec.quotes))
        if spaced and _spaces_fit(spec, spaced, readings.values()):
            readings = {" ": spaced}
    if spec.columns is None:
        return _by_header(spec, readings)
    return _by_given_names(spec, spec.columns, readings)


def _filled_rows(head: list[str], separator: str, quotes: bool) -> Iterator[_Row]:
    reader, line = split_rows(head, separator, quotes, strict=False), 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield _Row(line, reader.line_num, cells)
            line = reader.line_num + 1
    except csv.Error:
        return  # Reading the rows will report it, if this is the separator.


def _usual_width(rows: list[_Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _is_table(rows: list[_Row]) -> bool:
    """Whether the first row and most others have the same number of cells, and more than one."""
    return len(rows[0].cells) == _usual_width(rows) > 1


def _spaces_fit(spec: LogSpec, spaced: list[_Row], others: Iterable[list[_Row]]) -> bool:
    """Text has spaces too, so they are the separator only if the columns then come out right."""
    if spec.columns is not None:
        return len(spec.columns) > 1 and _has_columns(spaced, spec.columns)
    wanted = set(map(folded, spec.wanted))

    def names_found(rows: list[_Row]) -> int:
        return max(row.names_among(wanted) for row in rows)

    if found_otherwise := max(map(names_found, others)):
        return names_found(spaced) > found_otherwise
    has_numbers = any(_NUMERIC.fullmatch(cell) for cell in spaced[-1].cells)
    return names_found(spaced) > 0 or (_is_table(spaced) and has_numbers)


def _has_columns(rows: list[_Row], names: Sequence[str]) -> bool:
    return sum(row.width <= len(names) <= len(row.cells) for row in rows) > len(rows) / 2


def _by_header(spec: LogSpec, readings: dict[str, list[_Row]]) -> Layout:
    wanted = set(map(folded, spec.wanted))

    def merit(candidate: tuple[str, _Row]) -> tuple[int, ...]:
        """The first row with the most names, unless it is a title that happens to be one."""
        row = candidate[1]
        return row.names_among(wanted), row.filled > 1, -row.line, row.filled

    best = max(((each, row) for each, rows in readings.items() for row in rows), key=merit)
    separator, header = best
    if not merit(best)[0]:
        separator = max(readings, key=lambda each: _usual_width(readings[each]))
        width = _usual_width(readings[separator])
        full = [row for row in readings[separator] if len(row.cells) == width]
        header = next((row for row in full if row.filled > width / 2), full[0])
        _refuse_as_header(spec, header)
    rows, names = readings[separator], header.cells[: header.width]
    # Names such as `2` are found in rows of data too. A header of numbers is the first row.
    is_data = header is not rows[0] or merit(best)[0] < len(wanted)
    if is_data and all(
        _NUMERIC.fullmatch(cell) for cell in (*spec.wanted, *rows[0].cells[: rows[0].width])
    ):
        _refuse_as_header(spec, rows[0])
    where = f"{spec.path}, line {header.line}"
    positions = [position_of(name, names, where) for name in spec.wanted]
    for row in rows[: rows.index(header)]:
        numbers = any(_NUMERIC.fullmatch(cell) for cell in row.cells)
        if numbers and row.filled >= max(len(names) - 1, min(len(names), 3)):
            raise InvalidInput(
                f"{spec.path}, line {row.line}: this looks like data, but the header is on line "
                f"{header.line}; move the header to the top, or delete what is above it"
            )
    widths = [len(row.cells) for row in rows[rows.index(header) :][:2]]
    if len(set(widths)) == 1:  # Then the last columns are there, though they have no names.
        names = header.cells
    return Layout(separator, names, positions, header.last_line, frozenset(widths))


def _refuse_as_header(spec: LogSpec, row: _Row) -> None:
    where, text = f"{spec.path}, line {row.line}", show(", ".join(row.cells))
    if len(row.cells) == 1 and len(spec.wanted) > 1:
        raise InvalidInput(
            f"{where}: found no separator in {text}; give it with --separator, and if the file "
            "has no header, name its columns with --columns"
        )
    if any(_NUMERIC.fullmatch(cell) for cell in row.cells):
        raise InvalidInput(
            f"{where}: the file seems to have no header, as it starts with {text}; name its "
            f"{len(row.cells)} columns in order with --columns A,B,..."
        )


def _by_given_names(spec: LogSpec, names: Sequence[str], readings: dict[str, list[_Row]]) -> Layout:
    positions = [position_of(name, names, "--columns") for name in spec.wanted]

    def merit(separator: str) -> tuple[bool, int]:
        rows = readings[separator]
        return _has_columns(rows, names), _usual_width(rows)

    separator = max(readings, key=merit)
    rows = readings[separator]
    for index, row in enumerate(rows):
        if list(map(folded, row.cells[: row.width])) == list(map(folded, names)):
            if index == 0 or all(above.filled == 1 < len(names) for above in rows[:index]):
                widths = frozenset(len(each.cells) for each in rows[index : index + 2])
                return Layout(separator, names, positions, row.last_line, widths)
            break
    first = rows[0]
    if _is_header(first, rows[1:], names):
        raise InvalidInput(
            f"{spec.path}, line {first.line}: {show(', '.join(first.cells))} looks like a header, "
            "but --columns gives other names; leave --columns out, and use the header's names"
        )
    return Layout(separator, names, positions, first.line - 1, frozenset([len(first.cells)]))


def _is_header(first: _Row, others: list[_Row], names: Sequence[str]) -> bool:
    """Whether it has no numbers, and either our names or words above a column of numbers."""
    if len(first.cells) < len(names) or any(map(_NUMERIC.fullmatch, first.cells)):
        return False
    if sum(bool(positions_of(name, first.cells)) for name in names) > len(names) / 2:
        return True
    columns = zip(first.cells, *(row.cells for row in others), strict=False)
    return bool(others) and any(
        top.strip() not in MISSING and all(map(_NUMERIC.fullmatch, rest)) for top, *rest in columns
    )
