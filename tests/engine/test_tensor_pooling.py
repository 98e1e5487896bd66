"""Pooling and gradient sums in tensor operations give the native kernels' values."""

import pytest
import torch
from golden_runs import FEATURES, TABLES, Run, hash_of, inputs_of

import zch


def train(world_size, device):
    """All outputs and then the trained rows; and apart from them, the weights' gradients."""
    run, store = Run(0, device), zch.Store(TABLES, world_size=world_size)
    module, optimizer = zch.EmbeddingCollection(store, FEATURES), zch.StoreOptimizer(store)
    values, of_weights = {}, []
    for step in range(4):  # Table "rare" admits an ID at its third sight.
        weights = run.floats(200).requires_grad_() if step % 2 else None
        outputs = module.to(device)(inputs_of(run, weights))
        assert outputs.keys() == FEATURES.keys()
        gradients = [run.floats(*rows.shape) for rows in outputs.values()]
        torch.autograd.backward(list(outputs.values()), gradients)
        optimizer.step()
        values[step] = {name: rows.detach().cpu() for name, rows in outputs.items()}
        of_weights += [] if weights is None else [weights.grad.cpu()]
    return values | {name: store.export(name) for name in store.tables}, of_weights


@pytest.mark.parametrize("world_size", [1, 3])
def test_every_kind_of_feature(world_size, device, as_on_a_gpu):
    expected, expected_of_weights = train(1, "cpu")
    as_on_a_gpu()
    values, of_weights = train(world_size, device)
    torch.testing.assert_close(values, expected, rtol=0, atol=0)
    torch.testing.assert_close(of_weights, expected_of_weights)  # A GPU's dot products differ.


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("name", ["steps", "clipped", "partly frozen", "separate modules"])
def test_whole_runs_on_a_cpu(name, world_size, as_on_a_gpu):
    expected = hash_of(name, zch.Store(TABLES))
    as_on_a_gpu()
    assert hash_of(name, zch.Store(TABLES, world_size=world_size)) == expected
