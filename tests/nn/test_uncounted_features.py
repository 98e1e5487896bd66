"""`count=False` trains the rows that exist, and changes nothing else."""

import warnings

import formula_reference as ref
import numpy as np
import pytest
import torch
from dictionary_model import StoreModel, assert_agrees

import zch

CROWD = [*ref.ids_in_bucket(5, 40), *range(20)]
POLICIES = [
    {},
    {"capacity": 20},
    {"capacity": 20, "eviction": "lfu"},
    {"ttl": 3, "min_count": 2, "dtype": "bfloat16"},
]


class TwoCalls(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        self.items = zch.Embedding(store, "t")

    def forward(self, seen, drawn):
        return torch.cat([self.items(seen), self.items(drawn, count=False)])


class Bags(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        self.items = zch.EmbeddingBag(store, "t", mode="sum")

    def forward(self, seen, drawn):
        return torch.cat([self.items(seen[:, None]), self.items(drawn[:, None], count=False)])


class OneCall(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        drawn = zch.Feature("t", "sum", padding_idx=-7, count=False)
        self.features = zch.EmbeddingCollection(store, {"drawn": drawn, "seen": "t"})

    def forward(self, seen, drawn):
        padded = torch.stack([drawn, torch.full_like(drawn, -7)], 1)
        rows = self.features({"drawn": padded, "seen": seen})
        return torch.cat([rows["seen"], rows["drawn"]])


class Prefetching(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        self.features = zch.EmbeddingCollection(store, {"f": "t"})

    def forward(self, seen, drawn):
        ahead = self.features.prefetch({"f": drawn})
        return torch.cat([self.features({"f": seen})["f"], self.features(ahead, count=False)["f"]])


def train_beside_the_model(store, kind, after_step=lambda: None):
    table, random = store.tables["t"], np.random.default_rng(0)
    module, optimizer, model = kind(store), zch.StoreOptimizer(store), StoreModel([table])
    for _ in range(25):
        seen, drawn = random.choice(CROWD, 12).tolist(), random.choice(CROWD, 40).tolist()
        grads = random.integers(-4, 5, (52, 3)).astype(np.float32)  # Their sums are exact.
        module(torch.tensor(seen), torch.tensor(drawn)).backward(torch.from_numpy(grads))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # It fills up.
            optimizer.step()
        model.update({"t": (seen + drawn, grads)}, count={"t": seen})
        after_step()
    assert_agrees(store, model, CROWD)
    return module


@pytest.mark.parametrize("policy", POLICIES, ids=str)
@pytest.mark.parametrize("kind", [TwoCalls, Bags, OneCall, Prefetching])
def test_beside_the_model(kind, policy):
    store = zch.Store([zch.Table("t", 3, **policy)], world_size=2)
    module, ids = train_beside_the_model(store, kind), torch.tensor(CROWD)
    assert zch.freeze(module)(ids, ids).equal(module(ids, ids))
    assert ("capacity" in policy) == (store.stats()["t"].evicted > 0)


@pytest.mark.parametrize("policy", POLICIES[1:], ids=str)
def test_deltas_have_the_rows(tmp_path, policy):
    store = zch.Store([zch.Table("t", 3, **policy)])
    train_beside_the_model(store, OneCall, lambda: store.save(tmp_path, delta=True))
    assert zch.Store.load(tmp_path, world_size=3).digest() == store.digest()


def test_on_workers(start_workers):
    with zch.connect(start_workers(2).addresses, [zch.Table("t", 3, capacity=20)]) as store:
        train_beside_the_model(store, OneCall)


def test_a_row_that_is_only_sampled_expires():
    store = zch.Store([zch.Table("t", 2, ttl=2)])
    store.update({"t": ([1], torch.ones(1, 2))})
    before = store.records("t")
    store.update({"t": ([1, 2], torch.ones(2, 2))}, count=False)
    after = store.records("t")
    assert (after.ids.tolist(), after.count.tolist(), after.last_step.tolist()) == ([1], [1], [1])
    assert (after.weights < before.weights).all()
    for _ in range(2):
        store.update({"t": ([1], torch.ones(1, 2))}, count=False)
    assert store.stats()["t"].rows == 0


def test_bad_flags():
    store, gradients = zch.Store([zch.Table("t", 2)]), {"t": ([1], torch.ones(1, 2))}
    for call, message in [
        (lambda: store.update(gradients, count=0), "count of table 't' must be one of True, False"),
        (lambda: store.update(gradients, count={"tt": False}), "'tt'"),
        (lambda: zch.Feature("t", count="no"), "count must be one of"),
        (lambda: zch.Embedding(store, "t")([1], count=None), "count must be one of"),
    ]:
        with pytest.raises(zch.InvalidInput, match=message):
            call()
    assert store.step == 0
