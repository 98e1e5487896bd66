"""EmbeddingCollection gives what torch's and TorchRec's modules give."""

import pytest
import torch
from torch.nn import functional

import zch

ROWS, DIMS = 9, {"item": 4, "user": 8}
FEATURES = {
    "viewer": zch.Feature("user"),
    "sequence": zch.Feature("item", padding_idx=0),
    "weighted": zch.Feature("item", "sum", padding_idx=0),
    "sum": zch.Feature("user", "sum"),
    "mean": zch.Feature("item", "mean", padding_idx=0),
    "max": zch.Feature("item", "max", padding_idx=0),
}


def new_store():
    return zch.Store([zch.Table(n, d, optimizer=zch.optim.SGD(0.1)) for n, d in DIMS.items()])


def rows_of(store):
    return store.lookup(dict.fromkeys(DIMS, torch.arange(ROWS)))


def backward(outputs):
    sum((out - 1).square().sum() for out in outputs.values()).backward()


def test_every_kind_of_feature_over_shared_tables():
    torch.manual_seed(0)
    store = new_store()
    weights = {name: rows.clone().requires_grad_() for name, rows in rows_of(store).items()}
    optimizers = [zch.StoreOptimizer(store), torch.optim.SGD(weights.values(), 0.1)]
    collection, offsets = zch.EmbeddingCollection(store, FEATURES), torch.tensor([0, 3, 3, 4])
    for _ in range(3):
        ids, shares = torch.randint(ROWS, (6, 12)), torch.rand(12, requires_grad=True)
        twin_shares = shares.detach().clone().requires_grad_()
        inputs = dict(zip(FEATURES, ids, strict=True))
        inputs |= {name: (inputs[name], offsets) for name in ("mean", "max")}
        inputs |= {"sum": ids[3].view(4, 3), "weighted": (ids[2], offsets, shares)}
        bag, item = functional.embedding_bag, weights["item"]
        theirs = {
            "viewer": weights["user"][ids[0]],
            "sequence": item[ids[1]] * (ids[1] != 0)[:, None],
            "weighted": bag(
                ids[2], item, offsets, mode="sum", per_sample_weights=twin_shares, padding_idx=0
            ),
            "sum": bag(inputs["sum"], weights["user"], mode="sum"),
            "mean": bag(ids[4], item, offsets, mode="mean", padding_idx=0),
            "max": bag(ids[5], item, offsets, mode="max", padding_idx=0),
        }
        ours = collection(inputs)
        torch.testing.assert_close(ours, theirs)
        for outputs, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            backward(outputs)
            optimizer.step()
        torch.testing.assert_close(shares.grad, twin_shares.grad)
    torch.testing.assert_close(rows_of(store), weights)
    assert not store.contains("item", 0)


@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_a_keyed_jagged_tensor_against_torchrec(pooling, weighted):
    torchrec = pytest.importorskip("torchrec")
    torch.manual_seed(1)
    store, names = new_store(), {"item": ["seen", "bought"], "user": ["viewer"]}
    kind = torchrec.PoolingType[pooling.upper()]
    configs = [
        torchrec.EmbeddingBagConfig(ROWS, DIMS[t], t, feature_names=names[t], pooling=kind)
        for t in DIMS
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)
    theirs.load_state_dict({f"embedding_bags.{t}.weight": w for t, w in rows_of(store).items()})
    ours = zch.EmbeddingCollection(
        store, {name: zch.Feature(t, pooling) for t in DIMS for name in names[t]}
    )
    batch = torchrec.KeyedJaggedTensor(
        ["viewer", "unused", "bought", "seen"],
        torch.randint(ROWS, (14,)),
        weights=torch.rand(14) if weighted else None,
        lengths=torch.tensor([1, 1, 2, 0, 0, 4, 5, 1]),
    )
    outputs = [ours(batch), theirs(batch).to_dict()]
    torch.testing.assert_close(*outputs)
    for one in outputs:
        backward(one)
    zch.StoreOptimizer(store).step()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    torch.testing.assert_close(rows_of(store), {t: theirs.embedding_bags[t].weight for t in DIMS})


@pytest.mark.cuda
def test_outputs_land_on_the_device_of_their_ids():
    store, ids = new_store(), torch.arange(6).view(2, 3)
    outputs = zch.EmbeddingCollection(store, FEATURES).cuda()({"max": ids.cuda(), "sum": ids})
    assert {name: out.device.type for name, out in outputs.items()} == {"max": "cuda", "sum": "cpu"}
    outputs["max"].sum().backward()
    zch.StoreOptimizer(store).step()
    assert store.stats()["item"].rows == 5


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([1, 2], "must be a dict"),
        ({"veiwer": [1]}, "veiwer"),
        ({"viewer": [1.5]}, "viewer"),
        ({"sum": [1, 2]}, "'sum'.*without offsets"),
        ({"sum": ([1, 2], [0, 3])}, "'sum'.*reach 3"),
        ({"sum": ([1, 2], [0], torch.ones(3))}, "shape"),
        ({"mean": ([1, 2], [0], torch.ones(2))}, 'need "sum"'),
        ({"viewer": (1, 2, 3, 4)}, "a tuple is"),
    ],
)
def test_bad_input(inputs, message):
    with pytest.raises(zch.InvalidInput, match=message):
        zch.EmbeddingCollection(new_store(), FEATURES)(inputs)


def test_bad_declarations():
    for features, message in (({}, "features must be"), ({"a": "shop"}, "shop")):
        with pytest.raises(zch.InvalidInput, match=message):
            zch.EmbeddingCollection(new_store(), features)
    with pytest.raises(zch.InvalidInput, match="median"):
        zch.Feature("item", "median")
