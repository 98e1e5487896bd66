"""Trainers that die, come late, or share a rank."""

import asyncio
import subprocess
import sys

import pytest
from service_helpers import losing
from trainer_support import TABLES, outcomes, push, together
from zch_server.rendezvous import Rendezvous

import zch
from zch.shard.interface import TrainerRank

VICTIM = """
import sys, zch
store = zch.connect(sys.argv[1], rank=2, trainers=3)
print("connected", flush=True)
store.update({"plain": ([1], [[3.0] * 4])})
print("stepped", flush=True)
sys.stdin.read()
"""


def test_a_killed_trainer_is_named_and_a_new_set_carries_on(team, team_workers):
    survivors, alone = team(3, timeout=3)[:2], zch.Store(TABLES)
    command = [sys.executable, "-c", VICTIM, ",".join(team_workers.addresses)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as victim:
        try:
            assert victim.stdout.readline() == b"connected\n"
            together(survivors, lambda rank, store: push(store, [1], 3.0))
            assert victim.stdout.readline() == b"stepped\n"
        finally:
            victim.kill()
    for error in outcomes(survivors, lambda rank, store: push(store, [2])):
        assert isinstance(error, zch.Unavailable)
        assert "trainer rank 2 of 3" in str(error)

    successors = team(3, team_workers.addresses)
    together(successors, lambda rank, store: push(store, [3], 3.0))
    push(alone, [1] * 3)
    push(alone, [3] * 3)
    assert successors[0].digest() == alone.digest()
    assert [store.step for store in survivors] == [2, 2]


def test_trainers_go_on_after_one_came_too_late(team):
    stores, alone = team(2, timeout=2), zch.Store(TABLES)
    together(stores, lambda rank, store: push(store, [1]))
    for rank, store in enumerate(stores):
        with pytest.raises(zch.Unavailable, match=f"trainer rank {1 - rank} of 2"):
            push(store, [2])
    together(stores, lambda rank, store: push(store, [3]))
    push(alone, [1] * 2, 0.5)
    push(alone, [3] * 2, 0.5)
    assert stores[0].digest() == alone.digest()


def test_a_save_settles_a_step_whose_outcome_is_unknown(team, tmp_path):
    stores = team(2)
    with losing("prepare", delivered=True):
        errors = outcomes(stores, lambda rank, store: push(store, [rank]))
    assert [str(error) for error in errors] == ["lost"] * 2
    together(stores, lambda rank, store: store.save(tmp_path / "saved"))
    saved = zch.Store.load(tmp_path / "saved")
    assert [store.step for store in (saved, *stores)] == [1, 1, 1]


def test_a_deposed_set_of_trainers_cannot_write(team, team_workers):
    old, new = team(2), team(2, team_workers.addresses)
    together(old, lambda rank, store: push(store, [1]))
    together(new, lambda rank, store: push(store, [2]))
    errors = outcomes(old, lambda rank, store: push(store, [3]))
    assert [type(error) for error in errors] == [zch.OutOfStep] * 2
    assert new[0].export("plain")[0].tolist() == [1, 2]


def test_a_deposed_trainer_takes_no_part_in_a_save_but_may_restore(team, team_workers, tmp_path):
    old, new = team(2), team(2, team_workers.addresses)
    together(old, lambda rank, store: push(store, [1]))
    together(new, lambda rank, store: push(store, [2]))
    with pytest.raises(zch.OutOfStep, match="another writer"):  # At once, with no wait for rank 1.
        old[0].save(tmp_path / "saved")
    together(new, lambda rank, store: store.save(tmp_path / "saved"))
    together(old, lambda rank, store: store.restore(tmp_path / "saved"))
    together(old, lambda rank, store: push(store, [3]))
    assert old[0].export("plain")[0].tolist() == [1, 2, 3]


def meet(arrivals):
    """What each `(rank, ticket)` hears when they come in this order. A part is its ticket."""

    async def share(parts):
        return parts

    async def run():
        meetings = Rendezvous()
        calls = [meetings.attend("", TrainerRank(r, 2), t, t, 60, share) for r, t in arrivals]
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(run())


def test_of_two_trainers_with_one_rank_only_one_is_let_in():
    displaced, *others = meet([(1, "first"), (1, "second"), (0, "leader")])
    assert isinstance(displaced, zch.OutOfStep)
    assert "rank 1" in str(displaced)
    assert others == [["leader", "second"]] * 2


def test_a_retry_is_no_second_trainer():
    assert meet([(1, "same"), (1, "same"), (0, "leader"), (1, "same")]) == [["leader", "same"]] * 4
