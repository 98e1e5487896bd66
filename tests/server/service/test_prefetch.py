"""Prefetched rows are those of the moment of the call, embedded and served."""

import multiprocessing
import threading
import time

import pytest
import torch

import zch
from zch.client import reads

TABLES = [zch.Table("user", 4), zch.Table("item", 4, capacity=50)]
FEATURES = {"viewer": "user", "history": zch.Feature("item", pooling="mean")}


@pytest.fixture(params=["embedded", "served"])
def store(request, start_workers):
    if request.param == "embedded":
        made = zch.Store(TABLES, world_size=3)
    else:
        made = zch.connect(start_workers(2).addresses, TABLES)
    with made:
        yield made


@pytest.fixture
def slow_lookups(monkeypatch):
    """So that a write which did not wait would come first."""
    lookup = reads.lookup
    monkeypatch.setattr(reads, "lookup", lambda *a: time.sleep(0.02) or lookup(*a))


def test_no_write_overtakes_a_prefetch(store, slow_lookups, tmp_path):
    ids = torch.arange(6).view(2, 3)
    store.save(tmp_path)
    for write in (
        lambda: store.update({"user": (ids, torch.ones(2, 3, 4))}),
        lambda: store.remove("user", ids),
        lambda: store.assign("user", ids, torch.ones(2, 3, 4)),
        lambda: store.restore(tmp_path),
    ):
        before, ahead = store.lookup({"user": ids}), store.prefetch({"user": ids})
        write()
        assert torch.equal(ahead.result()["user"], before["user"])
        assert not torch.equal(store.lookup({"user": ids})["user"], before["user"])


def test_the_ids_may_be_overwritten_and_the_store_closed(store, slow_lookups):
    ids = torch.arange(6)
    expected, ahead = store.lookup({"user": ids}), store.prefetch({"user": ids})
    ids.zero_()
    store.close()
    assert torch.equal(ahead.result()["user"], expected["user"])


def test_bad_input_raises_at_once(store):
    with pytest.raises(zch.InvalidInput, match="dtype"):
        store.prefetch({"user": torch.ones(2)})
    assert not store.prefetch({"user": [1]}, missing="zeros").result()["user"].any()


def train(store, start, finish):
    """Each batch is looked up before the step of the one before it."""
    generator = torch.Generator().manual_seed(0)
    batches = [
        {
            "viewer": torch.randint(9, (8,), generator=generator),
            "history": torch.randint(30, (8, 5), generator=generator),
        }
        for _ in range(8)
    ]
    collection, optimizer = zch.EmbeddingCollection(store, FEATURES), zch.StoreOptimizer(store)
    ahead = start(collection, batches[0])
    for batch in batches[1:]:
        rows, ahead = finish(collection, ahead), start(collection, batch)
        (rows["viewer"] * rows["history"]).sum().backward()
        optimizer.step()
    return store.digest()


def test_a_collection_trains_on_rows_exactly_one_step_stale(store, slow_lookups):
    prefetched = train(store, lambda c, batch: c.prefetch(batch), lambda c, ahead: c(ahead))
    stale = train(zch.Store(TABLES), lambda c, batch: c(batch), lambda c, rows: rows)
    fresh = train(zch.Store(TABLES), lambda c, batch: batch, lambda c, batch: c(batch))
    assert prefetched == stale != fresh


def test_another_collection_refuses_the_batch():
    store = zch.Store(TABLES)
    ahead = zch.EmbeddingCollection(store, FEATURES).prefetch({"viewer": [1]})
    for other in ((store, {"viewer": "item"}), (zch.Store(TABLES), FEATURES)):
        with pytest.raises(zch.InvalidInput, match="prefetched for other features"):
            zch.EmbeddingCollection(*other)(ahead)


def test_a_prefetched_batch_serves_once():
    collection = zch.EmbeddingCollection(zch.Store(TABLES), FEATURES)
    ahead = collection.prefetch({"viewer": [1]})
    assert collection(ahead)["viewer"].shape == (1, 4)
    with pytest.raises(zch.InvalidInput, match="has been used"):
        collection(ahead)


def test_a_handler_may_write_while_its_thread_is_inside_the_future(slow_lookups):
    store = zch.Store(TABLES, world_size=2)
    ahead = store.prefetch({"user": [1]})
    with ahead._condition:  # As when a signal interrupts result().
        store.update({"user": ([1], torch.ones(1, 4))})
    assert not torch.equal(ahead.result()["user"], store.lookup({"user": [1]})["user"])


def test_a_child_forked_during_a_prefetch_has_its_rows_and_can_write(slow_lookups):
    store = zch.Store(TABLES, world_size=2)
    ahead = store.prefetch({"user": [1]})

    def child():
        ahead.result(timeout=10)
        store.update({})

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_stuck_prefetches_hold_up_no_other_store(monkeypatch):
    released, lookup = threading.Event(), reads.lookup

    def stuck_on_two_shards(session, batch, *options):
        assert batch.world_size == 1 or released.wait(60)
        return lookup(session, batch, *options)

    monkeypatch.setattr(reads, "lookup", stuck_on_two_shards)
    stuck, other = zch.Store(TABLES, world_size=2), zch.Store(TABLES)
    waiting = [stuck.prefetch({"user": [1]}) for _ in range(8)]
    rows = other.prefetch({"user": [1]}).result(timeout=30)["user"]
    released.set()
    assert all(torch.equal(ahead.result()["user"], rows) for ahead in waiting)


def test_a_failed_lookup_raises_from_the_future(start_workers):
    workers = start_workers(1)
    with zch.connect(workers.addresses, TABLES, timeout=1) as store:
        workers.processes[0].kill()
        workers.processes[0].wait()
        with pytest.raises(zch.Unavailable):
            store.prefetch({"user": [1]}).result()
