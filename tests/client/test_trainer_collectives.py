"""`assign`, `remove`, `save` and `restore`, called by all trainers."""

import time

import pytest
import torch
from trainer_support import DIM, TABLES, outcomes, push, together

import zch
from zch.client import saving


def rows_of(ids):
    return torch.tensor(ids, dtype=torch.float32).reshape(-1, 1).expand(-1, DIM)


def test_assign_and_remove_take_the_union(team):
    stores, alone = team(3), zch.Store(TABLES)
    shares = [[1, 2, 3], [], [3, 4, 5]]
    together(stores, lambda rank, store: store.assign("adam", shares[rank], rows_of(shares[rank])))
    together(stores, lambda rank, store: store.remove("adam", shares[rank][:1] * 2))
    together(stores, lambda rank, store: store.assign("adam", [], []))
    alone.assign("adam", [1, 2, 3, 4, 5], rows_of([1, 2, 3, 4, 5]))
    alone.remove("adam", [1, 3])
    alone.assign("adam", [], [])
    assert stores[1].digest() == alone.digest()


def test_a_trainer_with_nothing_to_assign_needs_no_state(team):
    stores, alone = team(2), zch.Store(TABLES)

    def assign(store):
        store.assign("plain", [1], rows_of([1]), state=rows_of([2]))

    together(stores, lambda rank, store: assign(store) if rank else store.assign("plain", [], []))
    assign(alone)
    assert stores[0].digest() == alone.digest()


def test_restore_takes_all_trainers_back_to_the_save(team, tmp_path):
    stores, path = team(3), tmp_path / "saved"

    def run(rank, store):
        push(store, [rank, 9], clock=10)
        store.save(path, extra={"rank": rank})
        assert zch.load_extra(path) == {"rank": 0}
        push(store, [rank + 1], clock=11)
        first = store.digest()
        push(store, [20], clock=12)
        store.restore(path)
        assert store.step == 1
        push(store, [rank + 1], clock=11)
        return first, store.digest()

    assert len({digest for pair in together(stores, run) for digest in pair}) == 1


def test_a_save_may_outlast_the_timeout(team, tmp_path, monkeypatch):
    timeout, save = 3, saving.Save.run
    stores = team(2, timeout=timeout)

    def slow_save(*arguments):
        time.sleep(timeout + 1)
        save(*arguments)

    def run(rank, store):
        push(store, [rank])
        store.save(tmp_path / "slow")
        return zch.Store.load(tmp_path / "slow").digest()

    monkeypatch.setattr(saving.Save, "run", slow_save)
    assert together(stores, run) == [stores[0].digest()] * 2


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda store, path: store.save(path / "file" / "below"), zch.CheckpointError),
        (lambda store, path: store.save(path / "new", extra=object()), zch.InvalidInput),
        (lambda store, path: store.restore(path / "absent"), zch.CheckpointError),
    ],
)
def test_a_failure_on_rank_0_reaches_all(team, tmp_path, call, error):
    stores = team(3)
    (tmp_path / "file").touch()
    together(stores, lambda rank, store: push(store, [rank]))
    before = stores[0].digest()
    first, *others = outcomes(stores, lambda rank, store: call(store, tmp_path))
    assert isinstance(first, error)
    assert [(type(e), str(e)) for e in others] == [(error, f"on trainer 0: {first}")] * 2
    assert stores[0].digest() == before
    together(stores, lambda rank, store: push(store, [rank]))
    assert [store.step for store in stores] == [2] * 3


@pytest.mark.parametrize("culprit", [0, 1])
def test_bad_tables_in_one_trainers_restore_reach_all(team, tmp_path, culprit):
    stores = team(2, timeout=10)
    together(stores, lambda rank, store: push(store, [rank]))

    def restore(rank, store):
        store.restore(tmp_path / "blank", tables=TABLES * 2 if rank == culprit else None)

    errors = outcomes(stores, restore)
    assert [type(error) for error in errors] == [zch.InvalidInput] * 2
    assert f"trainer {culprit}" in str(errors[1 - culprit])
    assert [store.step for store in stores] == [1, 1]
