"""From cells to times: a number stays itself, and a date becomes seconds since 1970."""

import functools
import re
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from zch.tools.logs.cells import MISSING, BadCell, Cells, items_of
from zch.tools.logs.number_cells import Doubles, LookAhead, NumberParser, refuse_first

_DAY_FIRST, _MONTH_FIRST = ORDERS = ("day-first", "month-first")
_MONTHS = ["january", "february", "march", "april", "may", "june", "july", "august"]
_MONTHS += ["september", "october", "november", "december"]
_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{8}T")
_PART = r"([0-9]{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{_PART}([-/., ]+){_PART}[-/., ]+{_PART}\.?"
    r"(?:(?:,? +|t|:| at )([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}(?:[.,][0-9]+)?))?"
    r" ?(?:([ap])\.?m\.?)? ?(?:z|utc|gmt)?(?:([-+])([0-9]{2}):?([0-5][0-9])?)?)?"
)
_UNKNOWN = "is not a time; write a number or as in 2024-01-31 18:30, or pass --time-format"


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
            try:
                return _since_1970(datetime.fromisoformat(text))
            except ValueError:
                pass
        match = _match(text)
        # `1.365.029` and `1,365.25` are numbers.
        if not match or re.fullmatch(r"[0-9]+[., ][0-9]{3}[., ][0-9]+", text):
            return None
        try:
            return _since_1970(datetime(*self._day(match, text))) + _time_of_day(match)
        except ValueError as error:
            raise BadCell(
                text, f"is not a time ({error}); mend it, or pass --time-format"
            ) from None

    def _day(self, match: re.Match[str], text: str) -> tuple[int, int, int]:
        first, mark, second, third = match.groups()[:4]
        if first.isalpha():
            month, day, year = first, second, third
        elif len(first) == 4:
            year, month, day = first, second, third
        elif second.isalpha():
            day, month, year = first, second, third
        else:
            # Nobody writes the month first with dots.
            order = self._order or (_DAY_FIRST if "." in mark or first == second else None)
            if order is None:
                raise BadCell(
                    text,
                    "may have the day or the month first, and no other cell tells; "
                    f"pass --time-format {_DAY_FIRST} or --time-format {_MONTH_FIRST}",
                )
            day, month = (first, second) if order == _DAY_FIRST else (second, first)
            year = third
            if int(month) > 12:
                raise ValueError(f"the column is read {order}")
        if len(year) not in (2, 4) or not (year + day).isdigit():
            raise ValueError("it has no year or no day")
        century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
        return century + int(year), _month_number(month), int(day)

    @functools.cached_property
    def _order(self) -> str | None:
        """By the column's first date with a day past the 12th."""
        if self._format:
            return self._format
        for text in self._ahead():
            match = _match(text)
            if match and len(match[1]) <= 2 and (match[1] + match[3]).isdigit():
                day_first, month_first = int(match[1]) > 12, int(match[3]) > 12
                if day_first != month_first:
                    return _DAY_FIRST if day_first else _MONTH_FIRST
        return None


def _match(text: str) -> re.Match[str] | None:
    return _DATE.fullmatch(" ".join(text.lower().split()))


def _since_1970(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _month_number(month: str) -> int:
    if month.isdigit():
        return int(month)
    for number, name in enumerate(_MONTHS, 1):
        if name.startswith(month):
            return number
    raise ValueError(f"{month!r} is no English month")


def _time_of_day(match: re.Match[str]) -> float:
    """In seconds after midnight in UTC."""
    hours, minutes, seconds, half, sign, zone_hours, zone_minutes = match.groups("")[4:]
    hour, minute, second = int(hours or 0), int(minutes or 0), float(seconds.replace(",", ".") or 0)
    if hour > (12 if half else 23) or minute > 59 or second >= 61:
        raise ValueError("no clock shows that")
    if half:
        hour = hour % 12 + (12 if half == "p" else 0)
    zone = (int(zone_hours or 0) * 60 + int(zone_minutes or 0)) * (-1 if sign == "-" else 1)
    return (hour * 60 + minute - zone) * 60 + second
