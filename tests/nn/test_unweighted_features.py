"""`Feature(weighted=False)` ignores a batch's weights, as TorchRec does by default."""

import pytest
import torch
from torch.testing import assert_close

import zch

torchrec = pytest.importorskip("torchrec")
ROWS = torch.arange(10.0)[:, None]


@pytest.fixture
def store():
    store = zch.Store([zch.Table("t", 1, optimizer=zch.optim.SGD(1.0))])
    store.assign("t", torch.arange(10), ROWS)
    return store


def batch(weights):
    values, lengths = torch.arange(1, 8), torch.tensor([2, 1, 1, 0, 1, 2])
    return torchrec.KeyedJaggedTensor(["a", "other", "b"], values, weights, lengths)


@pytest.mark.parametrize(("pooling", "weighted"), [("sum", True), ("sum", False), ("mean", False)])
@pytest.mark.parametrize("split", [False, True])
def test_it_agrees_with_torchrec(pooling, weighted, split, store):
    config = torchrec.EmbeddingBagConfig(
        10, 1, "t", feature_names=["a", "b"], pooling=torchrec.PoolingType[pooling.upper()]
    )
    theirs = torchrec.EmbeddingBagCollection([config], is_weighted=weighted)
    theirs.embedding_bags["t"].weight.data.copy_(ROWS)
    feature = zch.Feature("t", pooling) if weighted else zch.Feature("t", pooling, weighted=False)
    inputs = batch(torch.full((7,), 0.5))
    found = zch.EmbeddingCollection(store, dict.fromkeys("ab", feature))(
        inputs.to_dict() if split else inputs
    )
    assert_close(found, theirs(inputs).to_dict())


def test_one_batch_serves_weighted_and_unweighted_features(store):
    features = {
        "b": zch.Feature("t", "sum"),
        "a": zch.Feature("t", "sum", weighted=False),
        "other": zch.Feature("t", "max", weighted=False),
    }
    weights = torch.tensor([torch.nan, 9, 9, 9, 2, 3, 4], requires_grad=True)
    out = zch.EmbeddingCollection(store, features)(batch(weights))
    assert [rows.flatten().tolist() for rows in out.values()] == [[10, 46], [3, 3], [4, 0]]
    sum(rows.sum() for rows in out.values()).backward()
    zch.StoreOptimizer(store).step()
    assert weights.grad.tolist() == [0, 0, 0, 0, 5, 6, 7]
    assert (ROWS - store.export("t")[1]).flatten().tolist() == [0, 1, 1, 1, 1, 2, 3, 4, 0, 0]


def test_weights_that_cannot_apply_are_refused(store):
    with pytest.raises(zch.InvalidInput, match="declare the Feature with weighted=False"):
        zch.EmbeddingCollection(store, {"a": zch.Feature("t", "mean")})(batch(torch.zeros(7)))
    module = zch.EmbeddingCollection(store, {"a": zch.Feature("t", "sum", weighted=False)})
    with pytest.raises(zch.InvalidInput, match="pass it no per-sample weights"):
        module({"a": ([1], [0], torch.ones(1))})
    with pytest.raises(zch.InvalidInput, match="weighted must be one of"):
        zch.Feature("t", weighted="no")
