"""From cells to times: a number stays itself, and a date becomes seconds since 1970."""

import contextlib
import functools
import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any

import numpy as np
import pyarrow as pa
from dateutil import parser

from zch.tools.logs.cells import MISSING, BadCell, Cells, items_of
from zch.tools.logs.number_cells import Doubles, LookAhead, NumberParser, refuse_first

_DAY_FIRST, _MONTH_FIRST = ORDERS = ("day-first", "month-first")
_ISO = re.compile(r"\d{4}-\d\d-\d\d|\d{8}T")
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)\w*\W+)?"
# dateutil guesses at anything, so it gets only what begins with three parts, of which the first or
# the last is a year. In a number, such as `1.365.029`, the second has three digits.
_MIDDLE = r"[-/., ]+(?!\d{3}\b)\w+[-/., ]+"
_DATE = re.compile(rf"(?i){_WEEKDAY}(\d{{4}}{_MIDDLE}\d|\w+{_MIDDLE}(\d\d){{1,2}}(?!\d))")
_DAY_AND_MONTH = re.compile(rf"(?i){_WEEKDAY}(\d\d?)([-/.,\s]+)(\d\d?)[-/.,\s]+\d")
# What dateutil would misread becomes a space: a `T` or a colon between the date and the time; a dot
# that ends a part; and the zone before an offset, whose sign it would turn around.
_BEFORE_TIME = re.compile(rf"(?i)^({_WEEKDAY}\w+[-/., ]+\w+[-/., ]+\d+\.?)[t:](?=\d+:)")
_NOISE = re.compile(r"(?i)(?<=\d)\.(?!\d)|(?:gmt|utc|z)(?=[-+]|$)")
_NO_YEAR = datetime(1, 1, 1)
_UNKNOWN = "is not a time; write a number or as in 2024-01-31 18:30, or pass --time-format"


class _Conventions(parser.parserinfo):
    def weekday(self, name: str) -> int | None:
        """Also `Tues` and `Thurs`."""
        return super().weekday(name[:3])

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """dateutil's own century would move with today's date."""
        return year if century_specified or year > 99 else year + (1900 if year >= 69 else 2000)


_PARSER = parser.parser(_Conventions())


class TimeParser:
    def __init__(self, time_format: str | None, numbers: NumberParser, ahead: LookAhead) -> None:
        self._format, self._numbers, self._ahead = time_format, numbers, ahead
        self._pattern = None if time_format in ORDERS else time_format
        self._has_dates: bool | None = None

    def __call__(self, cells: Cells) -> Doubles:
        if isinstance(cells, pa.Array) and pa.types.is_timestamp(cells.type):
            per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[cells.type.unit]
            times = self._numbers(cells.cast(pa.int64())) / per_second
        else:
            times = self._parse(cells)
        refuse_first(cells, ~np.isfinite(times), "is no time; give the row one, or delete it")
        return times

    def _parse(self, cells: Cells) -> Doubles:
        dates: set[float] = set()

        def time(cell: Any) -> float:
            seconds = self._seconds(cell)
            if seconds is None:
                return self._numbers.number(cell, _UNKNOWN)
            dates.add(seconds)
            return seconds

        if self._pattern and isinstance(cells, pa.Array):
            cells = items_of(cells)  # Or digits alone would pass for a number.
        times = self._numbers(cells, time)
        is_date = np.isin(times, list(dates))
        if self._has_dates is None:
            self._has_dates = bool(is_date[0])
        refuse_first(
            cells,
            (is_date != self._has_dates) & np.isfinite(times) & np.isfinite(times[0]),
            f"cannot be ordered among the {'dates' if self._has_dates else 'numbers'} above it; "
            "write the whole column in one way",
        )
        return times

    def _seconds(self, cell: Any) -> float | None:
        """None if the cell is no date."""
        if cell is not None and self._pattern and str(cell).strip() not in MISSING:
            try:
                return _since_1970(datetime.strptime(str(cell).strip(), self._pattern))
            except (ValueError, re.error) as error:
                raise BadCell(cell, f"does not fit --time-format ({error}); mend either") from None
        if isinstance(cell, bool):
            raise BadCell(cell, _UNKNOWN)
        if not isinstance(cell, str):
            return None
        if _ISO.match(text := cell.strip()):
            with contextlib.suppress(ValueError):  # Most logs have these, and dateutil is slow.
                return _since_1970(datetime.fromisoformat(text))
        if not _DATE.match(text := " ".join(text.split())):
            return None
        day_first = self._is_day_first(text)
        plain = " ".join(_NOISE.sub(" ", _BEFORE_TIME.sub(r"\1 ", text)).split())
        plain, leap_seconds = re.subn(r"(?<=:\d\d):60", ":59", plain)
        try:
            moment = _PARSER.parse(plain, _NO_YEAR, tzinfos=_zone, dayfirst=day_first)
            return None if moment.year == _NO_YEAR.year else _since_1970(moment) + leap_seconds
        except (ValueError, ArithmeticError):
            return None

    def _is_day_first(self, text: str) -> bool:
        if not (match := _DAY_AND_MONTH.match(text)):
            return False
        first, mark, second = match.groups()
        # Nobody writes the month first with dots.
        order = self._order or (_DAY_FIRST if "." in mark or first == second else None)
        if order is None:
            raise BadCell(
                text,
                "may have the day or the month first, and no other cell tells; "
                f"pass --time-format {_DAY_FIRST} or --time-format {_MONTH_FIRST}",
            )
        if int(second if order == _DAY_FIRST else first) > 12:  # dateutil would swap them.
            raise BadCell(
                text, f"is not a time (the column is read {order}); mend it, or pass --time-format"
            )
        return order == _DAY_FIRST

    @functools.cached_property
    def _order(self) -> str | None:
        """By the column's first date with a day past the 12th."""
        if self._format:
            return self._format
        for text in self._ahead():
            if match := _DAY_AND_MONTH.match(text):
                day_first, month_first = int(match[1]) > 12, int(match[3]) > 12
                if day_first != month_first:
                    return _DAY_FIRST if day_first else _MONTH_FIRST
        return None


def _zone(name: str | None, offset: int | None) -> tzinfo:
    """A name such as CST stands for several zones, and dateutil would ask this machine which."""
    if name and offset is None:
        raise ValueError(name)
    return timezone(timedelta(seconds=offset or 0))


def _since_1970(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
