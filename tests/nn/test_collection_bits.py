"""An EmbeddingCollection trains to the same bits anywhere, with one lookup per worker."""

import collections

import torch

import zch
from zch.transport.grpc.batch_calls import BatchCalls

TABLES = [zch.Table("item", 5, optimizer=zch.optim.Adam()), zch.Table("user", 5)]
FEATURES = {
    "viewer": "user",
    **{pooling: zch.Feature("item", pooling, 0) for pooling in ("sum", "mean", "max")},
}


def train(store, steps):
    collection, sparse = zch.EmbeddingCollection(store, FEATURES), zch.StoreOptimizer(store)
    for step in steps:
        ids = torch.randint(300, (4, 50, 6), generator=torch.Generator().manual_seed(step))
        outputs = collection(dict(zip(FEATURES, ids, strict=True)))
        sum((out - 1).square().sum() for out in outputs.values()).backward()
        sparse.clip_grad_norm_([], 1.0)
        sparse.step()
    return store.digest()


def test_any_world_size_and_a_resume(tmp_path):
    expected = train(zch.Store(TABLES), range(4))
    store = zch.Store(TABLES, world_size=16)
    assert train(store, range(2)) != expected
    store.save(tmp_path)
    assert train(store, range(2, 4)) == expected
    assert train(zch.Store.load(tmp_path, world_size=3), range(2, 4)) == expected


def test_over_grpc_with_one_lookup_per_worker(start_workers, monkeypatch):
    calls, lookup = collections.Counter(), BatchCalls.lookup

    def counted(shard, *args, **kwargs):
        calls[id(shard)] += 1
        return lookup(shard, *args, **kwargs)

    monkeypatch.setattr(BatchCalls, "lookup", counted)
    with zch.connect(start_workers(2).addresses, TABLES) as store:
        assert train(store, range(4)) == train(zch.Store(TABLES), range(4))
    assert list(calls.values()) == [4, 4]
