"""What a cell means as an ID."""

import csv
import io

import pytest
from log_samples import ids_in, signed, text_id

from zch import InvalidInput

INTEGERS = {
    "0": 0,
    "-7": -7,
    " 17 ": 17,
    "17850.0": 17850,
    "17850,00": 17850,
    "17\xa0850": 17850,
    "9007199254740993": 2**53 + 1,
    "9007199254740993.0": 2**53 + 1,
    "18446744073709551615": 2**64 - 1,
    "-9223372036854775808": -(2**63),
}
TEXTS = ["0104257", "007", "85123A", "85123a", "85123E", "12E4", "BANK CHARGES", "Smith, John"]
TEXTS += ["Café", "none", "192.168.100.200", "1.2.3", "٣", "18446744073709551616", "2024-01-31"]
LISTS = {
    "[1, 2]": [1, 2],
    "[1 2]": [1, 2],
    "[]": [],
    "{1,NULL,2}": [1, 2],
    "{}": [],
    "(1, 2)": [1, 2],
    "(7,)": [7],
    "{3F25-04E0}": [text_id("{3F25-04E0}")],
    "[1.0, nan, null]": [1],
    "3| a ||3": [3, text_id("a"), 3],
    "['a,b', \"17\", c d]": [text_id("a,b"), 17, text_id("c d")],
    '["Caf\\u00e9", "\\ud83d\\ude00"]': [text_id("Café"), text_id("😀")],
    '="007"': [text_id("007")],
}
MEANINGS = {cell: [signed(number)] for cell, number in INTEGERS.items()} | LISTS
MEANINGS |= {cell: [text_id(cell)] for cell in TEXTS}
MEANINGS |= {cell: [] for cell in ["", " ", "NULL", "NaN", "NA", "#N/A", "\\N", "None"]}


def column(*cells):
    text = io.StringIO()
    csv.writer(text).writerows([("n", "id"), *enumerate(cells)])
    return text.getvalue()


@pytest.mark.parametrize("cell", MEANINGS)
def test_a_cell_alone(tmp_path, cell):
    assert ids_in(tmp_path, column(cell)) == [MEANINGS[cell]]


def test_cells_mean_the_same_among_others(tmp_path):
    cells = [*MEANINGS, *reversed(MEANINGS)]
    assert ids_in(tmp_path, column(*cells)) == [MEANINGS[cell] for cell in cells]


@pytest.mark.parametrize(
    ("cell", "fix"),
    [
        ("1.23E+17", "lost digits"),
        ("1,23E+17", "lost digits"),
        ("1e+21", "lost digits"),
        ("123.4E+15", "lost digits"),
        ("9007199254740992.0", "too large to hold an ID"),  # What pandas makes of 2^53+1.
        ("123456789012345680.0", "too large to hold an ID"),
        ("12.5", "--text-ids"),
        ("1,2", "--list-separator ','"),
        ("1 2", "--list-separator ' '"),
        ("17,850", "--decimal '.'"),
        ("17.000", "--decimal ','"),
        ("#REF!", "spreadsheet's error"),
        ("[1 2 ... 9]", "shortened"),
        ("[[1], [2]]", "flat list"),
    ],
)
def test_an_ambiguous_cell_is_refused_with_its_place(tmp_path, cell, fix):
    with pytest.raises(InvalidInput) as error:
        ids_in(tmp_path, column("5", "5", cell, cell))
    assert f"log, line 4, column 'id': '{cell}'" in str(error.value)
    assert fix in str(error.value)


@pytest.mark.parametrize(
    ("cell", "flags", "ids"),
    [
        ("1,0", {"list_separator": ","}, [1, 0]),
        ("1 2  3", {"list_separator": " "}, [1, 2, 3]),
        ("auth0|7", {"list_separator": ""}, [text_id("auth0|7")]),
        ("17,850", {"decimal": "."}, [17850]),
        ("17.000", {"decimal": "."}, [17]),
        ("17.000", {"decimal": ","}, [17000]),
        *[(cell, {"text_ids": ("ID",)}, [text_id(cell)]) for cell in ["17", "NA", "1.5", "[a|b]"]],
    ],
)
def test_a_flag_settles_it(tmp_path, cell, flags, ids):
    assert ids_in(tmp_path, column(cell), **flags) == [ids]
