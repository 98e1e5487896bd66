"""Labels, dense values and times."""

import math
import re
from datetime import UTC, datetime

import pytest
from log_samples import read

from zch import InvalidInput

FLAGS = {"labels": {"label": "v"}, "dense": {"dense": ("v",)}, "times": {"time": "v"}}
MOMENT = datetime(2024, 1, 31, 18, 30, tzinfo=UTC).timestamp()
DAY = 86400


def values(folder, kind, cells, separator=";", **flags):
    rows = "".join(f'1{separator}"{cell}"\n' for cell in cells)
    found = read(folder, f"id{separator}v\n{rows}", **FLAGS[kind], **flags)[kind]
    return [row[0] for row in found] if kind == "dense" else found


@pytest.mark.parametrize(
    ("kind", "cells", "flags", "expected"),
    [
        ("labels", ["1", "0", "1.0", "TRUE", "false", " Yes", "no"], {}, [1, 0, 1, 1, 0, 1, 0]),
        ("labels", ["3,5", "4", "4,5", "-1"], {"positive_from": 4}, [0, 1, 1, 0]),
        ("dense", ["1e3", "", "NA", "-.5", "+2"], {}, [1000, math.nan, math.nan, -0.5, 2]),
        ("dense", ["1.250", "1,250", "2,5"], {}, [1250, 1.25, 2.5]),
        ("dense", ["1.250", "1,250", "0.125"], {}, [1.25, 1250, 0.125]),
        ("dense", ["1.250"], {"separator": ","}, [1.25]),
        ("dense", ["1.250"], {"decimal": ","}, [1250]),
        ("dense", ["$1,234.50", "(2)", "50%", "1 000", "1'000"], {}, [1234.5, -2, 0.5, 1e3, 1e3]),
        ("dense", ["3.5-", "\u22122", "\uff11\uff0e\uff15"], {}, [-3.5, -2, 1.5]),
        ("times", ["1365029107", "1.365.029", "2,5"], {}, [1365029107, 1365029, 2.5]),
        ("times", ["1/2/1970", "1/13/1970"], {}, [DAY, 12 * DAY]),
        ("times", ["1/2/1970", "13/1/1970"], {}, [31 * DAY, 12 * DAY]),
        ("times", ["1/2/1970"], {"time_format": "month-first"}, [DAY]),
        ("times", ["31/12/69", "1/1/68"], {}, [-DAY, 35794 * DAY]),
        ("times", ["1970-01-01T23:59:60Z"], {}, [DAY]),
        ("times", ["01.02.1970"], {}, [31 * DAY]),
        ("times", ["1/1/70 12:00 AM", "1/1/70 12:00 PM"], {}, [0, DAY / 2]),
        ("times", ["02011970"], {"time_format": "%d%m%Y"}, [DAY]),
    ],
)
def test_a_column(tmp_path, kind, cells, flags, expected):
    assert values(tmp_path, kind, cells, **flags) == pytest.approx(expected, abs=0, nan_ok=True)


def test_spellings_of_one_moment(tmp_path):
    cells = ["2024-01-31 18:30", "2024-01-31T20:30:00+02:00", "2024-01-31 18:30:00.000 UTC"]
    cells += ["2024/1/31 18:30", "1/31/24 6:30 PM", "31-Jan-24 18:30", "31/Jan/2024:13:30:00 -0500"]
    cells += ["Wednesday, January 31, 2024 6:30 pm", "Wed, 31 Jan 2024 18:30:00 GMT"]
    cells += [
        "Wed Jan 31 2024 19:30:00 GMT+0100",
        "Jan. 31st, 2024 at 6:30 p.m.",
        "2024. 1. 31. 18:30",
    ]
    assert values(tmp_path, "times", cells) == [MOMENT] * len(cells)


@pytest.mark.parametrize(
    ("kind", "cells", "flags", "fix"),
    [
        ("labels", ["1", "5"], {}, "--positive-from"),
        ("labels", ["1", "maybe"], {}, "yes or no"),
        ("labels", ["1", ""], {}, "give the row one"),
        ("labels", ["1", "NaN"], {"positive_from": 4}, "give the row one"),
        ("labels", ["1", "yes"], {"positive_from": 4}, "leave --positive-from out"),
        ("dense", ["1", "3 kg"], {}, "not a number"),
        ("dense", ["1", "1e39"], {}, "float32"),
        ("dense", ["1", "1,250"], {}, "1250 with --decimal '.' and 1.25 with --decimal ','"),
        ("dense", ["1", "1.250"], {}, "--decimal"),
        ("dense", ["1.5", "2,5"], {}, "decimal mark"),
        ("times", ["1", ""], {}, "give the row one"),
        ("times", ["1", "soon"], {}, "--time-format"),
        ("times", ["1/1/2024", "01/02/2024"], {}, "--time-format day-first"),
        ("times", ["13/1/2024", "1/13/2024"], {}, "read day-first"),
        ("times", ["2024-01-31", "2024-02-30"], {}, "not a time"),
        ("times", ["2024-01-31", "Jan 31 2024 18:30 CST"], {}, "not a time"),
        ("times", ["2024-01-31", "Jan 31 18:30"], {}, "not a time"),
        ("times", ["2024-01-31", "18:30 01/02/2024"], {"time_format": "day-first"}, "not a time"),
        ("times", ["2024-01-31", "31/01/202"], {}, "not a time"),
        ("times", ["2024-01-31", "1.2.3"], {}, "not a time"),
        ("times", ["2024-01-31", "45322"], {}, "among the dates"),
    ],
)
def test_a_refusal(tmp_path, kind, cells, flags, fix):
    with pytest.raises(InvalidInput, match=f"line 3, column 'v': .*{re.escape(fix)}"):
        values(tmp_path, kind, cells, **flags)
