"""Random runs, in which the store must equal the dictionary model bit for bit."""

import formula_reference as ref
import numpy as np
import pytest
from dictionary_model import StoreModel, assert_agrees, random_run
from plugin_optimizers import Lion

import zch
from zch.optim import FTRL, SGD, Adagrad, Adam, AdamW, RowwiseAdagrad, RowwiseAdam

pytestmark = pytest.mark.filterwarnings("ignore:.*capacity:RuntimeWarning")

OPTIMIZERS = [
    optimizer
    for decay in (0, 0.1)
    for optimizer in (
        SGD(0.1, weight_decay=decay),
        SGD(0.1, momentum=0.9, weight_decay=decay),
        Adagrad(0.1, weight_decay=decay),
        RowwiseAdagrad(0.1, eps=1e-3, weight_decay=decay),
        Adam(0.1, weight_decay=decay),
        AdamW(0.1, betas=(0.8, 0.95), weight_decay=decay),
    )
]
ALL_OPTIMIZERS = [*OPTIMIZERS, RowwiseAdam(0.1), RowwiseAdam(0.1, (0.8, 0.95), weight_decay=0.1)]
ALL_OPTIMIZERS += [FTRL(0.1), FTRL(0.1, l1=0.5, l2=0.1, beta=0.5)]
INITS = [zch.init.Uniform(-0.3, 0.7), zch.init.Normal(0.1, 2.0), zch.init.Zeros()]


@pytest.mark.parametrize("seed", range(len(ALL_OPTIMIZERS)), ids=list(map(repr, ALL_OPTIMIZERS)))
def test_growing_tables(seed, tmp_path):
    tables = [
        zch.Table(f"t{dim}", dim, optimizer=ALL_OPTIMIZERS[seed], init=init)
        for dim, init in zip(np.roll([3, 16, 37], seed).tolist(), INITS, strict=True)
    ]
    stats = random_run(tables, [0, -1, 2**63 - 1, -(2**63), *range(1, 60)], 30, seed, tmp_path)
    assert all(table.rows > 40 for table in stats.values())


@pytest.mark.parametrize("min_count", [1, 3])
@pytest.mark.parametrize("ttl_by", [None, "step", "clock"])
@pytest.mark.parametrize(
    ("capacity", "eviction"),
    [(10, "lfu"), (9000, "lru"), (9000, "lfu"), (9000, None), (None, None)],
)
def test_bounded_tables(capacity, eviction, ttl_by, min_count, tmp_path):
    seed = ref.mix(sum(map(ord, f"{capacity}{eviction}{ttl_by}{min_count}"))) % 1000
    ttl = ttl_by and 9
    options = dict(capacity=capacity, eviction=eviction, ttl=ttl, min_count=min_count)
    table = zch.Table("t", 2, optimizer=OPTIMIZERS[seed % len(OPTIMIZERS)], **options)
    crowds = zip(ref.ids_in_bucket(0, 100), ref.ids_in_bucket(767, 100), strict=True)
    universe = [1, 2, 3, *(id_ for pair in crowds for id_ in pair)]
    stats = random_run([table], universe, 120, seed, tmp_path, ttl_by == "clock")["t"]
    # The run must have met the rules that it is there for.
    assert (stats.evicted > 0) == (eviction is not None)
    assert (stats.expired > 0) == (ttl is not None)
    assert (stats.rejected > 0) == (capacity is not None) or eviction


@pytest.mark.parametrize("own_clock", [False, True])
def test_a_custom_optimizer_beside_a_fused_one(own_clock, tmp_path):
    bounds = {"capacity": 2000, "ttl": 4, "min_count": 2}
    tables = [zch.Table("a", 3), zch.Table("b", 3, optimizer=Lion(), **bounds)]
    tables += [zch.Table("c", 17, optimizer=Lion(0.5, (0.5, 0.75)), init=INITS[1])]
    universe = [*range(20), *ref.ids_in_bucket(767, 80)]
    stats = random_run(tables, universe, 80, 5, tmp_path, own_clock)["b"]
    assert stats.evicted and stats.expired and stats.rejected


@pytest.mark.parametrize("seed", range(3))
def test_tables_in_bfloat16(seed, tmp_path):
    optimizers = [*ALL_OPTIMIZERS[seed::3], Lion()]
    tables = [
        zch.Table(f"t{n}", dim, optimizer=optimizer, init=INITS[n % 3], dtype="bfloat16")
        for n, (dim, optimizer) in enumerate(
            zip([1, 16, 37, 4, 6, 3, 64], optimizers, strict=False)
        )
    ]
    tables += [zch.Table("wide", 16), zch.Table("full", 5, capacity=10, ttl=6, dtype="bfloat16")]
    assert random_run(tables, [*range(30), *ref.ids_in_bucket(767, 30)], 30, seed, tmp_path)[
        "full"
    ].evicted


@pytest.mark.parametrize(("world_size", "shared_memory"), [(1, "0"), (1, "1"), (2, "1")])
def test_steps_in_pieces_on_workers(world_size, shared_memory, start_workers, monkeypatch):
    monkeypatch.setenv("ZCH_SHARED_MEMORY", shared_memory)
    for limit in ("PIECE_BYTES", "SHARED_PIECE_BYTES", "LEAST_SHARED_BYTES"):
        monkeypatch.setattr(zch.limits, limit, 64)
    tables = [zch.Table("a", 5, capacity=10, min_count=2), zch.Table("b", 16, optimizer=Adam(0.1))]
    tables += [zch.Table("c", 7, dtype="bfloat16")]
    universe = [*range(20), *ref.ids_in_bucket(767, 40)]
    with zch.connect(start_workers(world_size).addresses, tables, seed=3) as store:
        assert random_run(tables, universe, 60, 3, None, served=store)["a"].evicted


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_a_long_run_in_one_large_bucket(eviction, tmp_path):
    table = zch.Table("t", 1, capacity=100_000, eviction=eviction)
    stats = random_run([table], ref.ids_in_bucket(400, 900), 450, 5, tmp_path)["t"]
    assert stats.evicted > 10 * ref.quota(100_000)


@pytest.mark.parametrize("capacity", [None, 10])
def test_pending_counts_are_bounded(capacity, tmp_path):
    tables = [zch.Table("t", 1, capacity=capacity, min_count=3)]
    store, model, crowd = zch.Store(tables), StoreModel(tables), ref.ids_in_bucket(9, 6000)
    for ids in (crowd[:5000], crowd[4000:], crowd[:9] * 3, crowd[5990:] * 2, crowd[:700]):
        for each in (store, model):
            each.update({"t": (ids, np.ones((len(ids), 1), np.float32))})
        store.save(tmp_path)
        store = zch.Store.load(tmp_path, world_size=3)
        assert_agrees(store, model, crowd[::500])
        assert 4000 < store.stats()["t"].pending <= 4096 + 4 * 19
