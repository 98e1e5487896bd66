"""Bad input is refused with its cause, and changes nothing."""

import re
import tracemalloc

import formula_reference as ref
import numpy as np
import pytest
import torch
from torch import ones

import zch

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype):UserWarning")

CROWD = ref.ids_in_bucket(700, 20)
GOOD = {"item": ([5], ones(1, 2))}


def update(ids, gradients, **options):
    """The sound table comes first, and must not be updated either."""
    return lambda store: store.update({**GOOD, "user": (ids, gradients)}, **options)


def lookup(ids):
    return lambda store: store.lookup({"user": ids})


def nested(*parts):
    return torch.nested.nested_tensor(list(parts))


CALLS = [
    (lambda s: s.lookup({"usr": [1]}), "no table 'usr'; did you mean 'user'"),
    (lambda s: s.update({**GOOD, "x": ([1], ones(1, 2))}), "no table 'x'"),
    (lambda s: s.contains("x", [1]), "no table 'x'"),
    (lambda s: s.assign("x", [1], ones(1, 2)), "no table 'x'"),
    (lambda s: s.remove("x", [1]), "no table 'x'"),
    (lambda s: s.export(["user"]), "no table ['user']"),
    (lambda s: s.lookup([1]), "must be a dict"),
    (lambda s: s.lookup({"user": [1]}, missing="nan"), "missing must be one of"),
    (lambda s: s.export("user", buckets=range(769)), "buckets must be a range"),
    (lookup(ones(1)), "'user' have dtype torch.float32"),
    (lookup(np.ones(1)), "dtype float64"),
    (lookup([1, 2.0]), "include 2.0"),
    (lookup(torch.tensor([True])), "dtype bool"),
    (lookup(["a"]), "zch.ids_of"),
    (lookup(None), "include None"),
    (lookup([2**64]), "does not fit in 64 bits"),
    (lookup([[1], [2, 3]]), "rectangular"),
    (lookup(np.ma.array([1, 2], mask=[0, 1])), "masked"),
    (lookup(ones(2, dtype=torch.int64, device="meta")), "dense tensor"),
    (lambda s: lookup(ones(2, 2).long().to_sparse_csr())(s), "dense tensor"),
    (update([1.5], ones(1, 4)), "include 1.5"),
    (update([1, 2], ones(2, 3)), "shape (2, 4), one row per ID, not (2, 3)"),
    (update([1], ones(4)), "shape (1, 4)"),
    (update([], ones(1, 4)), "shape (0, 4)"),
    (update([1], None), "shape (1, 4)"),
    (update([1], ones(1, 4, dtype=torch.complex64)), "real numbers"),
    (update([1], np.ma.array(np.ones((1, 4)), mask=True)), "masked"),
    (lambda s: update([1], nested(ones(4)))(s), "dense tensor"),
    (update([1, 8], torch.tensor([[0.0] * 4, [0, 0, 0, np.nan]])), "ID 8 is not finite"),
    (update([8], -np.inf * ones(1, 4)), "ID 8 is not finite"),
    (update([8, 8], 3e38 * ones(2, 4)), "ID 8 is not finite"),
    (update([8], np.full((1, 4), 1e300)), "ID 8 is not finite"),
    (update([1], ones(1, 4), lr=-1), "lr must be a finite number, at least 0"),
    (update([1], ones(1, 4), lr={"user": np.nan}), "'user': lr must be"),
    (update([1], ones(1, 4), lr={"x": 0.1}), "no table 'x'"),
    (update([1], ones(1, 4), clock=9), "clock=9 is before the store's clock of 10"),
    (update([1], ones(1, 4), clock=11.5), "clock must be an integer"),
    (update([1], ones(1, 4), clock=10**9), "allow_clock_leap"),
    (lambda s: s.update({"user": [1]}), "pair of (ids, grads)"),
    (lambda s: s.assign("user", [3, 4, 4], ones(3, 4)), "ID 4 is duplicated"),
    (lambda s: s.assign("user", [3], np.nan * ones(1, 4)), "NaN or infinity"),
    (lambda s: s.assign("user", [3], ones(1, 4), state=ones(1, 4)), "state must have shape (1, 1)"),
    (lambda s: s.assign("user", [3], ones(1, 4), state=-ones(1)), "negative sum of squares"),
    (lambda s: s.assign("item", [0, *CROWD], ones(21, 2)), "Raise the capacity of 10"),
]


@pytest.fixture(params=[1, 4])
def store(request):
    tables = [zch.Table("user", 4, ttl=5), zch.Table("item", 2, capacity=10)]
    with zch.Store([*tables, zch.Table("wide", 16_384)], world_size=request.param) as store:
        store.update({"user": ([1, 2], ones(2, 4)), **GOOD}, clock=10)
        yield store


@pytest.mark.parametrize(("call", "cause"), CALLS, ids=[cause for _, cause in CALLS])
def test_a_refused_call_changes_nothing(store, call, cause):
    before = store.digest()
    with pytest.raises(zch.InvalidInput, match=re.escape(cause)):
        call(store)
    assert store.digest() == before
    store.update(GOOD)
    assert store.step == 2


@pytest.mark.parametrize(
    ("table", "ids"),
    [
        ("user", np.broadcast_to(np.int32(1), 2**28 + 1)),
        ("user", torch.tensor([1]).expand(2**40)),
        ("user", range(2**40)),
        ("user", range(2**70)),
        ("wide", np.arange(2**18 + 1)),
    ],
)
def test_sizes_are_refused_before_allocating(store, table, ids):
    before = store.digest()
    tracemalloc.start()
    try:
        with pytest.raises(zch.InvalidInput, match=r"limit of .* split the batch"):
            store.lookup({table: ids})
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert store.digest() == before
