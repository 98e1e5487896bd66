"""However a log was saved, it gives the same events."""

import json
from datetime import datetime

import pyarrow as pa
import pytest
from log_samples import PACKINGS, packed, parquet, read, text_id

from zch.tools.logs.events import LogSpec
from zch.tools.logs.reading import read_log

FLAGS = {"ids": ("user", "item"), "label": "click", "dense": ("price",), "time": "at"}
HEADER = "user,item,click,price,at\n"
BODY = "9007199254740993,Café,1,2.5,1970-01-02\n,7|8,0,-1234.5,1970-01-13\n"
CLEAN = HEADER + BODY
EXPECTED = {
    "user": [[2**53 + 1], []],
    "item": [[text_id("Café")], [7, 8]],
    "labels": [1, 0],
    "dense": [[2.5], [-1234.5]],
    "times": [86400, 12 * 86400],
}
OBJECTS = [
    {"user": 2**53 + 1, "item": "Café", "click": True, "price": 2.5, "at": "1970-01-02"},
    {"Item": [7.0, "8"], "at": "1970-01-13T01:00+01:00", "click": 0, "price": "-1234.5"},
]
JSON_LINES = "\n\n".join(map(json.dumps, OBJECTS))
PARQUET = parquet(
    User=pa.array([2**53 + 1, None], pa.uint64()),
    item=[["Café"], ["7", "8"]],
    click=[True, False],
    price=pa.array([2.5, -1234.5], pa.float32()),
    at=pa.array([datetime(1970, 1, 2), datetime(1970, 1, 13)], pa.timestamp("ns")),
)
GERMAN = (
    "User;Item;Click;Price;At\r\n9007199254740993;Café;WAHR;2,5;02.01.1970\r\n"
    ";7|8;FALSCH;-1.234,50 €;13.01.1970\r\n"
)
FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "colons": CLEAN.replace(",", "::"),
    "pipes": CLEAN.replace("7|8", '"7|8"').replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "declared separator": "sep=~\n" + CLEAN.replace(",", "~"),
    "German Excel": GERMAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    "DOS end mark": CLEAN + "\x1a",
    **{name: CLEAN.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"]},
    "title": "Clicks by user, item and day\nExported,2024-01-31\n\n" + CLEAN,
    "padded title": "user,,,,\n,,,,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "header spelling": " USER ,Item,cLick,\xa0Price,A t\n" + BODY,
    "commented header": "# " + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators on rows": HEADER + BODY.replace("\n", ",\n"),
    "trailing separator on the header": HEADER.replace("\n", ",\n") + BODY,
    "unnamed last column": HEADER.replace("\n", ",\n") + BODY.replace("\n", ",x\n"),
    "quoted line ends": HEADER.replace("\n", ",note\n") + BODY.replace("\n", ',"a\n\nb,c"\n'),
    "joined files": "".join(f"\ufeff{HEADER}{row}\n" for row in BODY.splitlines()),
    "JSON Lines": JSON_LINES,
    "JSON Lines from PowerShell": JSON_LINES.replace("\n", "\r\n").encode("utf-16"),
    "Parquet": PARQUET,
    "Parquet of text and dates": parquet(
        user=["9007199254740993", ""],
        item=["Café", "[7, 8]"],
        click=["yes", "no"],
        price=["2.5", "-1234.5"],
        at=pa.array([1, 12], pa.date32()),
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("packing", [None, *PACKINGS])
def test_a_form_gives_the_clean_result(tmp_path, form, packing):
    content = FORMS[form]
    content = content.encode() if isinstance(content, str) else content
    assert read(tmp_path, packed(content, packing), **FLAGS) == EXPECTED


def test_the_name_of_a_file_says_nothing_of_its_compression(tmp_path):
    (path := tmp_path / "unpacked.csv.gz").write_text(CLEAN)
    assert sum(map(len, read_log(LogSpec(path, ("user",))))) == len(EXPECTED["user"])


@pytest.mark.parametrize("content", [BODY, BODY.replace(",", "::"), CLEAN, "Title\n" + CLEAN])
def test_columns_can_be_named_from_outside(tmp_path, content):
    names = ("user", "item", "click", "price", "at")
    assert read(tmp_path, content, columns=names, **FLAGS) == EXPECTED


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (CLEAN.replace(",", "<>"), {"separator": "<>"}),
        (CLEAN.encode("mac-roman"), {"encoding": "mac-roman"}),
        (HEADER.replace("\n", ",note\n") + BODY.replace("\n", ',"a\n'), {"quotes": False}),
    ],
)
def test_a_flag_reads_what_cannot_be_detected(tmp_path, content, flags):
    assert read(tmp_path, content, **flags, **FLAGS) == EXPECTED


def test_a_cell_that_spells_a_column_is_not_the_header(tmp_path):
    assert read(tmp_path, ",id,kind\n0,5,id\n1,6,x\n")["id"] == [[5], [6]]


def test_a_repeated_header_is_skipped_in_any_letter_case(tmp_path):
    assert read(tmp_path, "Id,b\n1,x\nID,B\n2,x\nid,b\n3,x\n")["id"] == [[1], [2], [3]]


def test_a_quoted_cell_may_run_over_lines_among_tabs(tmp_path):
    assert read(tmp_path, 'id\tb\n1\t"two\nlines"\n2\tx\n')["id"] == [[1], [2]]
