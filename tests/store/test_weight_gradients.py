"""The gradients of per-sample weights keep NumPy's order of sums, as in the first release."""

import numpy as np
import pytest
import torch

import zch


@pytest.mark.parametrize("dim", [1, 2, 7, 8, 9, 64, 127, 128, 129, 136, 257, 1000, 8191, 16_384])
def test_each_is_a_pairwise_sum(dim):
    store = zch.Store([zch.Table("t", dim, init=zch.init.Normal())])
    ids, weights = torch.arange(12), torch.ones(12, requires_grad=True)
    gradients = torch.randn(3, dim, generator=torch.Generator().manual_seed(dim))
    gradients[2] = -0.0
    bag = zch.EmbeddingBag(store, "t", mode="sum")
    bag(ids.view(3, 4), per_sample_weights=weights.view(3, 4)).backward(gradients)
    products = store.lookup({"t": ids})["t"].numpy() * np.repeat(gradients.numpy(), 4, axis=0)
    assert weights.grad.numpy().tobytes() == products.sum(1).tobytes()
