"""Gradients wait across backward passes, and are clipped as one sum per ID."""

import math
import warnings

import pytest
import torch
from twin_models import assert_agree, loss_of, twins

import zch


@pytest.mark.parametrize("passes", [3, 40])
def test_micro_batches_make_one_step(passes):
    ours, theirs = twins("Adagrad")
    for run in (ours, theirs):
        for step in range(2):
            run.zero_grad()
            for seed in range(passes):
                (loss_of(run.model, step + seed) / passes).backward()
            run.step()
    assert ours.store.step == 2
    assert_agree(ours, theirs)


@pytest.mark.parametrize("max_norm", [0.1, 1000.0, math.inf])
def test_clipping_merges_micro_batches_before_the_norm(max_norm):
    ours, theirs = twins()
    for run in (ours, theirs):
        for seed in range(3):
            loss_of(run.model, seed).backward()
    torch.testing.assert_close(
        ours.sparse.clip_grad_norm_(ours.model.parameters(), max_norm),
        torch.nn.utils.clip_grad_norm_(theirs.model.parameters(), max_norm),
    )
    ours.step()
    theirs.step()
    assert_agree(ours, theirs)


def test_clipping_the_dense_parameters_alone_keeps_the_rows_gradients():
    ours, theirs = twins()
    for run, clipped in ((ours, ours.model), (theirs, theirs.model.head)):
        loss_of(run.model, 0).backward()
        torch.nn.utils.clip_grad_norm_(clipped.parameters(), 0.1)
        torch.nn.utils.clip_grad_value_(clipped.parameters(), 0.01)
        run.step()
    assert_agree(ours, theirs)


@pytest.mark.parametrize("max_norm", [-1.0, math.nan, "1"])
def test_a_bad_max_norm(max_norm):
    with pytest.raises(zch.InvalidInput, match="max_norm"):
        twins()[0].sparse.clip_grad_norm_([], max_norm)


def test_gradients_that_pile_up_are_warned_of_once():
    ours, _ = twins()
    with pytest.warns(RuntimeWarning, match="no one steps") as caught:
        for seed in range(120):
            ours.dense.zero_grad()
            loss_of(ours.model, seed).backward()
            ours.dense.step()
    assert len(caught) == 1


def test_a_loop_that_steps_is_not_warned():
    ours, _ = twins()
    with warnings.catch_warnings(action="error"):
        ours.train(range(120))
    assert ours.store.step == 120
