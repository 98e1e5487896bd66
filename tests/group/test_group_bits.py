"""N ranks give the bits of N trainers on workers, and of the dictionary model."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from dictionary_model import random_run
from formula_reference import ids_in_bucket
from golden_runs import RUNS, TABLES, hash_of
from group_support import counting_collectives, group_store, team_run

import zch

GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "digests.json").read_text())


def run_on_group(options):
    with group_store(seed=11, **options) as store:
        return team_run(store, dist.get_rank())


@pytest.mark.parametrize(
    ("size", "wire_dtype", "backend"),
    [
        (1, "bfloat16", "native"),
        (2, "float32", "native"),
        (3, "bfloat16", "native"),
        pytest.param(4, "float32", "native", marks=pytest.mark.slow),
        pytest.param(8, "float32", "native", marks=pytest.mark.slow),
        pytest.param(2, "float32", "torch", marks=pytest.mark.slow),
    ],
)
def test_ranks_see_what_trainers_on_workers_see(size, wire_dtype, backend, on_ranks, start_workers):
    addresses = start_workers(1, [f"--backend={backend}"]).addresses

    def train(rank):
        options = {"rank": rank, "trainers": size, "wire_dtype": wire_dtype}
        with zch.connect(addresses, TABLES, seed=11, **options) as store:
            return team_run(store, rank)

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(size) as pool:
        expected = list(pool.map(train, range(size)))
    assert on_ranks(size, run_on_group, {"wire_dtype": wire_dtype, "backend": backend}) == expected


def golden_runs():
    return {name: hash_of(name, group_store(seed=11)) for name in RUNS}


@pytest.mark.slow
def test_one_rank_gives_the_first_releases_hashes(on_ranks):
    assert on_ranks(1, golden_runs) == [{name: GOLDEN[name] for name in RUNS}]


def fbgemm_digest(embedded):
    tables, ids = [zch.Table("t", 8)], torch.arange(100)
    where = {"backend": "fbgemm", **({} if embedded else {"group": dist.group.WORLD})}
    with zch.Store(tables, **where) as store:
        for _ in range(2):
            gradients = {"t": (ids.numpy(), store.lookup({"t": ids})["t"].numpy())}
            (store if embedded else Spread(store)).update(gradients)
        return store.digest()


@pytest.mark.slow
def test_the_fbgemm_backend(on_ranks):
    pytest.importorskip("fbgemm_gpu")
    assert on_ranks(2, fbgemm_digest, False) == [fbgemm_digest(True)] * 2


class Spread:
    """A store whose ranks each bring some of an update's IDs, so that it equals one trainer's."""

    def __init__(self, store):
        self._store = store

    def __getattr__(self, name):
        return getattr(self._store, name)

    def update(self, gradients, **options):
        own, size = {}, dist.get_world_size()
        for name, (ids, rows) in gradients.items():
            mine = np.array(ids, np.int64) % size == dist.get_rank()
            own[name] = np.array(ids, np.int64)[mine], size * rows[mine]
        self._store.update(own, **options)


def follow_the_model():
    tables = [
        zch.Table("a", 5, capacity=10, min_count=2, ttl=9, eviction="lfu"),
        zch.Table("b", 16, optimizer=zch.optim.Adam(0.1)),
    ]
    universe = [*range(20), *ids_in_bucket(767, 40), -(2**63)]
    with warnings.catch_warnings(action="ignore"), group_store(tables, seed=3) as store:
        return random_run(tables, universe, 80, 3, None, True, Spread(store))["a"].evicted


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_the_dictionary_model(size, on_ranks):
    assert all(on_ranks(size, follow_the_model))


def count_collectives(tables):
    with counting_collectives() as start:
        store = group_store([zch.Table(f"t{n}", 4 + n % 3) for n in range(tables)])
    module = zch.EmbeddingCollection(store, {name: name for name in store.tables})
    optimizer = zch.StoreOptimizer(store)
    with counting_collectives() as lookup:
        outputs = module(dict.fromkeys(store.tables, torch.arange(20)))
    with counting_collectives() as step:
        sum(rows.sum() for rows in outputs.values()).backward()
        optimizer.step()
    with counting_collectives() as local:
        module.state_dict(), store.step, store.tables, store.seed, repr(store)
    return [len(start), len(lookup), len(step), len(local)]


@pytest.mark.slow
def test_the_number_of_collectives_is_fixed(on_ranks):
    one, many = (on_ranks(2, count_collectives, tables) for tables in (1, 1000))
    assert one == many and one[0][1:] == [3, 3, 0]


def bytes_sent(repeats):
    store, ids = group_store([zch.Table("t", 64)]), torch.arange(1000).repeat(repeats)
    with counting_collectives() as sent:
        store.update({"t": (ids, store.lookup({"t": ids})["t"])})
    return sum(sent)


def test_only_the_other_ranks_distinct_ids_travel(on_ranks):
    once, often = (sum(on_ranks(2, bytes_sent, repeats)) for repeats in (1, 20))
    assert once == often < 1000 * (2 * 256 + 21) + 4000


def train_in_pairs():
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    if dist.get_rank() % 2:  # Each pair makes stores without the other.
        group_store(group=pairs[1]).close()
    with group_store(seed=11, group=(pair := pairs[dist.get_rank() % 2])) as store:
        return team_run(store, pair.rank())


@pytest.mark.slow
def test_groups_within_a_job(on_ranks):
    first, second = on_ranks(2, run_on_group, {})
    assert on_ranks(4, train_in_pairs) == [first, first, second, second]
