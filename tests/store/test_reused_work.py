"""An update reuses its lookup's work, and sums gradients late. Neither may show in a result."""

import tracemalloc

import numpy as np
import pytest
import torch

import zch
from zch.core.native import core

TABLES = [
    zch.Table("grows", 5),
    zch.Table("evicts", 5, capacity=100, eviction="lfu"),
    zch.Table("expires", 5, ttl=2, min_count=2),
]


@pytest.mark.filterwarnings("ignore:table .evicts. is full")
@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
def test_lookups_between_steps_change_no_bit(table, world_size):
    random, name = np.random.default_rng(0), table.name
    looked, blind = zch.Store([table], world_size=world_size), zch.Store([table])
    ids = torch.zeros(4000, dtype=torch.int64)
    for _ in range(40):
        ids.copy_(torch.from_numpy(random.integers(20_000, size=4000)))
        grads = torch.from_numpy(random.standard_normal((4000, 5), np.float32))
        looked.lookup({name: ids})
        match random.integers(4):
            case 0:
                ids[random.integers(4000)] = -1
            case 1:
                for store in (looked, blind):
                    store.remove(name, ids[:500])
            case 2:  # It names no table, and yet expires records.
                for store in (looked, blind):
                    store.update({})
        for store in (looked, blind):
            store.update({name: (ids, grads)})
    assert looked.digest() == blind.digest()
    assert looked.stats()[name].rows > 0


def sgd_store():
    return zch.Store([zch.Table("t", 2, optimizer=zch.optim.SGD(1.0), init=zch.init.Zeros())])


def test_finite_gradients_whose_sum_overflows_are_refused():
    store = sgd_store()
    with pytest.raises(zch.InvalidInput, match="ID 7 is not finite"):
        store.update({"t": ([1, 7, 7], torch.full((3, 2), 3e38))})
    assert (store.step, store.stats()["t"].rows) == (0, 0)


def test_huge_gradients_whose_sum_is_finite_are_taken():
    store = sgd_store()
    store.update({"t": ([7, 7], torch.tensor([[2.0**127, 1], [-(2.0**126), 2]]))})
    assert store.lookup({"t": [7]})["t"].tolist() == [[-(2.0**126), -3]]


def test_a_bags_gradient_may_be_overwritten_before_the_step():
    store = sgd_store()
    bag, optimizer = zch.EmbeddingBag(store, "t", mode="sum"), zch.StoreOptimizer(store)
    grad = torch.ones(2, 2)
    bag(torch.arange(40).view(2, 20)).backward(grad)
    grad.fill_(5)
    optimizer.step()
    assert store.export("t")[1].tolist() == [[-1, -1]] * 40


def test_a_product_of_weight_and_gradient_that_overflows_is_refused():
    store = sgd_store()
    bag, optimizer = zch.EmbeddingBag(store, "t", mode="sum"), zch.StoreOptimizer(store)
    weights = torch.full((1, 20), 1e30)
    bag(torch.arange(20).view(1, 20), None, weights).backward(torch.full((1, 2), 1e10))
    with pytest.raises(zch.InvalidInput, match="not finite"):
        optimizer.step()


def test_clocks_take_memory_only_once_they_differ_from_steps():
    store, ids = sgd_store(), torch.arange(10_000)
    store.update({"t": (ids, torch.zeros(10_000, 2))})
    before = store.stats()["t"].bytes
    store.update({"t": (ids[:1], torch.zeros(1, 2))}, clock=50)
    assert store.stats()["t"].bytes - before == core.resident_bytes(8 * 10_000)


def test_what_lookups_leave_is_one_bounded_batch_and_is_freed(monkeypatch):
    monkeypatch.setattr("zch.store._MOST_IDS_KEPT", 25_000)
    store, ids = zch.Store([zch.Table(f"t{n}", 1) for n in range(40)]), np.arange(10_000)
    sgd_store().lookup({"t": [1]})  # The first lookup imports modules.

    def held():
        """A kept batch shows by its copy of the IDs."""
        return tracemalloc.get_traced_memory()[0] // ids.nbytes

    tracemalloc.start()
    try:
        for name in store.tables:
            store.lookup({name: ids})
        assert held() == 1
        store.lookup(dict.fromkeys(store.tables, ids))
        assert held() == 0
        store.lookup({"t0": ids, "t1": ids})
        assert held() == 2
        store.close()
        assert held() == 0
    finally:
        tracemalloc.stop()


def test_tensors_that_numpy_cannot_share_take_the_slow_way():
    store = sgd_store()
    store.update({"t": ([1], torch._efficientzerotensor(1, 2))})
    store.update({"t": (torch.arange(4)[1::2], torch.tensor([[1.0, 2], [3, 4]]).T)})
    assert store.export("t")[1].tolist() == [[-1, -3], [-2, -4]]
