"""A GradScaler sees the rows' gradients: it unscales them, and skips their overflows."""

import copy
import math

import pytest
import torch
from twin_models import assert_agree, loss_of, twins

from zch.nn import anchors


def finish(scaler, optimizers):
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_scaled_training(order, unscale, autocast):
    ours, theirs = twins(idle=["shop"])
    for run in (ours, theirs):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        optimizers = [run.dense, run.sparse][::order]
        for step in range(4):
            run.zero_grad()
            for seed in (step, step + 1):
                with torch.autocast("cpu", enabled=autocast):
                    loss = loss_of(run.model, seed)
                scaler.scale(loss).backward()
            if unscale:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                clip = getattr(run.sparse, "clip_grad_norm_", torch.nn.utils.clip_grad_norm_)
                clip(run.model.parameters(), 0.5)
            finish(scaler, optimizers)
    assert_agree(ours, theirs, 1e-3 if autocast else 2e-5)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("unscale", [False, True])
def test_an_overflow_in_the_rows_alone_skips_the_step(order, unscale):
    ours, theirs = twins()
    scaler, optimizers = torch.amp.GradScaler("cpu"), [ours.dense, ours.sparse][::order]
    for factor in (math.inf, 0.0):
        ours.zero_grad()
        scaler.scale(loss_of(ours.model, 0) + ours.model.user([1]).sum() * factor).backward()
        for optimizer in optimizers if unscale else ():
            scaler.unscale_(optimizer)
        finish(scaler, optimizers)
    theirs.train([0])
    assert (ours.store.step, scaler.get_scale()) == (1, 2.0**15)
    assert_agree(ours, theirs)


def test_an_overflow_does_not_outlive_its_step():
    ours, _ = twins()
    scaler = torch.amp.GradScaler("cpu")
    for factor in (math.inf, 1.0, 1.0):  # A step uses up the gradients, so nothing zeroes them.
        scaler.scale(ours.model.user([1]).sum() * factor).backward()
        finish(scaler, [ours.sparse])
    assert (ours.store.step, scaler.get_scale()) == (2, 2.0**15)


@pytest.mark.parametrize(
    "look",
    [copy.deepcopy, lambda o: o.state_dict(), lambda o: o.clip_grad_norm_([], math.inf)],
    ids=["deepcopy", "state_dict", "norm"],
)
def test_a_look_at_the_optimizer_does_not_hide_gradients_from_unscale(look):
    ours, theirs = twins()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(ours.model, 0)).backward()
    look(ours.sparse)
    scaler.unscale_(ours.sparse)
    finish(scaler, [ours.dense, ours.sparse])
    theirs.train([0])
    assert_agree(ours, theirs)


class RacingScaler(torch.amp.GradScaler):
    """As a CUDA scaler may treat anchors on the host, as it does not wait for its copies there.

    It multiplies by whatever the memory held, and the overflow that it finds is overwritten.
    """

    def __init__(self, module, stale):
        super().__init__("cpu", 1024.0)
        self.anchors, self.stale = [module.item.anchor0, module.user.anchor0], stale

    def _unscale_grads_(self, *arguments):
        grads = [anchor.grad for anchor in self.anchors]
        for anchor in self.anchors:
            anchor.grad = None
        found = super()._unscale_grads_(*arguments)
        for anchor, grad in zip(self.anchors, grads, strict=True):
            anchor.grad = grad.mul_(self.stale)
        return found


@pytest.mark.parametrize("stale", [0.0, -0.0, -1e-30, 7.0])
@pytest.mark.parametrize("unscale", [False, True])
def test_a_cuda_scalers_race_with_the_host_loses_nothing(stale, unscale, monkeypatch):
    monkeypatch.setattr(anchors, "cuda_in_use", lambda: True)
    ours, theirs = twins()
    scaler = RacingScaler(ours.model, stale)
    for number, factor in enumerate((0.0, math.inf, 0.0)):
        scaler.scale(loss_of(ours.model, 9)).backward()
        ours.model.zero_grad(set_to_none=number == 0)  # That still drops them.
        scaler.scale(loss_of(ours.model, number) + ours.model.user([1]).sum() * factor).backward()
        if unscale:
            scaler.unscale_(ours.sparse)
        finish(scaler, [ours.sparse] if factor else [ours.dense, ours.sparse])
    theirs.train([0, 2])
    assert (ours.store.step, scaler.get_scale()) == (2, 512)
    assert_agree(ours, theirs)


def test_the_probe_is_on_the_gpu_once_cuda_is_in_use(monkeypatch):
    (ours, _), devices = twins(), []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(ours.sparse, "_attach_probe", devices.append)
    loss_of(ours.model, 0).backward()
    assert devices == [torch.device("cuda:3")]
