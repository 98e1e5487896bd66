"""What is wrong on one rank raises on all, changes nothing, and hangs no one."""

import copy
import dataclasses
import math
import multiprocessing
import os
import random
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from group_support import group_store

import zch
from zch.engine.host import HostEngine

TABLES = [zch.Table("t", 4, ttl=10), zch.Table("u", 2)]
IDS, ONES = torch.arange(30), torch.ones(30, 4)
STRAY = 1  # Of three ranks.


def differing_starts():
    faster = dataclasses.replace(TABLES[0], optimizer=zch.optim.RowwiseAdagrad(lr=0.5))
    for theirs, message in [
        ({"seed": 5}, "the seed: rank 1 has 5 and rank 0 has 0"),
        ({"tables": TABLES[:1]}, "whether there is a table 'u': rank 1 has False"),
        ({"tables": [TABLES[0], zch.Table("u", 3)]}, "the dim of table 'u': rank 1 has 3"),
        ({"tables": [faster, TABLES[1]]}, "the lr of table 't': rank 1 has 0.5"),
        ({"wire_dtype": "bfloat16"}, "wire_dtype: rank 1 has"),
        ({"tables": ["t"]}, "Table"),
        ({"device": "gpu"}, "device must be"),
        ({"timeout": -1}, "timeout must"),
        ({"world_size": 4}, "leave world_size out"),
    ]:
        with pytest.raises(zch.InvalidInput, match=message):
            group_store(**{"tables": TABLES, **(theirs if dist.get_rank() == STRAY else {})})
    return group_store(TABLES[::-1] if dist.get_rank() else TABLES).digest()


@pytest.mark.slow
def test_ranks_that_declare_different_stores(on_ranks):
    assert on_ranks(3, differing_starts) == [zch.Store(TABLES).digest()] * 3


def five_ranks():
    with pytest.raises(zch.InvalidInput, match=r"5 does not divide 768; use 4 or 6 .*zch serve"):
        group_store()
    with pytest.raises(zch.InvalidInput, match="must be a process group"):
        group_store(group="world")


@pytest.mark.slow
def test_a_size_that_does_not_divide_768(on_ranks):
    on_ranks(5, five_ranks)


@pytest.mark.slow
def test_a_wire_needs_a_group():
    with pytest.raises(zch.InvalidInput, match="no wire"):
        zch.Store(TABLES, wire_dtype="bfloat16")


def full(method, call):
    def fail(*_):
        raise MemoryError

    def with_no_memory(store):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(HostEngine, method, fail)
            call(store)

    return with_no_memory


def look_up(store, ids=IDS):
    return store.lookup({"t": ids})


def update(store, gradients=ONES, **options):
    store.update({"t": (IDS, gradients)}, **options)


def bag(store, offsets=(0, 2)):
    return zch.EmbeddingBag(store, "t")(IDS, torch.tensor(offsets))


def prefetch(store, ids=IDS):
    return store.prefetch({"t": ids}).result()


def clip(store, parameters):
    zch.StoreOptimizer(store).clip_grad_norm_(parameters, 1.0)


def faults(path):
    """What most ranks do, what one does, and the error of all."""
    bad, no_room, other = zch.InvalidInput, zch.OutOfMemory, "rank 1 has come to"
    return [
        (look_up, lambda s: look_up(s, [0.5]), bad, "integers"),
        (look_up, lambda s: s.lookup({"v": IDS}), bad, "'v'"),
        (prefetch, lambda s: prefetch(s, [0.5]), bad, "integers"),
        (bag, lambda s: bag(s, (0, 99)), bad, "offsets reach 99"),
        (update, lambda s: update(s, ONES[1:]), bad, "must have shape"),
        (update, lambda s: update(s, ONES * math.nan), bad, "not finite"),
        (update, lambda s: update(s, lr=0.3), bad, "the lr of table 't': .*rank 1 has 0.3"),
        (update, lambda s: update(s, lr=-1), bad, "lr"),
        (update, lambda s: update(s, clock=s.step + 3), bad, "the clock: .*rank 1 has"),
        (update, lambda s: update(s, clock=10**12), bad, other),
        (lambda s: update(s, ONES * 3e38), lambda s: update(s, ONES * 3e38), bad, "overflow"),
        (lambda s: s.assign("t", IDS, ONES), lambda s: s.assign("t", IDS, -ONES), bad, "different"),
        (lambda s: s.export("t"), lambda s: s.export("u"), bad, other),
        (lambda s: s.export("t"), lambda s: s.export("v"), bad, "'v'"),
        (look_up, lambda s: s.save(path), bad, f"{other} save, but rank 0 to a lookup"),
        (lambda s: s.save(path), look_up, bad, f"{other} a lookup, but rank 0 to save"),
        (update, lambda s: s.remove("t", IDS), bad, f"{other} remove, but rank 0 to update"),
        (lambda s: clip(s, []), lambda s: clip(s, None), Exception, "NoneType"),
        (update, zch.Store.digest, bad, f"{other} digest"),
        (zch.Store.stats, lambda s: s.restore(path), zch.ZchError, "rank 1|directory"),
        (update, full("_reserve", update), no_room, "shard 1 is out of memory"),
        (look_up, full("_read_rows", look_up), no_room, "shard 1 is out of memory"),
        (look_up, full("_read_rows", lambda s: look_up(s, [])), no_room, "shard 1 is out"),
    ]


