"""IDs in JSON and Parquet, whose cells have types."""

from decimal import Decimal

import pyarrow as pa
import pytest
from log_samples import ids_in, parquet, read, text_id

from zch import InvalidInput

JSON = {
    "18446744073709551615": [-1],
    "9007199254740993": [2**53 + 1],
    "17.0": [17],
    "1e3": [1000],
    '"17"': [17],
    '"007"': [text_id("007")],
    '"1|2"': [1, 2],
    '[1, "a|b", null]': [1, text_id("a|b")],
    "[3, null, 4]": [3, 4],
    "[3, 18446744073709551615]": [3, -1],
    "[]": [],
    "null": [],
    "NaN": [],
}


def json_lines(*cells):
    return "".join(f'{{"id": {cell}}}\n' for cell in cells)


def test_json_cells_alone_and_together(tmp_path):
    assert [ids_in(tmp_path, json_lines(cell))[0] for cell in JSON] == list(JSON.values())
    assert ids_in(tmp_path, json_lines(*JSON)) == list(JSON.values())


@pytest.mark.parametrize(
    "cell", ["1.5", "9007199254740992.0", "1.2345678901234568e16", "1.00000000000000001", "1e999"]
)
def test_a_json_float_that_may_not_be_the_id_is_refused(tmp_path, cell):
    with pytest.raises(InvalidInput, match="line 2, column 'id'"):
        ids_in(tmp_path, json_lines("1", cell))


@pytest.mark.parametrize(
    ("values", "kind", "ids"),
    [
        ([2**64 - 1, None], pa.uint64(), [[-1], []]),
        ([-3], pa.int8(), [[-3]]),
        ([2.0**53 - 1, float("nan")], pa.float64(), [[2**53 - 1], []]),
        ([2.0**24 - 1], pa.float32(), [[2**24 - 1]]),
        ([7.0], pa.float16(), [[7]]),
        ([Decimal(2**53 + 1)], pa.decimal128(30, 2), [[2**53 + 1]]),
        ([Decimal(17)], pa.decimal32(5, 1), [[17]]),
        ([1], pa.date32(), [[text_id("1970-01-02")]]),
        (["17", "a", None], pa.dictionary(pa.int8(), pa.string()), [[17], [text_id("a")], []]),
        (["17", " a "], pa.large_string(), [[17], [text_id("a")]]),
        (["17", "a"], pa.string_view(), [[17], [text_id("a")]]),
        ([b"17", b"a"], pa.binary(), [[17], [text_id("a")]]),
        ([[2**64 - 1, None, 2], None, [], [3]], pa.list_(pa.uint64()), [[-1, 2], [], [], [3]]),
        ([[1, 2], [3, 4]], pa.list_(pa.int32(), 2), [[1, 2], [3, 4]]),
        ([None], pa.null(), [[]]),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_a_parquet_type(tmp_path, values, kind, ids):
    assert ids_in(tmp_path, parquet(id=pa.array(values, kind))) == ids


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1.0, 2.0**53], pa.float64()),
        ([1.0, 2.0**24], pa.float32()),
        ([[1.0], [2.0**24]], pa.list_(pa.float32())),
        ([1.0, 1.5], pa.float64()),
        ([1.0, float("inf")], pa.float64()),
    ],
)
def test_a_parquet_float_that_may_not_be_the_id_is_refused(tmp_path, values, kind):
    with pytest.raises(InvalidInput, match="row 2, column 'id'"):
        ids_in(tmp_path, parquet(id=pa.array(values, kind)))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([None, 2**60], pa.timestamp("ms")),
        ([None, [2**60]], pa.list_(pa.timestamp("ms"))),
        ([None, 2**60], pa.duration("s")),
        ([None, 1], pa.timestamp("ms", "No/Where")),
    ],
)
@pytest.mark.parametrize("flags", [{"ids": ("x",)}, {"ids": ("id",), "dense": ("x",)}])
def test_a_time_that_python_cannot_hold_is_refused_with_its_place(tmp_path, values, kind, flags):
    with pytest.raises(InvalidInput, match=r"row 2, column 'x': a .*\[m?s"):
        read(tmp_path, parquet(id=[1, 2], x=pa.array(values, kind)), **flags)
