"""A delta is added only to a checkpoint that the store came from."""

import copy
import dataclasses
import multiprocessing
import resource

import pytest
from checkpoint_support import (
    EXTRA,
    contents,
    delta_paths,
    digest_at,
    litter,
    small_store,
    train,
)

import zch
from zch.checkpoint.manifest import MAX_DELTAS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_adds_a_delta(store, path):
    before = len(delta_paths(path))
    store.save(path, delta=True)
    assert (len(delta_paths(path)), digest_at(path)) == (before + 1, store.digest())


def assert_saves_in_full(store, path):
    with pytest.warns(RuntimeWarning, match="did not come from the checkpoint"):
        store.save(path, delta=True)
    assert (delta_paths(path), litter(path), digest_at(path)) == ([], set(), store.digest())
    assert zch.load_extra(path) is None  # It belonged to other rows.
    assert_adds_a_delta(train(store, 1), path)


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("steps", [0, 2, 3])
def test_after_a_restore_to_an_earlier_step(tmp_path, start_workers, served, steps):
    small_store().save(tmp_path / "early")
    with zch.connect(start_workers(1).addresses) if served else small_store() as store:
        store.restore(tmp_path / "early")
        train(store, 2).save(tmp_path / "chain", extra=EXTRA)
        store.restore(tmp_path / "early")
        assert_saves_in_full(train(store, steps, 5), tmp_path / "chain")


def test_after_a_restore_to_a_later_step_of_the_same_run(tmp_path):
    store = small_store()
    store.save(tmp_path / "chain")
    store.remove("user", range(-1000, 1000))
    store.save(tmp_path / "later")
    store.restore(tmp_path / "later")  # It forgets the removals.
    assert_adds_a_delta(store, tmp_path / "chain")


def test_another_run(tmp_path):
    small_store().save(tmp_path, extra=EXTRA)
    assert_saves_in_full(train(small_store(steps=0), 3, 5), tmp_path)


@pytest.mark.parametrize("branch", [copy.deepcopy, zch.Store.load])
def test_two_branches_of_one_run(tmp_path, branch):
    first = small_store()
    first.save(tmp_path)
    second = branch(first if branch is copy.deepcopy else tmp_path)
    assert_adds_a_delta(train(first, 1), tmp_path)
    assert_saves_in_full(train(second, 2, 5), tmp_path)


def test_a_forked_copy_is_another_run(tmp_path):
    store = small_store()
    store.save(tmp_path)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: train(store, 1).save(tmp_path, delta=True)
    )
    child.start()
    child.join()
    assert (child.exitcode, len(delta_paths(tmp_path)) > 0) == (0, True)
    assert_saves_in_full(train(store, 2, 5), tmp_path)


def test_a_table_that_was_changed_and_changed_back(tmp_path):
    store, path = small_store(steps=4), tmp_path / "chain"
    table = store.tables["user"]
    store.save(path)
    store.restore(path, tables=[dataclasses.replace(table, ttl=1)], allow_drop=True)
    store.save(tmp_path / "pruned")
    store.restore(tmp_path / "pruned", tables=[table])
    assert_saves_in_full(store, path)


@pytest.mark.parametrize(("name", "dim", "seed"), [("user", 3, 1), ("user", 4, 0), ("item", 3, 0)])
def test_another_store_is_left_alone(tmp_path, name, dim, seed):
    zch.Store([zch.Table(name, dim)], seed=seed).save(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(zch.CheckpointError, match=r"holds another store.*without delta=True"):
        small_store().save(tmp_path, delta=True)
    assert contents(tmp_path) == before


def test_two_directories_and_their_extra(tmp_path):
    store = small_store()
    for name in "abab":
        train(store, 1).save(tmp_path / name, delta=True, extra=EXTRA if store.step < 5 else None)
        assert digest_at(tmp_path / name) == store.digest()
        assert zch.load_extra(tmp_path / name) == EXTRA
    store.save(tmp_path / "a", delta=True, extra={"epoch": 4})
    assert (zch.load_extra(tmp_path / "a"), litter(tmp_path / "a")) == ({"epoch": 4}, set())
    assert [len(delta_paths(tmp_path / name)) for name in "ab"] == [2, 1]


def test_the_longest_chain_loads_with_few_descriptors_and_is_then_replaced(tmp_path):
    store = small_store(world_size=1)
    store.save(tmp_path, extra=EXTRA)
    for number in range(MAX_DELTAS):
        store.remove("user", [number])
        store.save(tmp_path, delta=True)
    assert len(delta_paths(tmp_path)) == MAX_DELTAS
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_DELTAS, allowed[1]))
    try:
        assert digest_at(tmp_path) == store.digest()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, allowed)
    train(store, 1).save(tmp_path, delta=True)
    assert (delta_paths(tmp_path), litter(tmp_path)) == ([], set())
    assert (digest_at(tmp_path), zch.load_extra(tmp_path)) == (store.digest(), EXTRA)


def test_a_table_that_has_not_changed_costs_a_delta_nothing(tmp_path):
    store = zch.Store([zch.Table("idle", 1, ttl=1), zch.Table("busy", 1)])
    for name in ("idle", "busy", "busy"):
        store.update({name: ([1], [[1.0]])})
    store.save(tmp_path)
    store.update({"busy": ([1], [[1.0]])})
    assert_adds_a_delta(store, tmp_path)
    assert b"idle/" not in delta_paths(tmp_path)[0][0].read_bytes()
    assert zch.Store.load(tmp_path).stats()["idle"].expired == 1


def test_an_embedded_store_rolls_back_to_a_copy_of_itself(tmp_path):
    store = zch.Store([zch.Table("t", 1)])
    store.update({"t": ([1], [[1.0]])})
    earlier = copy.deepcopy(store)
    store.update({"t": ([2], [[1.0]])})
    store.save(tmp_path)
    with pytest.warns(RuntimeWarning, match="saved in full"):
        earlier.save(tmp_path, delta=True)
    assert zch.Store.load(tmp_path).digest() == earlier.digest()
