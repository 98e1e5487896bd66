"""FTRL and row-wise Adam beside their papers' formulas, in float64."""

import numpy as np
import pytest
import torch

import zch
from zch.optim import FTRL, RowwiseAdam

GRADIENTS = np.random.default_rng(0).standard_normal((30, 21)).astype(np.float32)


def trained(optimizer, init, backend):
    store = zch.Store([zch.Table("t", 21, optimizer=optimizer, init=init)], backend=backend)
    start = store.lookup({"t": [5]})["t"][0].double().numpy()
    for gradient in GRADIENTS:
        store.update({"t": ([5], gradient[None])})
    return store, start, store.lookup({"t": [5]})["t"][0].numpy()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_ftrl_is_algorithm_1_of_mcmahan_et_al(backend):
    alpha, beta, l1, l2 = 0.3, 0.7, 3.0, 0.5
    _, w, ours = trained(FTRL(alpha, l1, l2, beta), zch.init.Zeros(), backend)
    z, n = np.zeros((2, 21))
    for g in GRADIENTS.astype(np.float64):
        sigma = (np.sqrt(n + g**2) - np.sqrt(n)) / alpha
        z, n = z + g - sigma * w, n + g**2
        w = np.where(abs(z) <= l1, 0, -(z - np.sign(z) * l1) / ((beta + np.sqrt(n)) / alpha + l2))
    np.testing.assert_allclose(ours, w, rtol=1e-4, atol=1e-6)
    assert 3 < (ours == 0).sum() == (w == 0).sum() < 18


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_rowwise_adam_is_adam_with_the_mean_of_its_second_moments(backend):
    lr, (beta1, beta2), eps, decay = 0.05, (0.8, 0.9), 1e-3, 0.1
    _, w, ours = trained(RowwiseAdam(lr, (beta1, beta2), eps, decay), zch.init.Normal(), backend)
    m, v = np.zeros((2, 21))
    for t, g in enumerate(GRADIENTS.astype(np.float64), 1):
        g = g + decay * w
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        w = w - lr * (m / (1 - beta1**t)) / (np.sqrt(v.mean() / (1 - beta2**t)) + eps)
    np.testing.assert_allclose(ours, w, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_ftrl_stands_still_at_a_rate_of_zero(backend):
    store, _, _ = trained(FTRL(), zch.init.Uniform(), backend)
    before = store.records("t")
    store.update({"t": ([5], GRADIENTS[:1])}, lr=0)
    after = store.records("t")
    assert torch.equal(after.weights, before.weights) and torch.equal(after.state, before.state)


@pytest.mark.parametrize("dim", [3, 25])
@pytest.mark.parametrize(("optimizer", "parts"), [(FTRL(), 2), (RowwiseAdam(), 1)])
def test_another_dim_keeps_each_columns_state(optimizer, parts, dim):
    store, _, _ = trained(optimizer, zch.init.Uniform(), "native")
    (*rows, last), kept = store.records("t").state[0].tensor_split([21, 42][:parts]), min(dim, 21)
    store.alter(zch.Table("t", dim, optimizer=optimizer), allow_drop=True)
    expected = [torch.cat([row[:kept], torch.zeros(dim - kept)]) for row in rows]
    assert torch.equal(store.records("t").state[0], torch.cat([*expected, last]))


@pytest.mark.parametrize(("optimizer", "width"), [(FTRL(), 4), (RowwiseAdam(), 3)])
def test_only_sums_of_squares_must_not_be_negative(optimizer, width):
    store = zch.Store([zch.Table("t", 2, optimizer=optimizer)])
    store.assign("t", [1], [[0, 0]], state=[[-1, -1, 0, 0][:width]])
    with pytest.raises(zch.InvalidInput, match="negative sum of squares"):
        store.assign("t", [1], [[0, 0]], state=[[0, 0, -1, 0][:width]])


@pytest.mark.parametrize("settings", [{"beta": 0}, {"l1": -1}, {"l2": float("nan")}])
def test_bad_settings(settings):
    with pytest.raises(zch.InvalidInput, match=f"FTRL's {next(iter(settings))}"):
        FTRL(**settings)
