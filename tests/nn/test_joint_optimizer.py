"""`zch.Optimizer` gives the bits of its two halves, stepped by hand."""

import copy
import math

import pytest
import torch
from twin_models import loss_of, twins

import zch

ADAM = {"kind": "Adam", "dense": lambda parameters: torch.optim.AdamW(parameters, lr=0.05)}


def joined(**options):
    run = twins(**options)[0]
    return run, zch.Optimizer(run.dense, run.store)


def assert_same(run, other):
    assert run.store.digest() == other.store.digest()
    assert all(map(torch.equal, run.weights(), other.weights()))


def test_a_closure_with_accumulation_and_clipping():
    (run, optimizer), by_hand = joined(**ADAM), twins(**ADAM)[0]
    for seed in range(3):

        def closure(seed=seed):
            optimizer.zero_grad()
            for part in (seed, seed + 9):
                loss_of(run.model, part).backward()
            return optimizer.clip_grad_norm_(0.1)

        by_hand.zero_grad()
        for part in (seed, seed + 9):
            loss_of(by_hand.model, part).backward()
        norm = by_hand.sparse.clip_grad_norm_(by_hand.model.parameters(), 0.1)
        by_hand.step()
        assert optimizer.step(closure) == norm > 0.1
    assert_same(run, by_hand)


@pytest.mark.parametrize("options", [ADAM, {"momentum": 0.5}])
def test_a_scheduler_sets_rates_and_momenta_of_both(options):
    (run, optimizer), by_hand = joined(**options), twins(**options)[0]
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(each, 0.3, total_steps=6)
        for each in (optimizer, by_hand.dense, by_hand.sparse)
    ]
    for seed in range(5):
        optimizer.zero_grad()
        loss_of(run.model, seed).backward()
        optimizer.step()
        by_hand.train([seed])
        for scheduler in schedulers:
            scheduler.step()
    assert_same(run, by_hand)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_scaler_skips_both_or_neither(unscale_first):
    (run, optimizer), plain = joined(**ADAM), twins(**ADAM)[0]
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for seed in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(run.model, seed)).backward()
        if seed == 1:  # Only the rows' gradients overflow.
            (run.model.item(torch.tensor([1])) * math.inf).sum().backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    plain.train([0, 2, 3])
    assert scaler.get_scale() == 512
    assert_same(run, plain)


def test_a_step_that_the_rows_refuse_leaves_the_dense_weights():
    run, optimizer = joined()
    before = run.weights()
    loss_of(run.model, 0).backward()
    with pytest.raises(zch.InvalidInput, match="clock"):
        optimizer.step(clock=-1)
    assert all(map(torch.equal, run.weights(), before))
    optimizer.step(clock=5)
    assert not any(map(torch.equal, run.weights(), before))


def test_its_state_resumes_and_a_copy_goes_its_own_way(tmp_path):
    def train(model, optimizer):
        optimizer.zero_grad()
        loss_of(model, 1).backward()
        optimizer.step()

    (run, optimizer), (resumed, other) = joined(**ADAM), joined(**ADAM)
    for group in optimizer.param_groups:
        group["lr"] = 0.5
    train(run.model, optimizer)
    run.store.save(tmp_path, extra=[run.model.state_dict(), optimizer.state_dict()])
    resumed.store.restore(tmp_path)
    for part, state in zip((resumed.model, other), zch.load_extra(tmp_path), strict=True):
        part.load_state_dict(state)
    assert [group["lr"] for group in other.param_groups] == [0.5] * 3
    model, copied, store = copy.deepcopy((run.model, optimizer, run.store))
    for pair in ((run.model, optimizer), (resumed.model, other), (model, copied)):
        train(*pair)
    assert_same(run, resumed)
    assert store.digest() == run.store.digest() and store.step == 2
    other.load_state_dict(run.dense.state_dict())


def test_it_goes_on_after_a_table_is_dropped():
    run, optimizer = joined(idle=["old"])
    run.store.alter(zch.Table("old", 6))
    run.store.drop("old")
    loss_of(run.model, 0).backward()
    optimizer.step()
    assert run.store.stats()["item"].rows == 12


def test_a_second_store_that_no_one_trains():
    run, other = twins()[0], zch.Embedding(zch.Store([zch.Table("t", 2)]), "t")
    with pytest.warns(RuntimeWarning, match="also reads another store"):
        zch.Optimizer(torch.optim.SGD([*run.model.parameters(), *other.parameters()]), run.store)


def test_what_is_refused():
    run, optimizer = joined()
    for dense in (optimizer, run.sparse, torch.optim.LBFGS(run.model.parameters()), run.store):
        with pytest.raises(zch.InvalidInput, match="the dense weights' optimizer"):
            zch.Optimizer(dense, run.store)
    with pytest.raises(zch.InvalidInput, match="second argument"):
        zch.Optimizer(run.dense, run.model)

    def closure():
        loss_of(run.model, 0).backward()
        torch.nn.utils.clip_grad_norm_(
            [p for g in optimizer.param_groups for p in g["params"]], 1e9
        )

    with pytest.raises(zch.InvalidInput, match=r"optimizer\.clip_grad_norm_"):
        optimizer.step(closure)
