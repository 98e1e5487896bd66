"""Logs in several files, with events for labels, with spaces, and in other formats."""

import gzip
import json
import pickle
import sqlite3
import struct
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import zch
from zch.cli.main import main
from zch.tools.logs.events import LogSpec
from zch.tools.logs.reading import read_log


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


def read(path, ids=("user",), **flags):
    blocks = list(read_log(LogSpec(path, ids, **flags)))
    columns = (
        [b.ids[ids[0]].values for b in blocks],
        [b.labels for b in blocks],
        [b.times for b in blocks],
    )
    return [np.concatenate(parts).tolist() for parts in columns]


def test_a_folder_a_glob_and_several_files_are_one_log(write, tmp_path):
    write("log/b.csv", "item,user\n9,3\n")
    write("log/a.csv.gz", gzip.compress(b"user,item\n1,9\n2,9\n"))
    write("log/c/empty.csv", "")
    write("log/c/only header.csv", "user,item\n")
    pq.write_table(pa.table({"user": [4]}), tmp_path / "log/c/part.parquet")
    for litter in ("_SUCCESS", ".b.csv.crc", "_temporary/0/a.csv"):
        write(f"log/{litter}", "user\n666\n")
    assert read("log")[0] == read("log/*")[0] == [1, 2, 3, 4]
    assert read("log/b.csv", more_paths=("log/a.csv.gz", "log/b.csv"))[0] == [1, 2, 3]
    assert read(write("odd[1].csv", "user\n7\n"))[0] == [7]
    with pytest.raises(zch.InvalidInput, match="has no files of a log"):
        read("log/*.json")


def test_folders_give_the_columns_that_files_lack(write):
    write("log/day=2024-01-02/event=buy%20now/p.csv", "user\n1\n")
    write("log/day=2024-01-03/event=view/p.csv", "user,day\n2,1970-01-02\n")
    assert read("log", time="day", label="event", positive=("buy now",)) == [
        [1, 2],
        [1, 0],
        [1704153600, 86400],
    ]


def test_a_later_file_settles_a_date_and_an_error_names_its_own(write):
    write("log/a.csv", "user,day\n1,02/01/1970\n")
    write("log/b.csv", "user,day\n2,13/01/1970\n")
    assert read("log", time="day")[2] == [86400, 12 * 86400]
    write("log/c.csv", "user,day\n1.5,13/01/1970\n")
    with pytest.raises(zch.InvalidInput, match=r"c\.csv, line 2, column 'user'"):
        read("log", time="day")


def test_plan_and_train_take_parts(write):
    for day in range(2):
        rows = [
            f"{n % 8},{n % 10},{'buy' if n % 3 else 'view'}" for n in range(30 * day, 30 * day + 30)
        ]
        write(f"days/{day}.csv", "\n".join(["user,item,event", *rows]))

    def invoke(*arguments):
        return CliRunner().invoke(main, [*arguments, "--json"])

    planned = json.loads(invoke("plan", "days", "--ids=user,item", "--memory=8GB").stdout)
    assert [table["rows"] for table in planned["tables"].values()] == [8, 10]
    assert "if it holds a log's parts" in invoke("plan", "days", "--memory=8GB").output
    flags = "--ids=user,item", "--label=event", "--positive=buy"
    trained = json.loads(invoke("train", "days/0.csv", "days/1.csv", *flags).stdout)
    assert (trained["rows"], trained["positives"]) == (60, 40)


def test_events_as_labels(write):
    log = write("log.csv", "user,event\n1,view\n2, Buy\n3,\uff43art\n4,4.0\n5,None\n")
    assert read(log, label="event", positive=("buy", "cart", "4"))[1] == [0, 1, 1, 1, 0]
    with pytest.warns(RuntimeWarning, match="--positive names 'byu', which no row"):
        read(log, label="event", positive=("byu", "cart"))
    with pytest.raises(zch.InvalidInput, match="or --positive for events"):
        read(log, label="event")
    with pytest.raises(zch.InvalidInput, match="line 3, column 'event': an empty cell is no event"):
        read(write("gap.csv", "user,event\n1,buy\n2,\n"), label="event", positive=("buy",))


