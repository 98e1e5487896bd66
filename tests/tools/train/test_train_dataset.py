"""Batches from a log that is many windows long."""

import numpy as np
import pytest

from zch.tools.logs.events import Events, IdLists
from zch.tools.train import dataset
from zch.tools.train.dataset import Dataset

ROWS = 1000


def log(piece):
    """Row r has the ID r, r mod 3 times over, and the time r."""
    for rows in np.split(np.arange(ROWS), range(piece, ROWS, piece)):
        ids = {"a": IdLists(np.repeat(rows, rows % 3), rows % 3)}
        yield Events(ids, (rows % 2).astype("f4"), rows[:, None].astype("f4"), rows.astype("f8"))


def rows_of(batches):
    rows = []
    for batch in batches:
        numbers = batch.times.astype(int)
        assert batch.ids["a"].values.tolist() == np.repeat(numbers, numbers % 3).tolist()
        rows += numbers.tolist()
    return rows


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(dataset, "_BLOCK_ROWS", 64)
    monkeypatch.setattr(dataset, "_WINDOW_BYTES", 8000)
    monkeypatch.setattr(dataset, "_MOST_SAMPLED_TIMES", 300)


@pytest.mark.parametrize("by_time", [False, True])
def test_each_row_comes_once_however_the_log_was_read(tmp_path, by_time):
    orders = []
    for piece in (7, 500):
        data = Dataset(log(piece), tmp_path, 0.2, by_time, seed=1)
        train, test = rows_of(data.training(0, 50)), rows_of(data.test(50))
        assert sorted(train + test) == list(range(ROWS))
        assert (len(train), len(test)) == (data.train_rows, pytest.approx(200, abs=5))
        assert (max(train) < min(test)) == by_time
        assert data.steps(0, 50) == len(list(data.training(0, 50)))
        assert rows_of(data.training(1, 50)) != train
        assert data.dense_mean == pytest.approx(np.log1p(train).mean())
        orders.append((train, data.fingerprint))
    assert orders[0] == orders[1]
