"""The old rows that snapshots keep stay within a shard's memory limit."""

import tracemalloc

import numpy as np
import pytest

import zch
from zch import limits
from zch.core.change import Kind, TableChange, join_tables, share_of
from zch.core.rows import Missing
from zch.engine.placement import place
from zch.shard import streams
from zch.shard.interface import Header, Selection, Step, Version
from zch.shard.machine import StepMachine
from zch.shard.shard import Shard
from zch.shard.snapshot import Snapshot
from zch.store import client_of

IDS, DIM = np.arange(1000), 1024  # 4 MB of rows.


class Writer:
    def __init__(self, max_memory, ttl=None):
        self.shard = Shard(StepMachine(0, 1, place("cpu", None), max_memory))
        self.shard.open("store", 0, {"t": zch.Table("t", DIM, optimizer=zch.optim.SGD(), ttl=ttl)})
        self.header = Header("store", 1, Version(0, 0, 0))
        self.shard.claim(self.header, "writer")
        self.schema = self.shard.schema(self.header)
        self.assign(1, IDS)

    def assign(self, step, ids):
        """Each row gets the step's number."""
        self.take(step, Kind.ASSIGN, TableChange(ids, np.full((ids.size, DIM), step, "f4")))

    def take(self, step, kind, change, clock=None):
        version, change = Version(1, step, step), join_tables(kind, {"t": change}, self.schema)
        self.shard.prepare(self.header, Step(kind, version, clock, change))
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


@pytest.mark.parametrize(("removed", "clock"), [(IDS, None), (IDS[:0], 100)])
def test_a_small_step_that_drops_many_rows_waits_before_it_copies_them(monkeypatch, removed, clock):
    monkeypatch.setattr(streams, "_LEAST_SHADOW_BYTES", 0)
    writer = Writer(max_memory=6 * 2**20, ttl=10)
    stream = writer.dump()
    writer.take(2, Kind.REMOVE, TableChange(IDS[:50]))
    with pytest.raises(zch.Unavailable, match="--max-memory"):
        writer.take(3, Kind.REMOVE, TableChange(removed), clock)
    assert values_in(stream) == {1}
    writer.take(3, Kind.REMOVE, TableChange(removed), clock)
    assert not list(chunk for chunk in writer.dump().items if chunk.ids.size)


def test_steps_go_on_as_the_reader_takes_the_old_rows(writer, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 2**19)
    stream = writer.dump()
    writer.assign(2, IDS)
    for _ in range(7):
        next(stream.items)
    writer.assign(3, IDS)
    assert values_in(stream) == {1}


def test_a_delta_takes_memory_by_the_chunk_and_not_by_the_change(monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 2**17)
    store, count = zch.Store([zch.Table("t", 1), zch.Table("rare", 1, min_count=2)]), 400_000
    store.update(dict.fromkeys(store.tables, (np.arange(count), np.ones((count, 1), "f4"))))
    tracemalloc.start()  # It sees NumPy's arrays.
    try:
        (stream,) = client_of(store).transport.read(
            lambda shard, header: shard.dump(header, Selection(since=0))
        )
        given = sum(len(chunk.ids) + len(chunk.pending) for chunk in stream.items)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert given == 2 * count and peak < 3 * count


@pytest.mark.parametrize("since", [None, 0])
def test_an_open_snapshot_takes_less_for_a_table_than_the_table_does(since):
    store = zch.Store([zch.Table(f"t{number}", 1) for number in range(200)])
    store.update(dict.fromkeys(store.tables, ([1], [[1.0]])))
    tracemalloc.start()
    try:
        (stream,) = client_of(store).transport.read(
            lambda shard, header: shard.dump(header, Selection(since=since))
        )
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert sum(len(chunk.ids) for chunk in stream.items) == 200
    assert held < 0.6 * sum(table.bytes for table in store.stats().values())


def test_without_a_limit_a_stalled_reader_stays(monkeypatch):
    monkeypatch.setattr(streams, "_LEAST_SHADOW_BYTES", 0)
    monkeypatch.setattr(Snapshot, "IDLE_SECONDS", -1)
    writer = Writer(max_memory=None)
    stream = writer.dump()
    writer.assign(2, IDS)
    writer.assign(3, IDS)
    assert values_in(stream) == {1}
