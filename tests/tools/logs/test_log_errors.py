"""A file that cannot be read whole is refused, with the place and the fix."""

import re

import pytest
from log_samples import PACKINGS, packed, parquet, read

from zch import InvalidInput
from zch.tools.logs.events import LogSpec
from zch.tools.logs.reading import read_log

NAMED = {"columns": ("id", "b")}
REFUSALS = [
    ("", {}, "is empty"),
    (",,\n", {}, "has no rows"),
    ("id,b\n\n", {}, "has no rows"),
    ("idd,b\n1,2\n", {}, "line 1: there is no column 'id'; did you mean 'idd'?"),
    ("Title\nx;y\n1;2\n", {}, "line 2: there is no column 'id'; the columns are 'x', 'y'"),
    ("id,b,id\n1,2,3\n", {}, "line 1: columns 1 and 3 are both called 'id'"),
    ("1::2\n3::4\n", {}, "no header*its 2 columns in order with --columns"),
    ("id~b\n1~2\n", {"dense": ("b",)}, "--separator"),
    ("1~2\n", NAMED, "line 1*--separator"),
    ("user,item\n1,2\n", NAMED, "line 1*looks like a header"),
    ("b,id\nx,y\n", NAMED, "line 1*looks like a header"),
    ("1,2,3\n", NAMED, "line 1*has 3 cells, but --columns names 2; give --columns a name for each"),
    ("id,b\n1,2\nB,ID\n3,4\n", {}, "line 3: the header comes again*another order"),
    ('id\tb\n1\t"tv\n2\tx\n3\t12"\n', {}, "line 2: a quoted cell runs over 3 lines*--no-quotes"),
    ("1,2\n", {"columns": ("a", "b")}, "--columns: there is no column 'id'"),
    ("1,2\nid,b\n3,4\n", {}, "line 1: this looks like data"),
    ("id,b,c\n1,2,3\n4,5\n", {}, "line 3*column 'c' is lacking"),
    ("id,b\n1,2\n3,4,5\n", {}, "line 3*put quotes"),
    ("id,b,c\n1,2,3\n4,5,6,\n", {}, "line 3*put quotes"),
    ('id,b\n1,2\n3,"x\n4,y\n', {}, "line 3: a quoted cell*--no-quotes"),
    ('id,b\n1,"x\n2,"y"\n', {}, "line 2: a quoted cell"),
    ('T\r\n\r\nid,b\r\n1,"x\r\ny"\r\n\r\n1.5,z\r\n', {}, "line 7, column 'id': '1.5'"),
    ("id,b\n1,2\nTotal,2\n\n", {}, "line 3: 'Total'*delete the line"),
    ("id,b,c\n1,2,3\nSource: our shop,,\n", {}, "line 3: 'Source: our shop'*delete the line"),
    (b"id\n1\na\x81\n", {}, "line 3*--encoding"),
    (b"id\n\xe9\n", {"encoding": "utf-8"}, "line 2: it is not text in utf-8"),
    ("id\n1\n2".encode("utf-16")[:-1], {}, "line 3: it is not text in utf-16"),
    ("id\n1\n", {"encoding": "klingon"}, "--encoding klingon is unknown"),
    (b"PK\x03\x04rest", {}, "save the sheet as CSV"),
    (parquet(id=[1])[:-5], {}, "cut-off or damaged Parquet"),
    (parquet(ident=[1]), {}, "there is no column 'id'"),
    (parquet(id=[1]), NAMED, "leave --columns out"),
    ('{"id": 1}\n\n{"id": 2', {}, "line 3*not a JSON object"),
    ('// log\n{"id": 1}\n{"id": 2}', {}, "line 1*not a JSON object"),
    ("id\n1\n2\0\n3\n", {}, "line 3: it has a NUL byte"),
    ('[{"id": 1}]', {}, "line 1*jq -c '.[]'"),
    ('{"id": 1, "id": 2}', {}, "line 1*both called 'id'"),
    ('{"a": 1}\n{"idd": 2}', {}, "did you mean 'idd'?"),
    ('{"id": 1}\n{"id": {"a": 1}}', {}, "line 2, column 'id'*is no ID"),
]


@pytest.mark.parametrize(("content", "flags", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_a_refusal(tmp_path, content, flags, message):
    with pytest.raises(InvalidInput, match=".*".join(map(re.escape, message.split("*")))):
        read(tmp_path, content, **flags)


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "No such file"), (".", "has no files of a log")]
)
def test_a_path_that_is_no_file(tmp_path, name, message):
    with pytest.raises(InvalidInput, match=message):
        next(read_log(LogSpec(tmp_path / name, ("id",))))


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_damaged_compressed_file(tmp_path, packing):
    content = packed("".join(f"{each}\n" for each in ["id", *range(9999)]).encode(), packing)
    for damaged in (content[:-9], content[:12] + b"\xff" * 99 + content[111:]):
        with pytest.raises(InvalidInput, match="cut-off or damaged compressed file"):
            read(tmp_path, damaged)


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_damaged_stream_among_joined_ones(tmp_path, packing):
    rows = "".join(f"{each * 7919**3 % 10**12}\n" for each in range(9999)).encode()
    first, later = packed(b"id\n" + rows, packing), packed(rows, packing)
    assert len(read(tmp_path, first + later)["id"]) == 2 * 9999
    with pytest.raises(InvalidInput, match="cut-off or damaged compressed file"):
        read(tmp_path, first + b"?" + later[1:] + later)
