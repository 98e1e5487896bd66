"""Random input through the kernels and through the CPU's core. No bit may differ."""

import numpy as np
import pytest
import torch
from formula_reference import ids_in_bucket
from gpu_support import GPU, bits, keyed_jagged, on_both

import zch
from zch import tensors
from zch.core.schema import TableSet
from zch.engine.cuda import tables as gpu_tables
from zch.optim import SGD, Adagrad, Adam, AdamW, RowwiseAdagrad

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:.*is full")]

OPTIMIZERS = [SGD(0.1), SGD(0.1, 0.9, 0.1), Adagrad(0.1), RowwiseAdagrad(0.1, weight_decay=0.1)]
OPTIMIZERS += [RowwiseAdagrad(0.1), Adam(0.1, weight_decay=0.1), AdamW(0.1)]
INITS = [zch.init.Uniform(-1, 1), zch.init.Normal(), zch.init.Zeros()]
EXTREMES = [0, -1, 2**63 - 1, -(2**63), 2**31 - 1, 2**32]


def skewed_ids(random, size, among=300):
    ids = random.integers(among, size=size) % random.integers(1, among, size=size)
    return np.where(random.random(size) < 0.05, random.choice(EXTREMES, size), ids)


def floats(random, *shape):
    """Of many sizes, so that the order of a sum shows; and some zeros of either sign."""
    scales = random.choice([1, 1e-3, 1e3, 1e-22, 0], shape)
    return torch.from_numpy((random.standard_normal(shape) * scales).astype(np.float32))


@pytest.mark.parametrize(
    ("table_count", "size", "world_size"),
    [(1, 0, 1), (1, 1, 768), (1, 1023, 1), (1, 1024, 3), (5, 700, 16), (70, 9, 2), (2, 20_000, 1)],
)
def test_the_batch_has_the_hosts_order(table_count, size, world_size):
    random = np.random.default_rng(size)
    declared = [zch.Table(f"t{n}", 1 + n % 3) for n in range(table_count)]
    tables = TableSet([*declared, declared[0]])  # One table has two features.
    ids = [torch.from_numpy(skewed_ids(random, size, 5000)) for _ in range(table_count)]
    ids.append(torch.tensor(ids_in_bucket(5, min(size, 40)), dtype=torch.int64))
    host, gpu = (
        tensors.batch_of(tables, tensors.bags_for(tables, given, False)[0], world_size)
        for given in (ids, [part.to(GPU) for part in ids])
    )
    assert (host.device, gpu.device) == ("cpu", "cuda:0")
    assert all(a.same_as(b) for a, b in zip(host.shares, gpu.shares, strict=True))
    assert np.array_equal(host.counts, gpu.counts)
    positions = gpu.deduplicated.positions.cpu().numpy()[:-1]
    assert np.array_equal(positions, host.native.sources[host.native.positions])


@pytest.mark.parametrize("dim", [1, 3, 4, 16, 20, 67, 128, 132, 600])
def test_every_optimizer_at_every_width(dim):
    tables = [
        zch.Table(f"t{n}", dim, optimizer=optimizer, init=INITS[(n + dim) % 3])
        for n, optimizer in enumerate(OPTIMIZERS)
    ]
    results = []
    for store, device in on_both(tables, world_size=2):
        random, seen = np.random.default_rng(dim), []
        for _ in range(3):
            ids = {t.name: torch.from_numpy(skewed_ids(random, 30, 40)).to(device) for t in tables}
            seen += map(bits, store.lookup(ids).values())
            store.update({name: (ids[name], floats(random, 30, dim).to(device)) for name in ids})
        results.append((seen, store.digest()))
    assert results[0] == results[1]


@pytest.mark.parametrize("count", [128, 129, 256, 257, 1500])
@pytest.mark.parametrize("dim", [5, 24])
def test_an_id_that_fills_the_batch(count, dim):
    digests = set()
    for store, device in on_both([zch.Table("t", dim, optimizer=SGD(1.0), init=zch.init.Zeros())]):
        random = np.random.default_rng(count)
        ids = torch.from_numpy(random.permutation([-7] * count + [*range(50)] * 3))
        store.update({"t": (ids.to(device), floats(random, len(ids), dim).to(device))})
        digests.add(store.digest())
    assert len(digests) == 1


