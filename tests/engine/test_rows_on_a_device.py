"""Lookups, pooling and gradient sums where the IDs are, without a trip through the host."""

import pytest
import torch
from backend_runs import FUSED, run

import zch
from zch import tensors
from zch.engine.tensor import copies, engine

FEATURES = {
    "plain": zch.Feature("t", padding_idx=3),
    "weighted": zch.Feature("t", "sum", padding_idx=3),
    "mean": zch.Feature("t", "mean"),
    "max": zch.Feature("t", "max"),
}


def train(store, device, clip=True):
    features = zch.EmbeddingCollection(store, FEATURES).to(device)
    sparse, scaler = zch.StoreOptimizer(store), torch.amp.GradScaler(device.partition(":")[0])
    for number in range(3):
        generator = torch.Generator().manual_seed(number)
        for _ in range(2):
            ids = torch.randint(40, (90,), generator=generator).to(device)
            offsets = torch.tensor([0, 0, 7, 50, 90], device=device)
            weights = torch.rand(90, generator=generator).to(device).requires_grad_()
            bags = {"mean": (ids, offsets), "max": (ids, offsets)}
            rows = features({"plain": ids, "weighted": (ids, offsets, weights), **bags})
            assert {part.device for part in rows.values()} == {ids.device}
            scaler.scale(sum(part.mul_(2).sin().sum() for part in rows.values())).backward()
        if clip:
            scaler.unscale_(sparse)
            assert sparse.clip_grad_norm_([], 50) > 50
        scaler.step(sparse)
        scaler.update()
    return store.export("t"), weights.grad.cpu() / scaler.get_scale()


def table():
    return zch.Table("t", 8, optimizer=zch.optim.SGD(0.001))


def test_modules_agree_with_the_native_kernels(where, as_on_a_gpu):
    expected = train(zch.Store([table()]), "cpu")
    as_on_a_gpu()
    stores = [zch.Store([table()], world_size=size, **where) for size in (1, 3)]
    for store in stores:
        torch.testing.assert_close(train(store, where["device"]), expected, atol=1e-4, rtol=1e-4)
    assert stores[0].digest() == stores[1].digest()


def test_a_trainer_on_a_device_uses_cpu_workers(device, as_on_a_gpu, start_workers):
    expected = train(zch.Store([table()]), "cpu"), run(zch.Store(FUSED), range(2))
    as_on_a_gpu()
    with zch.connect(start_workers(2).addresses, [table()]) as store:
        actual = train(store, device), run(zch.Store(FUSED), range(2), device)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_embedded_rows_stay_on_the_device(device, as_on_a_gpu, monkeypatch):
    download = copies.download

    def ids_only(tensor):  # The index is on the host, so a GPU's IDs and offsets do go there.
        assert not tensor.is_floating_point(), "rows went to the host"
        return download(tensor)

    store = zch.Store([table()], world_size=2, device=device, backend="torch")
    as_on_a_gpu()
    with monkeypatch.context() as patch:
        for module in (copies, engine, tensors):
            patch.setattr(module, "download", ids_only)
        patch.setattr(store, "export", lambda _: None)
        train(store, device, clip=False)
        ids = torch.arange(50, device=device)
        store.update({"t": (ids, store.lookup({"t": ids})["t"])})
        with pytest.raises(AssertionError, match="rows went to the host"):
            store.digest()
    assert store.stats()["t"].rows == 50


def test_the_stand_in_for_a_gpu_reaches_all_device_code(as_on_a_gpu, monkeypatch):
    """Or the tests above would compare the native kernels with themselves."""
    copied, download = [], tensors.download
    as_on_a_gpu()
    monkeypatch.setattr(tensors, "download", lambda ids: copied.append(ids) or download(ids))
    monkeypatch.setattr(tensors.pooling, "pool", None)
    monkeypatch.setattr(tensors, "DeferredSums", None)
    train(zch.Store([table()]), "cpu")
    assert len(copied) == 6  # One for all IDs and offsets of each lookup.


def test_a_non_finite_gradient_is_refused(device, as_on_a_gpu):
    as_on_a_gpu()
    store, gradients = zch.Store([table()], device=device), torch.ones(2, 8, device=device)
    gradients[1, 2] = torch.inf
    with pytest.raises(zch.InvalidInput, match="ID 9 is not finite"):
        store.update({"t": (torch.tensor([4, 9], device=device), gradients)})