def test_what_lies_beside_the_parts_is_not_read_as_rows(write):
    write("log/a.csv", "1,2\n")
    write("log/_temporary/0/a.csv", "3,4\n")
    for glob in ("log/**", "log/**/*.csv"):
        assert read(glob, columns=("user", "item"))[0] == [1]
    assert read("log/_temporary/*/*.csv", columns=("user", "item"))[0] == [3]
    write("log/a.csv.md5", "d41d8cd9  a.csv\n")
    with pytest.raises(zch.InvalidInput, match=r"a\.csv\.md5 has spaces between its cells"):
        read("log", columns=("user", "item"))


def test_lists_of_hashes_are_noticed(write):
    log = write("log", "user,x\nB00KX9A1 B0C7TT12,1\n9A00ZZ1Q B0C7TT12 0A1B2C3D,2\n")
    with pytest.warns(RuntimeWarning, match="--list-separator space"):
        read(log)


def test_rows_that_resemble_other_layouts(write):
    assert read(write("a", "1\tmovie:us:5\n2\tmovie:uk:7\n"), columns=("user", "x"))[0] == [1, 2]
    assert read(write("b", "user item\n1   2\n 10 3 \n"))[0] == [1, 10]
    with pytest.raises(zch.InvalidInput, match="has 3 cells, but --columns names 2"):
        read(write("c", "1,2024-01-01 10:00,7\n2,2024-01-01 11:00,8\n"), columns=("user", "x"))


def test_spaces_separate_only_where_nothing_else_does(write):
    assert read(write("a", "6 106 0\n4  108 1\n"), columns=("user", "item", "x"))[0] == [6, 4]
    assert read(write("b", "item user\n106 6\n108 4\n"))[0] == [6, 4]
    texts = zch.ids_of(["BANK CHARGES", "GIFT CARD"]).tolist()
    assert read(write("c", "user report\nuser\nBANK CHARGES\nGIFT CARD\n"))[0] == texts
    assert read(write("d", "BANK CHARGES,1\nGIFT CARD,2\n"), columns=("user", "x"))[0] == texts
    with pytest.raises(zch.InvalidInput, match=r"no header.* its 3 columns"):
        read("a", ids=("user", "item"))


def test_numbers_as_names(write):
    assert read(write("a", "0,1,2\n5,6,7\n"), ids=("1", "2"))[0] == [6]
    with pytest.raises(zch.InvalidInput, match="line 1: the file seems to have no header"):
        read(write("b", "0\t8\t106\n1\t3\t109\n"), ids=("2", "3"), label="1")


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["N1 N2 N3", "N2 N3", "N1"], "space"),
        (["sku-1;sku-22", "sku-3;sku-1"], "';'"),
        (["Action,Drama", "Drama,War,Action", "Action,War"], "','"),
        (["red blue", "red", "blue", "blue green", "green"], "space"),
        (["BANK CHARGES", "85123A", "gift_0001_10", "AMAZON FEE"], None),
        (["Smith, John", "Smith, Jane", "Doe, John Paul"], None),
        (["SW1A 1AA", "M1 1AE", "B33 8TH"], None),
        (["New York", "York", "New Delhi", "San Jose"], None),
        (["N1|N2", "N2|N3 N4", "['a1', 'b2']", "['a1', 'b3']"], None),
    ],
)
def test_cells_that_look_like_lists(write, cells, separator):
    log = write("log.tsv", "\n".join(["user\tx", *(f"{cell}\t1" for cell in cells)]))
    with warnings.catch_warnings(record=True, action="always") as caught:
        read(log)
        read(log, text_ids=("user",))
        read(log, list_separator="")
    said = [
        str(warning.message).split("--list-separator ")[1].split("; if")[0] for warning in caught
    ]
    assert said == [separator] * (separator is not None)


def test_other_formats_are_named(write, tmp_path):
    pa.feather.write_feather(pa.table({"user": [1]}), tmp_path / "Feather")
    np.save(tmp_path / "NumPy.npy", np.arange(3))
    database = sqlite3.connect(tmp_path / "SQLite")
    database.execute("create table log (user)")
    database.close()
    write("pickle", pickle.dumps({"user": [1]}))
    write("TFRecord", struct.pack("<QI", 300, 0xDEADBEEF) + b"\n" * 304)
    write("libffm", "0 0:6:1 1:106:1\n1 0:4:1 1:108:0.5\n")
    write("LIBSVM", "+1 3:1 11:0.5\n-1 qid:2 5:1\n")
    write("Vowpal", "1 |user u6 |item i106\n-1 |user u4 |item i108\n")
    for path in tmp_path.iterdir():
        with pytest.raises(zch.InvalidInput, match=rf" is .*{path.stem}.*write it again"):
            read(path)
