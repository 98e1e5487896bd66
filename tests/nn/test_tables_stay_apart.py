"""Tables share a batch and an autograd node. To the user they behave as if each had its own."""

import sys

import numpy as np
import pytest
import torch

import zch
from zch.tools.bench.suite.footprint import resident

SGD = {"optimizer": zch.optim.SGD(1.0), "init": zch.init.Zeros()}
IDS = torch.tensor([[1, 2], [2, 3]])


@pytest.fixture
def store():
    return zch.Store([zch.Table("a", 2, **SGD), zch.Table("b", 2, **SGD)])


@pytest.fixture
def module(store):
    return zch.EmbeddingCollection(store, {name: zch.Feature(name, "sum") for name in "ab"})


def test_a_backward_pass_reaches_only_the_weights_of_its_own_tables(store, module):
    store.assign("a", [1, 2, 3], torch.tensor([[1.0, 1], [2, 2], [3, 3]]))
    logits = torch.zeros(2, 2, requires_grad=True)
    outputs = module({"a": (IDS, None, logits.sigmoid()), "b": IDS})
    outputs["b"].sum().backward()
    assert logits.grad is None
    outputs["a"].mul_(2).sum().backward()
    assert logits.grad.tolist() == [[1, 2], [2, 3]]


def test_the_hooks_of_an_unused_tables_parameter_get_a_tensor(store, module):
    for parameter in module.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-1, 1))
    module({"a": IDS, "b": IDS})["a"].sum().backward()
    zch.StoreOptimizer(store).step()
    assert [stats.rows for stats in store.stats().values()] == [3, 0]


def test_dropped_gradients_stay_dropped_when_their_table_goes_unused(store, module):
    optimizer, (_, of_b) = zch.StoreOptimizer(store), module.parameters()
    module({"a": IDS, "b": IDS})["b"].sum().backward()
    module.zero_grad()
    module({"a": IDS, "b": IDS})["a"].sum().backward(inputs=[of_b])
    optimizer.step()
    assert [stats.rows for stats in store.stats().values()] == [0, 0]


def test_clipping_another_table_leaves_the_order_of_a_tables_gradients(store, module):
    optimizer, one = zch.StoreOptimizer(store), IDS[:1, :1]
    first, second, third = (module({"a": one})["a"].sum() for _ in range(3))
    third.backward()
    module({"b": one})["b"].sum().backward()
    optimizer.clip_grad_norm_([], 1e9)
    (first * 2**30).backward()
    (second * -(2**30)).backward()
    optimizer.step()
    # Added first, the third's 1 would be lost beside 2**30.
    assert store.export("a")[1].tolist() == [[-1, -1]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_small_output_does_not_keep_a_large_one_alive():
    store = zch.Store([zch.Table("small", 4), zch.Table("large", 64)])
    ids = {"small": [1], "large": np.arange(50_000)}
    store.lookup(ids)
    before, _ = resident()
    kept = [store.lookup(ids)["small"] for _ in range(20)]
    assert resident()[0] - before < len(kept) * 50_000 * 64 * 4 / 4
