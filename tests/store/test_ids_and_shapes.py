"""Every ID has a row of its own, in whatever form it comes."""

import formula_reference as ref
import numpy as np
import pytest
import torch
from dictionary_model import StoreModel, assert_agrees, assert_same_bits

import zch

AWKWARD = sorted(
    {0, -1, 2**63 - 1, -(2**63)}
    | {k * stride for stride in (768, 1024, 2**22, 2**32) for k in range(-5000, 5000)}
)


@pytest.mark.parametrize("world_size", [1, 6])
@pytest.mark.parametrize("ids", [AWKWARD, ref.ids_in_bucket(5, 100_000)], ids=["awkward", "crowd"])
def test_no_two_ids_share_a_row(ids, world_size):
    table = zch.Table("t", 1, optimizer=zch.optim.SGD(1.0), init=zch.init.Zeros())
    store, ids = zch.Store([table], world_size=world_size), torch.tensor(ids)
    marks = torch.arange(1.0, len(ids) + 1)[:, None]
    store.update({"t": (ids, -marks)})
    assert store.stats()["t"].rows == len(ids)
    assert torch.equal(store.lookup({"t": ids})["t"], marks)
    store.remove("t", ids[::2])
    marks[::2] = 0
    assert torch.equal(store.lookup({"t": ids})["t"], marks)


def test_as_many_ids_as_the_capacity_fit():
    store = zch.Store([zch.Table("t", 1, capacity=len(AWKWARD), eviction=None)])
    store.update({"t": (AWKWARD, torch.ones(len(AWKWARD), 1))})
    assert store.export("t")[0].tolist() == AWKWARD


FORMS = {
    "int32": (torch.tensor([3, -1, 3], dtype=torch.int32), [3, -1, 3]),
    "uint8": (torch.tensor([255, 0], dtype=torch.uint8), [255, 0]),
    "uint64": (np.array([2**64 - 1, 2**63], np.uint64), [-1, -(2**63)]),
    "uint64 tensor": (torch.tensor([2**64 - 1], dtype=torch.uint64), [-1]),
    "big-endian": (np.array([1, 258], ">i8"), [1, 258]),
    "list of both signs": ([-2, 2**63 + 1], [-2, 1 - 2**63]),
    "nested list": ([[1, 2], [2, 4]], [[1, 2], [2, 4]]),
    "range": (range(3), [0, 1, 2]),
    "transposed": (torch.arange(6).view(2, 3).T, [[0, 3], [1, 4], [2, 5]]),
    "expanded": (torch.tensor([7]).expand(3), [7, 7, 7]),
    "reversed": (np.arange(5)[::-2], [4, 2, 0]),
    "read-only": (np.frombuffer(bytes(16), np.int64), [0, 0]),
    "0-d": (torch.tensor(9), 9),
    "int": (9, 9),
    "empty list": ([], []),
    "empty tensor": (torch.tensor([]), []),
    "empty 2-d": (np.empty((2, 0), np.int64), [[], []]),
}


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize(("ids", "plain"), FORMS.values(), ids=FORMS)
def test_forms_of_ids(ids, plain, world_size):
    tables, plain = [zch.Table("t", 3)], np.array(plain, np.int64)
    store, model = zch.Store(tables, world_size=world_size), StoreModel(tables)
    flat = plain.reshape(-1).tolist()
    gradients = np.random.default_rng(0).random((*plain.shape, 6), np.float32)[..., ::2]
    store.update({"t": (ids, gradients)})
    model.update({"t": (flat, gradients.reshape(-1, 3))})
    assert_agrees(store, model, flat)
    rows = store.lookup({"t": ids})["t"]
    assert (rows.shape, rows.dtype) == ((*plain.shape, 3), torch.float32)
    assert_same_bits(rows, [model.tables["t"].row(id_) for id_ in flat])
    assert store.contains("t", ids).tolist() == np.ones(plain.shape, bool).tolist()
    buckets = np.reshape([ref.bucket(id_) for id_ in flat], plain.shape)
    assert zch.bucket_of(ids).tolist() == buckets.tolist()
    assert zch.ManagedCollisionHash(10)(ids).shape == plain.shape
    store.remove("t", ids)
    assert (store.step, store.stats()["t"].rows) == (2, 0)


@pytest.mark.parametrize("dim", [1, 3, 2049, 16_384])
@pytest.mark.parametrize("optimizer", [zch.optim.RowwiseAdagrad(), zch.optim.Adam()])
def test_dims(dim, optimizer):
    tables, ids = [zch.Table("t", dim, optimizer=optimizer)], [1, 2, 1]
    store, model = zch.Store(tables, world_size=2), StoreModel(tables)
    gradients = np.random.default_rng(dim).standard_normal((3, dim), np.float32)
    for each in (store, model, store, model):
        each.update({"t": (ids, gradients)})
    assert_agrees(store, model, [1, 3])


def test_export_by_buckets_partitions_the_table():
    store = zch.Store([zch.Table("t", 2)], world_size=4)
    store.update({"t": (range(2000), torch.ones(2000, 2))})
    for part in (range(0), range(1), range(100, 500), range(767, 768), range(768, 768)):
        ids, weights = store.export("t", buckets=part)
        assert ids.tolist() == [id_ for id_ in range(2000) if ref.bucket(id_) in part]
        assert_same_bits(weights, store.lookup({"t": ids})["t"])


def test_results_and_arguments_share_no_memory_with_the_store():
    store, ids, rows = zch.Store([zch.Table("t", 64)]), torch.arange(2000), torch.ones(2000, 64)
    store.assign("t", ids, rows)
    before, kept = store.digest(), store.lookup({"t": ids})["t"]
    for tensor in (store.lookup({"t": ids})["t"], *store.export("t"), rows, ids):
        tensor.zero_()
    assert store.digest() == before
    assert kept.eq(1).all()
