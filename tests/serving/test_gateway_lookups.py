"""A gateway's rows have the bits that the Python interface gives."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gateway_support import KNOWN, lookup, same_bits, tables_of

import zch


@pytest.mark.parametrize("missing", ["initial", "zeros"])
def test_plain_rows(served, missing):
    ids = [*KNOWN, *range(5000), *KNOWN]
    features = [("item", ids), ("user", ids[:9]), ("item", ids[::-3]), ("wide", [])]
    reply = lookup(
        served.address, *({"table": t, "ids": i} for t, i in features), missing=missing.upper()
    )
    assert reply.step == served.store.step
    for result, (table, part) in zip(reply.features, features, strict=True):
        rows = served.store.lookup({table: part}, missing=missing)[table]
        assert result.dim == rows.shape[1] and same_bits(result.values, rows)
        assert list(result.found) == served.store.contains(table, part).tolist()


def test_texts_are_hashed_as_by_ids_of(served):
    texts = ["café", "", "BANK CHARGES", "7"]
    (result,) = lookup(served.address, {"table": "user", "texts": texts}).features
    assert same_bits(result.values, served.store.lookup({"user": zch.ids_of(texts)})["user"])
    assert list(result.found) == [True, False, False, False]


@pytest.mark.parametrize(
    ("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)]
)
@pytest.mark.parametrize("lengths", [[0, 3, 1, 0, 0, 700, 7, 0], [0, 0], [1]])
def test_pooled_rows(served, mode, weighted, lengths):
    random = torch.Generator().manual_seed(1)
    ids = torch.randint(80, 170, (sum(lengths),), generator=random)
    weights = torch.randn(len(ids), generator=random) if weighted else None
    feature = {"table": "item", "ids": ids.tolist(), "pooling": mode.upper(), "lengths": lengths}
    if weighted:
        feature["weights"] = weights.tolist()
    _, result = lookup(served.address, {"table": "item", "ids": KNOWN}, feature).features
    offsets = torch.tensor([0, *lengths[:-1]]).cumsum(0)
    with torch.no_grad():
        expected = zch.EmbeddingBag(served.store, "item", mode=mode)(ids, offsets, weights)
    assert same_bits(result.values, expected) and len(result.found) == len(ids)


@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
@pytest.mark.parametrize("padding", [0, -1])
def test_padded_sequences(served, mode, padding):
    ids = torch.tensor([[7, 100, padding], [padding] * 3, [0, -1, 9999]])
    feature = {"table": "item", "ids": ids.flatten().tolist(), "padding_idx": padding}
    if mode:
        feature |= {"pooling": mode.upper(), "lengths": [3] * 3}
    (result,) = lookup(served.address, feature).features
    module = zch.EmbeddingCollection(served.store, {"f": zch.Feature("item", mode, padding)})
    assert same_bits(result.values, module({"f": ids})["f"].detach())
    assert list(result.found) == ((ids != padding) & (ids != 9999)).flatten().tolist()


def test_a_maximum_of_zeros_keeps_the_sign_of_the_first(served):
    rows = torch.tensor([[0.0, -0.0, -1.0], [-0.0, 0.0, -0.0]])
    served.store.assign("user", [-50, -51], rows)
    bags = torch.tensor([[-50, -51], [-51, -50]])
    feature = {"table": "user", "ids": bags.flatten().tolist(), "pooling": "MAX", "lengths": [2, 2]}
    with torch.no_grad():
        expected = zch.EmbeddingBag(served.store, "user", mode="max")(bags)
    assert same_bits(lookup(served.address, feature).features[0].values, expected)


def test_a_lookup_of_nothing_has_the_current_step(served):
    for features in ([], [{"table": "user"}], [{"table": "user", "pooling": "MAX"}]):
        served.store.update({})
        reply = lookup(served.address, *features)
        assert reply.step == served.store.step
        assert [(f.dim, len(f.values)) for f in reply.features] == [(3, 0)] * len(features)


def test_a_lookup_during_training_sees_one_step(served):
    store, ids = served.store, list(range(-2000, -1980))

    def write_the_step(count):
        for _ in range(count):
            store.assign("user", ids, torch.full((len(ids), 3), store.step + 1.0))

    write_the_step(1)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(write_the_step, 60)
        while not training.done():
            reply = lookup(served.address, {"table": "user", "ids": ids})
            assert set(reply.features[0].values) == {reply.step}
        training.result()


def test_a_table_that_a_trainer_adds_is_listed_and_read(served):
    assert "late" not in tables_of(served.address)[1]
    zch.connect(served.workers, [zch.Table("late", dim=2)]).close()
    step, dims = tables_of(served.address)
    assert (step, dims["late"], list(dims)) == (served.store.step, 2, sorted(dims))
    zch.connect(served.workers, [zch.Table("later", dim=1)]).close()
    assert lookup(served.address, {"table": "later", "ids": [1]}).features[0].dim == 1
