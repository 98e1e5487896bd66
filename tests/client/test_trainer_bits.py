"""What several trainers compute."""

import concurrent.futures
import threading

import pytest
import torch
from trainer_support import DIM, TABLES, push, together

import zch

TRAINERS, STEPS = 3, 5

pytestmark = pytest.mark.filterwarnings("ignore:table .* is full")


def batch_of(step, rank):
    generator = torch.Generator().manual_seed(step * TRAINERS + rank)
    ids = torch.randint(60_000, (9000,), generator=generator)
    ids[:500] = torch.arange(500)  # A sum of three terms shows their order.
    return ids, torch.randn(len(ids), DIM, generator=generator)


def train(stores, order):
    """Each rank sends its part a little after the one before it in `order`."""
    for step in range(STEPS):
        done = {rank: threading.Event() for rank in order}

        def update(rank, store, step=step, done=done):
            batch = batch_of(step, rank)
            if step and rank != order[0]:
                done[order[order.index(rank) - 1]].wait()
            threading.Timer(0.05, done[rank].set).start()
            store.update({table.name: batch for table in TABLES})

        together(stores, update)
    return stores[0].digest()


def test_arrival_order_and_world_size_leave_the_digest_alone(team, start_workers):
    expected = train(team(TRAINERS), [0, 1, 2])
    assert train(team(TRAINERS), [2, 1, 0]) == expected
    assert train(team(TRAINERS, start_workers(1).addresses), [1, 2, 0]) == expected


def test_trainers_equal_one_trainer_on_the_joined_batch(team):
    stores, alone = team(TRAINERS), zch.Store(TABLES)
    train(stores, [0, 1, 2])
    for step in range(STEPS):
        parts = [batch_of(step, rank) for rank in range(TRAINERS)]
        ids, grads = map(torch.cat, zip(*parts, strict=True))
        alone.update({table.name: (ids, grads / TRAINERS) for table in TABLES})

    ours, theirs = stores[1].stats(), alone.stats()
    assert theirs["lru"].evicted and theirs["lfu"].pending
    for name in theirs:
        torch.testing.assert_close(stores[1].export(name), alone.export(name))
        for field in ("rows", "pending", "evicted", "expired", "rejected"):
            assert getattr(ours[name], field) == getattr(theirs[name], field)


@pytest.mark.parametrize("empty", [{}, {"plain": ([], [])}, {"adam": ([], [])}])
def test_an_empty_batch_hangs_no_one_and_counts_in_the_mean(team, empty):
    stores, alone = team(2), zch.Store(TABLES)
    together(stores, lambda rank, store: push(store, [7]) if rank else store.update(empty))
    together(stores, lambda rank, store: store.update(empty))
    push(alone, [7], 0.5)
    alone.update({})
    assert stores[0].digest() == alone.digest()


def test_lookups_are_answered_while_31_of_32_trainers_wait(team):
    stores, alone = team(32), zch.Store(TABLES)
    together(stores, lambda rank, store: push(store, [rank]))
    ids = {"plain": torch.arange(32)}
    push(alone, ids["plain"], 1 / 32)
    with concurrent.futures.ThreadPoolExecutor(31) as pool:
        waiting = [pool.submit(push, store, [rank]) for rank, store in enumerate(stores[:31])]
        for store in stores * 3:
            assert torch.equal(store.lookup(ids)["plain"], alone.lookup(ids)["plain"])
        assert not any(future.done() for future in waiting)
        push(stores[31], [31])
    assert [future.exception() for future in waiting] == [None] * 31
    push(alone, ids["plain"], 1 / 32)
    assert stores[5].digest() == alone.digest()
