"""The old rows that snapshots keep stay within a shard's memory limit."""

import numpy as np
import pytest

import zch
from zch.core.change import Kind, TableChange, join_tables, share_of
from zch.core.rows import Missing
from zch.engine.placement import place
from zch.shard import streams
from zch.shard.interface import Header, Selection, Step, Version
from zch.shard.machine import StepMachine
from zch.shard.shard import Shard
from zch.shard.snapshot import Snapshot

IDS, DIM = np.arange(1000), 1024  # 4 MB of rows.


class Writer:
    def __init__(self, max_memory):
        self.shard = Shard(StepMachine(0, 1, place("cpu", None), max_memory))
        self.shard.open("store", 0, {"t": zch.Table("t", DIM, optimizer=zch.optim.SGD())})
        self.header = Header("store", 1, Version(0, 0, 0))
        self.shard.claim(self.header, "writer")
        self.schema = self.shard.schema(self.header)
        self.assign(1, IDS)

    def assign(self, step, ids):
        """Each row gets the step's number."""
        version, rows = Version(1, step, step), np.full((ids.size, DIM), step, "f4")
        change = join_tables(Kind.ASSIGN, {"t": TableChange(ids, rows)}, self.schema)
        self.shard.prepare(self.header, Step(Kind.ASSIGN, version, None, change))
        self.shard.commit(self.header._replace(version=version))
        self.header = self.header._replace(version=version)

    def dump(self):
        return self.shard.dump(self.header, Selection())


def values_in(stream):
    return set(np.concatenate([chunk.weights[:, 0] for chunk in stream.items]).tolist())


@pytest.fixture
def writer(monkeypatch):
    monkeypatch.setattr(streams, "_LEAST_SHADOW_BYTES", 0)
    return Writer(max_memory=6 * 2**20)


def test_only_the_first_change_of_a_row_takes_memory(writer):
    stream = writer.dump()
    for step in range(2, 30):
        writer.assign(step, IDS[:100])
    assert values_in(stream) == {1}


@pytest.mark.parametrize("closes_early", [False, True])
def test_past_the_bound_steps_wait_for_the_reader_and_lookups_do_not(writer, closes_early):
    stream = writer.dump()
    writer.assign(2, IDS)
    with pytest.raises(zch.Unavailable, match="--max-memory"):
        writer.assign(3, IDS)
    reply = writer.shard.lookup(writer.header, share_of({"t": IDS}, writer.schema), Missing.ZEROS)
    assert np.array_equal(reply.found.rows.flat(), np.full(IDS.size * DIM, 2))
    if closes_early:
        stream.close()
    else:
        assert values_in(stream) == {1}
    writer.assign(3, IDS)
    assert values_in(writer.dump()) == {3}


def test_past_the_bound_a_stalled_reader_gives_way(writer, monkeypatch):
    monkeypatch.setattr(Snapshot, "IDLE_SECONDS", -1)
    stream = writer.dump()
    writer.assign(2, IDS)
    writer.assign(3, IDS)
    with pytest.raises(zch.OutOfStep, match="old rows of step 1 were given up"):
        values_in(stream)


def test_without_a_limit_a_stalled_reader_stays(monkeypatch):
    monkeypatch.setattr(streams, "_LEAST_SHADOW_BYTES", 0)
    monkeypatch.setattr(Snapshot, "IDLE_SECONDS", -1)
    writer = Writer(max_memory=None)
    stream = writer.dump()
    writer.assign(2, IDS)
    writer.assign(3, IDS)
    assert values_in(stream) == {1}