@pytest.mark.parametrize("as_keyed", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_bags_of_every_kind(seed, as_keyed):
    dims = [(4, 7), (32, 1), (130, 8), (64, 300)][seed]
    tables = [zch.Table(name, dim, init=INITS[1]) for name, dim in zip("ab", dims, strict=True)]
    features = {
        f"{table} {pooling} {padding}": zch.Feature(table, pooling, padding)
        for table in "ba"
        for pooling in ("sum", "mean", "max", None)
        for padding in (None, 0)
    }
    results = []
    for store, device in on_both(tables, world_size=1 + seed):
        random, seen = np.random.default_rng(seed), []
        module = zch.EmbeddingCollection(store, features).to(device)
        optimizer = zch.StoreOptimizer(store)
        for _ in range(2):
            inputs, weights = bags_of(random, features, device, as_keyed)
            outputs = list(module(inputs).values())
            # Slices of one wider gradient, as `cat` gives, and a transposed one.
            gradients = [floats(random, len(o), o.shape[1] + 3).to(device)[:, 3:] for o in outputs]
            gradients[0] = gradients[0].T.contiguous().T
            torch.autograd.backward(outputs, gradients)
            optimizer.step()
            seen += map(bits, [*outputs, weights.grad])
        results.append((seen, store.digest()))
    assert results[0] == results[1]


def bags_of(random, features, device, as_keyed):
    names = [*random.permutation(list(features)), "unused"]
    lengths = random.choice([0, 1, 1, 2, 5, 11], (len(names), 9))
    sizes = lengths.sum(1).tolist()
    ids = torch.from_numpy(skewed_ids(random, sum(sizes), 12)).to(device)
    summed = torch.tensor([" sum " in name for name in names]).repeat_interleave(
        torch.tensor(sizes)
    )
    weights = torch.where(summed, floats(random, sum(sizes)), 1).to(device).requires_grad_()
    if as_keyed:
        lengths = torch.from_numpy(lengths.ravel()).to(device, torch.int32)
        return keyed_jagged(names, values=ids, lengths=lengths, weights=weights), weights
    offsets = torch.from_numpy(lengths.cumsum(1) - lengths).to(device)
    parts = zip(names, ids.split(sizes), offsets, weights.split(sizes), strict=True)
    return {n: (i, o, w if " sum " in n else None) for n, i, o, w in parts}, weights


@pytest.mark.parametrize("changes_at_once", [7, 2**20])
@pytest.mark.parametrize("policy", [{"capacity": 10}, {"ttl": 2}, {"ttl": 3, "min_count": 2}])
def test_the_map_follows_eviction_expiry_removal_and_compaction(
    policy, changes_at_once, monkeypatch
):
    monkeypatch.setattr(gpu_tables, "MOST_CHANGES_AT_ONCE", changes_at_once)
    universe = np.array([*EXTREMES, *ids_in_bucket(0, 60), *ids_in_bucket(700, 60), *range(1, 90)])
    results = []
    for store, device in on_both([zch.Table("t", 2, **policy), zch.Table("u", 3)]):
        random, seen = np.random.default_rng(0), []
        engine = zch.store.client_of(store).transport.local_shards[0].machine.tables.engine
        for step in range(40):
            ids = random.choice(universe, random.choice([3, 30, 150]))
            store.update(
                {n: (ids, floats(random, ids.size, t.dim)) for n, t in store.tables.items()}
            )
            if step % 5 == 4:
                store.remove("u", random.choice(universe, 400))
                for records in engine.scan().values():
                    records.compact()
            asked = dict.fromkeys("tu", torch.from_numpy(universe).to(device))
            seen += map(bits, store.lookup(asked, missing="zeros").values())
        results.append((seen, store.digest()))
    assert results[0] == results[1]


@pytest.mark.parametrize("eviction", ["lru", "lfu", None])
def test_managed_slots(eviction):
    results = []
    for device in ("cpu", GPU):
        random, module, seen = np.random.default_rng(1), zch.ManagedCollisionHash(10, eviction), []
        for step in range(12):
            ids = torch.from_numpy(skewed_ids(random, 900, 10**5)).view(3, -1).T
            slots = module.train(step % 3 < 2)(ids.to(device if step != 4 else "cpu"))
            assert slots.device == torch.device(device if step != 4 else "cpu")
            seen += [bits(slots), module.evicted().tolist(), module.rejected]
        results.append((seen, module.unknown, list(map(bits, module.state_dict().values()))))
    assert results[0] == results[1] and results[0][1] > 0
