"""A log of several blocks: where they end changes nothing."""

import gzip
import tracemalloc

import pytest
from log_samples import parquet, read, text_id

from zch import InvalidInput
from zch.tools.logs.cells import BLOCK_ROWS
from zch.tools.logs.events import LogSpec
from zch.tools.logs.reading import read_log

ROWS = 2 * BLOCK_ROWS + 1


def content_of(form, ids):
    if form == "parquet":
        return parquet(id=ids)
    if form == "json":
        return "".join(f'{{"id": "{each}"}}\n' for each in ids).encode()
    text = "".join(f"{each:>20}\n" for each in ["id", *ids]).encode()
    return gzip.compress(text, 0) if form == "gzip" else text


@pytest.mark.parametrize("form", ["csv", "gzip", "json", "parquet"])
def test_every_row_comes_once_and_progress_reaches_the_end(tmp_path, form):
    path, reports = tmp_path / "log", []
    size = path.write_bytes(content_of(form, list(map(str, range(ROWS)))))
    blocks = list(read_log(LogSpec(path, ("id",)), lambda *report: reports.append(report)))
    assert [each for block in blocks for each in block.ids["id"].values] == list(range(ROWS))
    assert len(blocks) == 3
    assert reports == sorted(reports) and reports[0][0] < size and reports[-1] == (size, size)


@pytest.mark.parametrize(
    ("form", "place"),
    [("csv", f"line {ROWS + 2}"), ("json", f"line {ROWS + 1}"), ("parquet", f"row {ROWS + 1}")],
)
def test_a_late_error_has_its_place(tmp_path, form, place):
    path = tmp_path / "log"
    path.write_bytes(content_of(form, ["1"] * ROWS + ["1.5"]))
    with pytest.raises(InvalidInput, match=f"{place}, column 'id'"):
        list(read_log(LogSpec(path, ("id",))))


def test_the_last_row_can_settle_encoding_decimal_mark_and_date_order(tmp_path):
    text = "id;v;t\n" + "1;1.250;1/2/1970\n" * BLOCK_ROWS + "é;2,5;13/1/1970\n"
    found = read(tmp_path, text.encode("cp1252"), dense=("v",), time="t")
    assert (found["dense"][0], found["times"][0]) == ([1250], 31 * 86400)
    assert found["id"][-1] == [text_id("é")]


def test_long_rows_do_not_fill_memory(tmp_path):
    path, rows = tmp_path / "log", 400
    with gzip.open(path, "wb", 1) as file:
        file.writelines([b"id,note\n", *[b"1," + b"x" * 200_000 + b"\n"] * rows])
    tracemalloc.start()
    try:
        assert sum(map(len, read_log(LogSpec(path, ("id",))))) == rows
        assert tracemalloc.get_traced_memory()[1] < rows * 200_000 * 0.75
    finally:
        tracemalloc.stop()
