"""Which gradients reach the rows, and which do not."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from twin_models import assert_agree, batch, loss_of, twins


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owners", [["model"], ["dense", "sparse"], ["sparse", "dense"]])
@pytest.mark.parametrize("then_backward", [True, False])
def test_zero_grad_drops_what_waits(set_to_none, owners, then_backward):
    ours, theirs = twins()
    for run in (ours, theirs):
        for step in range(3):
            loss_of(run.model, step).backward()
            for owner in owners:
                getattr(run, owner).zero_grad(set_to_none=set_to_none)
            if then_backward:
                loss_of(run.model, step + 1).backward()
            run.step()
    assert_agree(ours, theirs)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "dense",
    [
        lambda p: torch.optim.AdamW(p, lr=0.01),
        lambda p: torch.optim.Adam(p, lr=0.01, fused=True),
        lambda p: torch.optim.SGD(p, 0.01, 0.9, weight_decay=0.1, nesterov=True, foreach=True),
        lambda p: torch.optim.SGD(p, 0.01, 0.9, nesterov=True, foreach=True),
    ],
)
def test_the_dense_optimizer_leaves_the_rows_gradients(set_to_none, dense):
    ours, theirs = twins(dense=dense)
    for run in (ours, theirs):
        # A step on zeroed gradients fills the momentum with +0.0, which Nesterov adds in place.
        loss_of(run.model, 0).backward()
        run.model.zero_grad(set_to_none=False)
        run.dense.step()
        for step in range(3):
            loss_of(run.model, step).backward()
            for optimizer in (run.dense, run.sparse):
                optimizer.step()
                optimizer.zero_grad(set_to_none)
    assert_agree(ours, theirs)


def test_a_frozen_table_stays_until_it_thaws():
    ours, theirs = twins()
    for frozen in (True, False):
        for run in (ours, theirs):
            run.model.user.requires_grad_(not frozen)
            run.train(range(2))
        assert (ours.store.stats()["user"].rows == 0) == frozen
        assert_agree(ours, theirs)


def test_gradients_of_other_tensors_leave_the_rows_alone():
    ours, _ = twins()
    torch.autograd.grad(loss_of(ours.model, 0), list(ours.model.parameters()))
    loss_of(ours.model, 0).backward(inputs=list(ours.model.head.parameters()))
    ours.step()
    assert [table.rows for table in ours.store.stats().values()] == [0, 0]


def test_backward_into_all_parameters_reaches_the_rows():
    ours, theirs = twins()
    for run in (ours, theirs):
        loss_of(run.model, 0).backward(inputs=list(run.model.parameters()))
        run.step()
    assert_agree(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_each_gradient_once(reentrant):
    ours, theirs = twins()
    for run in (ours, theirs):
        for step in range(3):
            run.zero_grad()
            out = checkpoint(
                lambda scale, ids, model=run.model: model(ids) * scale,
                torch.ones(1, requires_grad=True),
                batch(step),
                use_reentrant=reentrant,
            )
            (out.square().mean() + loss_of(run.model, step)).backward()
            run.step()
    assert_agree(ours, theirs)
