"""How often the host waits for the GPU, and that no count follows the number of tables."""

import pytest
import torch
from gpu_support import GPU, NATIVE, counting, keyed_jagged

import zch

pytestmark = pytest.mark.emulated


def as_keyed(features, start):
    count = len(features)
    values, lengths = start + torch.arange(6 * count), torch.full((2 * count,), 3)
    return keyed_jagged(features, values=values, lengths=lengths).sync().to(GPU)


def as_dict(features, start):
    ids, offsets = torch.arange(start, start + 6, device=GPU), torch.tensor([0, 2], device=GPU)
    return dict.fromkeys(features, (ids, offsets))


def counted_step(count, form, store=None, dense_too=False, counted=True, **where):
    """Of the forward pass, and of the whole step. Every table gets new IDs."""
    optimizers = [zch.optim.Adam(), zch.optim.SGD(), zch.optim.RowwiseAdagrad()]
    kinds = 3 if where == NATIVE else 1  # The other backends work per dim and optimizer.
    tables = [
        zch.Table(f"t{n}", 4 + n % kinds, optimizer=optimizers[n % kinds]) for n in range(count)
    ]
    store = store(tables) if store else zch.Store(tables, **where)
    poolings = ["sum", "mean", "max", None]
    features = {t.name: zch.Feature(t.name, poolings[n % 4]) for n, t in enumerate(tables)}
    module, sparse = zch.EmbeddingCollection(store, features).to(GPU), zch.StoreOptimizer(store)
    dense = [torch.optim.SGD(module.parameters(), 0.1, foreach=True)] * dense_too
    for step in range(3):
        inputs = form(features, 10_000 * step)
        with counting() as forward:
            outputs = list(module(inputs, count=counted).values())
        gradients = list(map(torch.ones_like, outputs))
        with counting() as rest:
            torch.autograd.backward(outputs, gradients)
            for optimizer in (*dense, sparse):
                optimizer.step()
                optimizer.zero_grad()
    assert store.stats()["t0"].rows == 18 * counted and all(p.is_cuda for p in module.parameters())
    return forward, forward + rest


@pytest.mark.parametrize("dense_too", [False, True])
@pytest.mark.parametrize("form", [as_keyed, as_dict])
def test_the_native_backend(form, dense_too):
    one, many = (counted_step(count, form, dense_too=dense_too, **NATIVE) for count in (1, 200))
    assert one == many
    forward, step = one
    assert forward["waits"] == 0 and 0 < step["waits"] <= 2
    assert 0 < forward["launches"] < step["launches"] <= 30


def test_uncounted_features_add_no_wait_to_the_forward_pass():
    one, many = (counted_step(count, as_keyed, counted=False, **NATIVE) for count in (1, 200))
    assert one == many
    forward, step = one
    assert forward["waits"] == 0 and step["waits"] <= 2


@pytest.mark.parametrize("form", [as_keyed, as_dict])
def test_the_torch_backend(form):
    one, many = (counted_step(count, form, device="cuda:0", backend="torch") for count in (1, 200))
    assert one == many
    assert [counts["waits"] for counts in one] == [1, 2]


def test_a_trainer_on_workers(start_workers):
    def store(tables):
        return zch.connect(start_workers(2).addresses, tables)

    few, many = (counted_step(count, as_keyed, store) for count in (4, 200))
    assert few == many
    # The step's last two are for each worker's gradients.
    assert [counts["waits"] for counts in few] == [1, 4]


def test_lookup_and_update():
    def counted(count):
        store = zch.Store([zch.Table(f"t{n}", 4 + n % 3) for n in range(count)], **NATIVE)
        ids = dict.fromkeys(store.tables, torch.arange(20, device=GPU))
        for _ in range(2):
            with counting() as lookup:
                rows = store.lookup(ids)
            with counting() as update:
                store.update({name: (ids[name], rows[name]) for name in ids})
        return lookup, update

    lookup, update = counted(1)
    assert (lookup, update) == counted(200)
    assert (lookup["waits"], update["waits"]) == (0, 2)


def test_managed_slots_wait_only_to_admit():
    module, ids = zch.ManagedCollisionHash(1000), torch.arange(50, device=GPU)
    module(ids)
    with counting() as training:
        module(ids + 20)
    with counting() as evaluation:
        module.eval()(ids + 40)
    assert (training["waits"], evaluation["waits"], module.unknown) == (1, 0, 20)
    assert training["launches"] > 0 < evaluation["launches"]


def test_a_hot_id_is_spread_over_blocks_that_come_first(monkeypatch):
    from zch.engine.cuda.gpu import Gpu

    store, grids, launch = zch.Store([zch.Table("t", 128)], **NATIVE), {}, Gpu._launch
    monkeypatch.setattr(Gpu, "_launch", lambda *a: grids.update({a[1]: a[2:]}) or launch(*a))
    ids = torch.arange(4000, device=GPU).clamp(max=3600)
    store.update({"t": (ids, torch.ones(4000, 128, device=GPU))})
    blocks, _, (_, _, hot, *_) = grids["sum_gradients"]
    assert (hot.part_count, blocks) == (16, 16 + -(-3601 // 8))
