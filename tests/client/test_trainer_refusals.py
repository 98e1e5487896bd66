"""A fault on one trainer raises on all, changes nothing, and leaves the next step possible."""

import math

import pytest
import torch
from trainer_support import DIM, TABLES, outcomes, push, together

import zch

ROW = torch.ones(1, DIM)
# The calls of the good trainers and of the odd one, and what all errors say.
FAULTS = {
    "lr": (lambda s: push(s, [1], lr=0.5), lambda s: push(s, [2], lr=0.25), "rank 1 has 0.25"),
    "lr, no IDs": (lambda s: push(s, [1]), lambda s: push(s, [], lr=0.25), "rank 1 has 0.25"),
    "negative lr": (lambda s: push(s, [1]), lambda s: push(s, [2], lr=-3), "-3"),
    "clock": (lambda s: push(s, [1], clock=5), lambda s: push(s, [2], clock=6), "rank 1 has 6"),
    "no clock": (lambda s: push(s, [1], clock=5), lambda s: push(s, [2]), "rank 1 has None"),
    "NaN": (lambda s: push(s, [1]), lambda s: push(s, [77], math.nan), "ID 77 is not finite"),
    "sum": (lambda s: push(s, [1], 1e38), lambda s: push(s, [1], 3e38), "overflow"),
    "shape": (lambda s: push(s, [1]), lambda s: s.update({"plain": ([1, 2], ROW)}), "(2, 4)"),
    "table": (lambda s: push(s, [1]), lambda s: s.update({"typo": ([1], ROW)}), "'typo'"),
    "call": (lambda s: push(s, [1]), lambda s: s.remove("plain", [1]), "rank 1 has remove"),
    "rows": (
        lambda s: s.assign("plain", [8], ROW),
        lambda s: s.assign("plain", [8], -ROW),
        "different rows to ID 8",
    ),
}


# In the first step the trainers have yet to become the writer.
@pytest.mark.parametrize(("fault", "steps_before"), [("NaN", 0), *((name, 1) for name in FAULTS)])
def test_all_are_refused(team, fault, steps_before):
    good, odd, message = FAULTS[fault]
    stores, alone = team(3), zch.Store(TABLES)

    def step():
        together(stores, lambda rank, store: push(store, [rank], 3.0))
        push(alone, [0, 1, 2])

    for _ in range(steps_before):
        step()
    for error in outcomes(stores, lambda rank, store: (odd if rank == 1 else good)(store)):
        assert isinstance(error, zch.InvalidInput)
        assert message in str(error)
    assert stores[0].digest() == alone.digest()
    step()
    assert stores[2].digest() == alone.digest()


def test_a_step_that_one_worker_refused_is_not_finished_by_the_next_writer(team, team_workers):
    stores = team(2)
    ids = torch.arange(100)
    before = stores[0].digest()

    def assign(rank, store):  # Only the worker that owns ID 0 sees a conflict.
        store.assign("plain", ids, ids.clamp(min=rank)[:, None].expand(-1, DIM))

    errors = outcomes(stores, assign)
    assert all("different rows to ID 0" in str(error) for error in errors)
    assert stores[0].digest() == before
    successors = team(2, team_workers.addresses)
    together(successors, lambda rank, store: push(store, [500]))
    assert successors[0].export("plain")[0].tolist() == [500]
