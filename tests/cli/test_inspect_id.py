"""`zch inspect --id`, on a checkpoint and on workers."""

import numpy as np
import pytest
from inspection_support import TABLES, report_of, run, train, words_of

import zch
from zch.serving.launch import local_workers

USAGE = {"last_step": 2, "last_clock": 40}
RECORDS = {
    "plain": {"pending": False, "count": 2, **USAGE, "weights": [-0.5], "state": []},
    "rare": {"pending": True, "count": 2, **USAGE},
    "unused": None,
    "user": {"pending": False, "count": 3, **USAGE, "weights": [-0.5, 0.5], "state": [4, 16]},
}


@pytest.fixture(scope="module", params=["checkpoint", "workers"])
def target(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("ckpt")
    train(zch.Store(TABLES, world_size=3)).save(path)
    if request.param == "checkpoint":
        yield path
    else:
        with local_workers(3, checkpoint=path) as workers:
            yield workers.addresses


@pytest.mark.parametrize("written", [-1, 2**64 - 1])
def test_an_id_has_a_place_and_a_record_per_table(target, written):
    report, bucket = report_of(target, "--id", written), int(zch.bucket_of([-1])[0])
    assert (report["id"], report["bucket"], report["step"]) == (-1, bucket, 2)
    assert report["records"] == RECORDS
    rank = bucket // 256
    if isinstance(target, list):
        assert report["owner"] == {"rank": rank, "address": target[rank]}
    else:
        (file,) = target.glob(f"shard-{rank:03}-*")
        assert report["owner"] == {"rank": rank, "file": file.name}


def test_text_shows_the_record(target):
    lines = words_of(run(target, "--id=-1"))
    for line in ("weights -0.5 0.5", "state 4.0 16.0", "last clock 40", "table unused: no record"):
        assert line.split() in lines


def test_a_neighbour_in_the_bucket_has_no_record(target):
    others = np.arange(1000, 20_000)
    buckets = np.asarray(zch.bucket_of(others))
    neighbour = others[buckets == int(zch.bucket_of([-1])[0])][0]
    assert report_of(target, "--id", neighbour)["records"] == dict.fromkeys(RECORDS)


def test_one_table_and_bad_flags(target):
    assert report_of(target, "--id=-1", "--table=rare")["records"] == {"rare": RECORDS["rare"]}
    assert "did you mean 'user'" in run(target, "--id=1", "--table=usr", status=1).stderr
    assert "give --id" in run(target, "--table=user", status=2).stderr
    for beyond in (2**64, -(2**63) - 1):
        assert "not in the range" in run(target, "--id", beyond, status=2).stderr


def test_json_stays_valid_for_a_row_that_overflowed(tmp_path):
    store = zch.Store(TABLES)
    for _ in range(2):
        store.update({"plain": ([1], np.full((1, 1), 3e38, np.float32))})
    store.save(tmp_path)
    assert report_of(tmp_path, "--id=1")["records"]["plain"]["weights"] == ["-inf"]
