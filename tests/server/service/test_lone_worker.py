"""A store's only worker commits a step as it prepares it."""

import pytest
from operation_helpers import scrape
from processes import free_ports
from raw_client import RawBatchClient, code_of
from service_helpers import IDS, TABLES, count_up, tallies
from trainer_support import together

import zch
from zch.transport.grpc.pending import Pending


@pytest.mark.parametrize("trainers", [1, 2])
def test_a_step_is_one_call(start_workers, closing, trainers):
    addresses = start_workers(1, metrics_port=(port := free_ports(1))).addresses
    stores = [
        closing(zch.connect(addresses, TABLES, rank=rank, trainers=trainers))
        for rank in range(trainers)
    ]
    for _ in range(3):
        together(stores, lambda _, store: count_up(store))
    assert tallies(closing(zch.connect(addresses))) == [3]
    metrics = scrape(port)
    assert metrics["zch_calls_total", "OK", "Prepare"] == 3 * trainers
    assert ("zch_calls_total", "OK", "Commit") not in metrics


def test_one_of_several_workers_does_not(addresses, closing):
    (raw := closing(RawBatchClient(addresses))).claim()
    request = raw.next_step(IDS)[0]
    request.commit = True
    assert code_of(raw.call, 0, "PrepareBatch", iter([request])) == "INVALID_ARGUMENT"
    assert not raw.describe()[0].HasField("staged")


def test_a_repeat_gets_the_same_answer(start_workers, closing):
    store = closing(zch.connect(addresses := start_workers(1).addresses, TABLES))
    (raw := closing(RawBatchClient(addresses))).claim()
    (request,) = raw.next_step(IDS)
    request.commit = True
    assert [raw.call(0, "PrepareBatch", iter([request])).committed for _ in "ab"] == [True] * 2
    assert tallies(store) == [1]


@pytest.mark.parametrize("arrived", [False, True])
def test_a_refused_retry_does_not_hide_the_first_try(start_workers, closing, monkeypatch, arrived):
    store = closing(zch.connect(start_workers(1).addresses, TABLES))
    count_up(store)
    result = Pending.result

    def refuse_a_retry(pending):
        monkeypatch.undo()
        result(pending) if arrived else pending.cancel()
        pending.was_repeated = True
        raise zch.OutOfMemory("refused")

    monkeypatch.setattr(Pending, "result", refuse_a_retry)
    if not arrived:
        with pytest.raises(zch.OutOfMemory):
            count_up(store)
    count_up(store)
    assert (store.step, tallies(store)) == (2, [2])
