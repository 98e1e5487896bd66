"""States that no store can reach, which have valid checksums and must still be refused."""

import random

import checkpoint_damage
import numpy as np
import pytest
from checkpoint_damage import body_of, sign
from fuzz_support import TABLES, trained_store

import zch
from zch.checkpoint.reshard import reshard
from zch.core.records import Chunk, StoreState, check_chunk


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clock": 4}, "must equal the step"),
        ({"clock": 6, "own_clock": True}, "'adam' holds a record that has expired"),
    ],
)
def test_a_clock_that_does_not_fit_the_records(tmp_path, changes, message):
    trained_store().save(tmp_path)
    sign(tmp_path, body_of(tmp_path) | changes)
    with pytest.raises(zch.CheckpointError, match=message):
        zch.Store.load(tmp_path)


def test_a_counter_that_the_next_eviction_would_overflow():
    chunk = Chunk("plain", counters=np.array([[0, 2**63 - 1, 0, 0]]))
    with pytest.raises(zch.InvalidInput, match="too large"):
        check_chunk(chunk, TABLES[0], StoreState(0, {}), range(768))


def test_such_a_counter_in_a_chain(tmp_path, monkeypatch):
    def overflowing(_, data, dtype):
        lines = np.frombuffer(data, dtype).reshape(384, -1).copy()
        lines[0, 2] = 2**63 - 1
        return lines.tobytes()

    trained_store(tmp_path)
    monkeypatch.setattr(checkpoint_damage, "mutate_elements", overflowing)
    checkpoint_damage.shard_summary(random.Random(0), tmp_path)
    with pytest.raises(zch.CheckpointError, match="too large"):
        reshard(tmp_path, 1)
