"""The test vectors of docs/formats.md, against the product and against the reference."""

from pathlib import Path

import formula_reference as ref
import numpy as np
import pytest
import torch
from dictionary_model import StoreModel, assert_same_bits

import zch
from zch import init, optim
from zch.core.native import core

MIXES = [
    (0, "0000000000000000", 0),
    (1, "5692161d100b05e5", 229),
    (-1, "b4d055fcf2cbbd7b", 123),
    (9223372036854775807, "5a682afe7965debd", 445),
    (-9223372036854775808, "25c26ea579cea98a", 138),
]
KEYS = [
    ("", -1205034819632174695),
    ("85123A", 553642613844011859),
    ("BANK CHARGES", 3531650395128457204),
    ("café", -7331673579364787606),
]
QUOTAS = [(1, 1), (10, 3), (1000, 13), (100000, 204)]
INITS = [
    (init.Uniform(-0.05, 0.05), "3d22f392 3cb123b0 bb88a7f3"),
    (init.Normal(0.0, 0.05), "3d81f99b 3cea2a3d bbab960b"),
    (init.Zeros(), "00000000 00000000 00000000"),
]
OPTIMIZERS = [
    (optim.SGD(0.1), "bdae8637 bda083e2 3d3bb7cf"),
    (optim.SGD(0.1, momentum=0.9, weight_decay=0.01), "be337016 3dcf963b 3a69bf80"),
    (optim.Adagrad(0.1), "bdacfede 3d1d5ca4 bc714c68"),
    (optim.RowwiseAdagrad(0.1), "bd400085 3d23ed54 3b167540"),
    (optim.Adam(0.1, weight_decay=0.01), "be12ad6f 3dc64ef5 bd8a46f5"),
    (optim.AdamW(0.1), "be12b1c0 3dc60fea bd8a241e"),
    (optim.RowwiseAdam(0.1, weight_decay=0.01), "bd96f632 3e086920 bcc3455d"),
    (optim.FTRL(0.1, l1=0.75, l2=0.5), "bba0e55c 00000000 00000000"),
]
CHECKSUMS = [
    (229, "0 0 0 0 d0c1941b95b28c60"),
    (290, "d5a6f8c838df27c8 1e44d970e36fbff7 bbee2cbe34cff94d ba0313677c896551 0"),
]
DIGEST = "3ae2027462ffc87bab4f722846e3d447d7e6e8c3c8d56a80111b631d9372e90c"
PAGE = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")


def bits(row):
    return " ".join(f"{word:08x}" for word in np.asarray(row).view(np.uint32))


def test_the_page_has_these_vectors():
    rows = [*MIXES, *QUOTAS, *CHECKSUMS, *(row[1:] for row in KEYS + INITS + OPTIMIZERS), [DIGEST]]
    for row in rows:
        assert " | ".join(f"`{cell}`" for cell in row) in PAGE


@pytest.mark.parametrize(("id_", "mixed", "bucket"), MIXES)
def test_mix_and_bucket(id_, mixed, bucket):
    assert core.mix(id_ % 2**64) == ref.mix(id_) == int(mixed, 16)
    assert zch.bucket_of(id_).item() == ref.bucket(id_) == bucket


@pytest.mark.parametrize(("key", "id_"), KEYS)
def test_ids_of(key, id_):
    assert zch.ids_of([key, key.encode(), id_]).tolist() == [id_] * 3


def test_quotas():
    for capacity, quota in [*QUOTAS, *((n, ref.quota(n)) for n in range(2, 5000, 97))]:
        store = zch.Store([zch.Table("t", 1, capacity=capacity)])
        assert store.stats()["t"].max_rows == 768 * quota == 768 * ref.quota(capacity)


@pytest.mark.parametrize(("initializer", "vector"), INITS)
def test_initial_vectors(initializer, vector):
    table = zch.Table("user", 3, init=initializer)
    row = zch.Store([table], seed=7).lookup({"user": 42})["user"]
    assert bits(row) == bits(ref.initial(table, 7, 42)) == vector


def test_normal_is_the_quantile_of_uniform_also_in_the_tails():
    tables = [zch.Table("é", 999, init=each) for each in (init.Uniform(-1, 1), init.Normal(0, 1))]
    u, z = (zch.Store([table], seed=-1).lookup({"é": range(100)})["é"] for table in tables)
    assert z.abs().max() > 4
    assert_same_bits(z, [ref.initial(tables[1], -1, id_) for id_ in range(100)])
    torch.testing.assert_close(z.double(), 2**0.5 * u.double().erfinv(), rtol=1e-5, atol=0)


def test_gradients_are_summed_in_batch_order():
    store = zch.Store([zch.Table("t", 1, optimizer=optim.SGD(1.0), init=init.Zeros())])
    rows = torch.tensor([[1e8], [1], [-1e8], [1]])
    store.update({"t": ([1] * 4 + [2] * 4, torch.cat([rows, rows.flip(0)]))})
    assert store.export("t")[1].tolist() == [[-1], [0]]


@pytest.mark.parametrize(("optimizer", "weights"), OPTIMIZERS)
def test_optimizers(optimizer, weights):
    tables = [zch.Table("user", 3, optimizer=optimizer)]
    store, model = zch.Store(tables, seed=7), StoreModel(tables, seed=7)
    for gradient in np.array([[[1, -2, 0.5]], [[0.25, 3, -1]]], np.float32):
        store.update({"user": ([42], gradient)})
        model.update({"user": ([42], gradient)})
    assert bits(store.lookup({"user": 42})["user"]) == bits(model.tables["user"].row(42)) == weights


def test_checksums_and_digest():
    tables = [zch.Table("user", 3, capacity=1000, min_count=2)]
    store, model = zch.Store(tables, seed=7), StoreModel(tables, seed=7)
    for each in (store, model):
        each.update({"user": ([42, 42, 1], np.ones((3, 3), np.float32))})
    sums = {("user", bucket): [int(x, 16) for x in text.split()] for bucket, text in CHECKSUMS}
    assert model.checksums() == sums
    assert model.head() in PAGE
    assert store.digest() == ref.digest(model.head(), sums) == DIGEST
