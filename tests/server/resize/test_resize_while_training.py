"""Trainers follow each move by themselves, and end with the digest of an undisturbed run."""

import concurrent.futures
import contextlib
import itertools

import numpy as np
import pytest
from churn import IDS, SEED, TABLES, embedded, take_step, train, undisturbed
from processes import wait_until
from resize_support import command, kill, move

import zch


@pytest.mark.parametrize(("trainers", "sizes"), [(1, (2, 4, 2)), (2, (3, 2))])
def test_moves_change_no_bit(start_workers, trainers, sizes):
    fleets, steps, last = [start_workers(size) for size in sizes], [0] * trainers, float("inf")

    def run(rank, store):
        while steps[rank] < last:
            take_step(store, steps[rank], rank, trainers)
            steps[rank] += 1

    def some_steps():
        goal = max(steps) + 5
        wait_until(lambda: min(steps) >= goal or any(future.done() for future in futures))

    with contextlib.ExitStack() as stack:
        options = {"seed": SEED, "trainers": trainers}
        stores = [
            stack.enter_context(zch.connect(fleets[0].addresses, TABLES, rank=rank, **options))
            for rank in range(trainers)
        ]
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(trainers))
        futures = [pool.submit(run, *pair) for pair in enumerate(stores)]
        try:
            for old, new in itertools.pairwise(fleets):
                some_steps()
                move(old.addresses, new.addresses[::-1], some_steps)
                some_steps()
                kill(*old.processes)
        finally:
            last = max(steps) + 10
        for future in futures:
            future.result()
        for store in stores:
            assert (store.world_size, store.digest()) == (sizes[-1], undisturbed(last))
        ours, theirs = stores[0].stats()["lru"], embedded(last).stats()["lru"]
        assert (ours.evicted, ours.expired) == (theirs.evicted, theirs.expired)


def test_a_restore_a_new_table_and_deltas_around_a_move(start_workers, tmp_path):
    first, second, third = (start_workers(size).addresses for size in (1, 2, 1))
    added, ones = zch.Table("added", 2), np.ones((IDS.size, 2), np.float32)
    with zch.connect(first, TABLES, seed=SEED) as store:
        train(store, 4).save(tmp_path)
        train(store, 12)
        move(first, second, lambda: store.restore(tmp_path))
        assert store.digest() == undisturbed(4)
        train(store, 9).save(tmp_path, delta=True)
        assert zch.Store.load(tmp_path).digest() == undisturbed(9)

        move(second, third, lambda: zch.connect(second, [added]).close())
        expected = zch.Store.load(tmp_path, tables=[added])
        for each in (store, expected):
            each.update({"added": (IDS, ones)})
            train(each, 14)
        store.save(tmp_path, delta=True)
        assert store.digest() == zch.Store.load(tmp_path).digest() == expected.digest()
    assert len(list(tmp_path.glob("*.safetensors"))) == 1 + 2 + 1  # Both saves were deltas.


def test_an_idle_store_that_no_client_has_opened_moves(start_workers, tmp_path):
    embedded(8).save(tmp_path)
    old, new = start_workers(1, checkpoint=tmp_path).addresses, start_workers(1).addresses
    assert f"moved to {new[0]} at step 8" in command(old, new)
    with zch.connect(new) as store:
        assert train(store, 10).digest() == undisturbed(10)