def train_between_faults(path, seed):
    store, cases = group_store(TABLES), faults(path)
    random.Random(seed).shuffle(cases)
    for usual, unusual, kind, message in cases:
        update(store)
        with pytest.raises(kind, match=message) as caught:
            (unusual if dist.get_rank() == STRAY else usual)(store)
        assert dist.get_rank() == STRAY or "rank" in str(caught.value) or message == "overflow"
    with pytest.raises(zch.InvalidInput, match="cannot be copied"):
        copy.deepcopy(store)
    return store.step, store.digest()


def train_without_faults(steps):
    store = group_store(TABLES)
    for _ in range(steps):
        update(store)
    return store.step, store.digest()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_every_fault_raises_on_all_ranks_and_the_run_goes_on(seed, on_ranks, tmp_path):
    expected = on_ranks(3, train_without_faults, len(faults(None)))
    assert on_ranks(3, train_between_faults, tmp_path / "ckpt", seed) == expected
    assert os.listdir(tmp_path) == []


def lose_a_rank(how, call):
    store = group_store(TABLES, timeout=3 if how == signal.SIGSTOP else 600)
    update(store)
    dist.barrier()
    if dist.get_rank() == STRAY:
        os.kill(os.getpid(), how)
    for _ in range(2):
        with pytest.raises(zch.Unavailable, match=r"a rank has died.* from the last save"):
            call(store)
    step = store.step
    store.close()
    return step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "call"),
    [(signal.SIGKILL, update), (signal.SIGKILL, prefetch), (signal.SIGSTOP, look_up)],
)
def test_a_dead_or_frozen_rank(how, call, on_ranks):
    assert on_ranks(3, lose_a_rank, how, call, lost=[STRAY]) == [1, 1]


def leave_early():
    with group_store(TABLES, timeout=600) as store:
        if dist.get_rank() == 0:
            with pytest.raises(zch.Unavailable, match="digest"):
                store.digest()
    with pytest.raises(zch.InvalidInput, match="closed"):
        look_up(store)


@pytest.mark.slow
def test_a_collective_call_on_one_rank_alone(on_ranks):
    on_ranks(2, leave_early)


def fork_a_reader():
    store = group_store(TABLES)

    def read():
        with pytest.raises(zch.InvalidInput, match="forked child"):
            look_up(store)
        store.close()

    (child := multiprocessing.get_context("fork").Process(target=read)).start()
    child.join()
    return child.exitcode, look_up(store)["t"].shape


@pytest.mark.slow
def test_a_forked_child_is_refused_and_harms_no_one(on_ranks):
    assert on_ranks(2, fork_a_reader) == [(0, (30, 4))] * 2


def prefetch_beside_other_collectives():
    store, rank = group_store(TABLES), dist.get_rank()
    for _ in range(20):
        before = look_up(store)["t"]
        if rank:  # The ranks take zch's collectives and the group's own in different orders.
            dist.all_reduce(torch.ones(1))
        coming = [store.prefetch({"t": IDS[:count]}) for count in (30, rank, 7)]
        if not rank:
            dist.all_reduce(torch.ones(1))
        store.stats()
        update(store)
        assert all(
            f.result()["t"].equal(before[:n]) for f, n in zip(coming, (30, rank, 7), strict=True)
        )


@pytest.mark.slow
def test_prefetches_keep_their_order_and_wait_for_no_one(on_ranks):
    on_ranks(2, prefetch_beside_other_collectives)


def prefetch_at_a_bad_moment():
    store, start = group_store(TABLES), threading.Thread.start

    def interrupted(thread):
        signal.raise_signal(signal.SIGINT)
        start(thread)

    def refused(thread):
        raise RuntimeError("can't start new thread")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", interrupted)
        with pytest.raises(KeyboardInterrupt):
            store.prefetch({"t": IDS})
        patch.setattr(threading.Thread, "start", refused)
        assert prefetch(store)["t"].equal(look_up(store)["t"])


@pytest.mark.slow
def test_a_prefetch_that_starts_badly_gives_up_its_place(on_ranks):
    on_ranks(2, prefetch_at_a_bad_moment)
