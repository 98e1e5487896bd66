"""Nested tensors of the jagged layout work as with torch.nn's modules."""

import pytest
import torch
from torch.testing import assert_close

import zch

IDS, LISTS = torch.arange(8), [[1, 2, 2], [], [7], [0, 3]]


def nested(lists, dtype=torch.int64):
    parts = [torch.as_tensor(one, dtype=dtype) for one in lists]
    return torch.nested.nested_tensor(parts, layout=torch.jagged)


@pytest.fixture
def store():
    return zch.Store([zch.Table("t", 4, optimizer=zch.optim.SGD(1.0))])


@pytest.fixture
def weight(store):
    return store.lookup({"t": IDS})["t"].requires_grad_()


def assert_same_step(store, weight, ours, theirs):
    assert_close(ours, theirs)
    ours.sin().sum().backward(), theirs.sin().sum().backward()
    zch.StoreOptimizer(store).step()
    assert_close(store.lookup({"t": IDS})["t"], weight - weight.grad)


def test_rows_are_nested_as_the_ids_are(store, weight):
    ids = nested(LISTS)
    ours, theirs = zch.Embedding(store, "t")(ids), torch.nn.functional.embedding(ids, weight)
    assert ours.shape == theirs.shape  # So the two may be added.
    assert_close(ours.to_padded_tensor(0.0), theirs.to_padded_tensor(0.0))
    assert_same_step(store, weight, ours.values(), theirs.values())


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_each_list_is_a_bag(mode, include_last_offset, store, weight):
    bags = zch.EmbeddingBag(store, "t", mode=mode, include_last_offset=include_last_offset)
    theirs = torch.nn.functional.embedding_bag(nested(LISTS), weight, mode=mode)
    assert_same_step(store, weight, bags(nested(LISTS)), theirs)


def test_nested_weights_get_their_gradients(store, weight):
    ids = nested(LISTS)
    ours, theirs = (torch.arange(6.0, requires_grad=True) for _ in range(2))
    by_list = [torch.nested.nested_tensor_from_jagged(w, ids.offsets()) for w in (ours, theirs)]
    found = zch.EmbeddingBag(store, "t", mode="sum")(ids, per_sample_weights=by_list[0])
    expected = torch.nn.functional.embedding_bag(
        ids, weight, mode="sum", per_sample_weights=by_list[1]
    )
    assert_same_step(store, weight, found, expected)
    assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_collection_mixes_nested_and_dense_features(prefetch, store, weight):
    summed = zch.Feature("t", "sum")
    module = zch.EmbeddingCollection(store, {"dense": "t", "rows": "t", "a": summed, "b": summed})
    pairs = nested([[[1, 2], [3, 4]], [[5, 6]]])  # Here the last axis is the bag.
    inputs = {"dense": IDS, "rows": nested(LISTS, torch.int32), "a": nested(LISTS), "b": pairs}
    out = module(module.prefetch(inputs) if prefetch else inputs)
    assert_close(out["dense"], weight)
    assert_close(list(out["rows"].unbind()), [weight[one] for one in LISTS])
    assert_close(out["a"], torch.stack([weight[one].sum(0) for one in LISTS]))
    assert_close(list(out["b"].unbind()), [weight[one].sum(1) for one in pairs.unbind()])


def test_what_lies_between_narrowed_lists_gets_no_row(store, weight):
    starts, lengths = torch.tensor([0, 1]), torch.tensor([2, 1])
    ids = torch.nested.narrow(IDS.view(2, 4), 1, starts, lengths, layout=torch.jagged)
    rows = zch.Embedding(store, "t")(ids)
    assert_close(list(rows.unbind()), [weight[[0, 1]], weight[[5]]])
    rows.values().sum().backward()
    zch.StoreOptimizer(store).step()
    assert store.export("t")[0].tolist() == [0, 1, 5]


def test_slots_are_nested_as_the_ids_are():
    slots, ids = zch.ManagedCollisionHash(100), nested(LISTS)
    found = slots(ids)
    assert found.shape == ids.shape and torch.equal(found.values(), slots(ids.values()))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_bad_nested_input_is_refused(store):
    bags, ids = zch.EmbeddingBag(store, "t", mode="sum"), nested(LISTS)
    for arguments, message in [
        ((torch.nested.nested_tensor([IDS, IDS[:2]]),), "layout=torch.jagged"),
        ((nested([[[1, 2]], [[3, 4], [5, 6]]]).transpose(1, 2),), "ragged in its second axis"),
        ((ids, torch.tensor([0])), "offsets of their own"),
        ((ids, None, torch.ones(6)), "nested just as the IDs"),
        ((ids, None, nested([[1, 1], [1], [1], [1, 1]], torch.float32)), "nested just as the IDs"),
        ((nested(LISTS, torch.float32),), "Pass integers"),
    ]:
        with pytest.raises(zch.InvalidInput, match=message):
            bags(*arguments)
    with pytest.raises(zch.InvalidInput, match=r"values\(\)"):
        store.lookup({"t": ids})
    assert store.lookup({"t": ids.values()})["t"].shape == (6, 4)
