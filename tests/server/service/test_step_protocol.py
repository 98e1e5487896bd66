"""A step happens on all workers or none, and exactly once."""

import pytest
import torch
from raw_client import RawBatchClient, RawClient, code_of
from service_helpers import IDS, count_up, tallies

import zch
from zch.transport.grpc import shard_pb2 as pb


@pytest.fixture(params=[RawClient, RawBatchClient])
def raw(request, addresses, closing):
    return closing(request.param(addresses))


def test_a_refusal_on_one_worker_changes_none(store, raw):
    ids = torch.arange(60_000)
    buckets = zch.bucket_of(ids)
    # Only the last worker is offered more than a bucket holds.
    ids = torch.cat([ids[buckets == 0][:1], ids[buckets == 300][:1], ids[buckets == 767]])
    before = store.digest()
    with pytest.raises(zch.InvalidInput, match="three"):
        store.assign("three", ids, torch.ones(len(ids), 3))
    assert (store.step, store.digest()) == (0, before)
    assert not any(info.HasField("staged") for info in raw.describe())
    count_up(store)
    assert (store.step, tallies(store), store.stats()["three"].rows) == (1, [1], 0)


@pytest.mark.parametrize(
    ("prepared", "committed", "happened"),
    [
        ([0, 1, 2], [], 1),
        ([0, 1, 2], [1], 1),
        ([0, 1, 2], [0, 2], 1),
        ([0, 1], [], 0),
        ([2], [], 0),
    ],
)
def test_a_new_writer_settles_what_a_dead_one_left(prepared, committed, happened, store, raw):
    raw.claim()
    step = raw.next_step(IDS)
    raw.prepare(step, prepared)
    raw.commit(step, committed)
    count_up(store)
    assert (store.step, tallies(store)) == (1 + happened, [1 + happened])


def test_parts_of_two_attempts_make_no_step(store, raw):
    raw.claim()
    raw.prepare(raw.next_step(IDS), [0, 1])
    raw.prepare(raw.next_step(IDS), [2])
    count_up(store)
    assert (store.step, tallies(store)) == (1, [1])


def test_a_reader_sees_no_staged_step_and_heals_a_skew(reader, raw):
    raw.claim()
    step = raw.next_step(IDS)
    raw.prepare(step)
    assert tallies(reader) == [0]
    raw.commit(step, [2])
    assert tallies(reader) == [1]
    assert [info.version.step for info in raw.describe()] == [1, 1, 1]


def test_the_step_counts_one_that_a_dead_writer_prepared_everywhere(reader, raw):
    raw.claim()
    step = raw.next_step(IDS)
    raw.prepare(step, [0, 1])
    assert (reader.step, tallies(reader)) == (0, [0])
    raw.prepare(step, [2])
    assert (reader.step, tallies(reader)) == (1, [1])


def test_duplicates_apply_once_and_stale_requests_never(reader, raw):
    raw.claim()
    first = raw.next_step(IDS)
    for move in (raw.prepare, raw.prepare, raw.commit, raw.prepare, raw.commit):
        move(first)
    assert tallies(reader) == [1]
    superseded, second = raw.next_step(IDS), raw.next_step(IDS)
    raw.prepare(second)
    assert code_of(raw.prepare, superseded) == "FAILED_PRECONDITION"
    raw.commit(second)
    assert code_of(raw.prepare, first) == "FAILED_PRECONDITION"
    assert (reader.step, tallies(reader)) == (2, [2])


def test_a_prepare_that_arrives_after_its_abort_is_refused(raw):
    raw.claim()
    step = raw.next_step(IDS)
    raw.call(0, "Abort", pb.AbortRequest(header=raw.header(0), version=step[0].version))
    assert code_of(raw.prepare, step, [0]) == "FAILED_PRECONDITION"


def test_the_next_prepare_implies_the_commit(reader, raw):
    raw.claim()
    step = raw.next_step(IDS)
    raw.prepare(step)
    raw.commit(step, ranks=[])
    raw.prepare(raw.next_step(IDS))
    assert tallies(reader) == [1]


def test_a_second_writer_stops_the_first(store, addresses, raw):
    count_up(store)
    epochs = [info.epoch for info in raw.describe()]
    with zch.connect(addresses) as second:
        assert tallies(second) == [1]
        assert [info.epoch for info in raw.describe()] == epochs
        count_up(second)
        for _ in range(2):
            with pytest.raises(zch.OutOfStep, match="another writer"):
                count_up(store)
        count_up(second)
        assert (second.step, tallies(second)) == (3, [3])
