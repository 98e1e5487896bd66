"""With its optimizer's state, an imported table takes the step that TorchRec's would."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchrec_imports import WEIGHT, imported, small_state
from torchrec_models import POOL, RowWiseAdagrad, build, call, loss_of, read, singles

import zch

KINDS = {
    zch.optim.RowwiseAdagrad: partial(RowWiseAdagrad, lr=0.3),
    zch.optim.Adagrad: partial(torch.optim.Adagrad, lr=0.3),
    zch.optim.SGD: partial(torch.optim.SGD, lr=0.03, momentum=0.7),
    zch.optim.Adam: partial(torch.optim.Adam, lr=0.03, betas=(0.8, 0.9), weight_decay=0.1),
    zch.optim.AdamW: partial(torch.optim.AdamW, lr=0.03, eps=1e-3),
}


def step(model, optimizer):
    """Two passes, so that the collision module counts further than the optimizer."""
    optimizer.zero_grad()
    read_by_both = [call(model, singles(POOL)) for _ in range(2)]
    loss_of(read_by_both[0][0]).backward()
    optimizer.step()
    slots = read_by_both[0][1]["seen"]
    return {t: (POOL, model.get_parameter(WEIGHT.format(t)).grad[slots]) for t in ("user", "item")}


def trained(kind, named=False):
    model = build(True)  # Its two tables have one shape.
    parameters = list(model.named_parameters())[::-1] if named else model.parameters()
    optimizer = kind(parameters)
    for _ in range(3):
        step(model, optimizer)
    return model, optimizer


def assert_the_next_step_agrees(store, model, optimizer):
    store.update(step(model, optimizer))
    vectors = read(model, POOL)[0]
    expected = {"user": vectors["viewer"], "item": vectors["seen"]}
    torch.testing.assert_close(store.lookup({"user": POOL, "item": POOL}), expected)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("ours", KINDS)
def test_torch_optim(ours, named, tmp_path):
    model, optimizer = trained(KINDS[ours], named)
    store, report = imported({"model": model.state_dict(), "o": optimizer.state_dict()}, tmp_path)
    assert report.count(f"{ours.__name__} state from") == 2
    assert ("by the model's order" in report) == (not named)
    assert_the_next_step_agrees(store, model, optimizer)


def save_replicas(folder, by_name):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, optimizer = trained(KINDS[zch.optim.Adam])
    state = get_optimizer_state_dict(model, optimizer) if by_name else optimizer.state_dict()
    weights = {f"module.{key}": value for key, value in model.state_dict().items()}
    dcp.save({"model": weights, "optim": state}, checkpoint_id=folder)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_distributed_checkpoint_that_ranks_wrote_in_turns(by_name, on_ranks, tmp_path):
    on_ranks(3, save_replicas, tmp_path / "dcp", by_name)
    store, _ = imported(tmp_path / "dcp", tmp_path)
    assert_the_next_step_agrees(store, *trained(KINDS[zch.optim.Adam]))


def test_row_wise_state_of_tables_that_differ_only_in_dim(tmp_path):
    model = small_state() | small_state(table="user") | {WEIGHT.format("user"): torch.ones(5, 3)}
    state = {number: {"sum": torch.full((5, 1), value)} for number, value in enumerate((3.0, 15.0))}
    store, _ = imported({"model": model, "optim": {"state": state}}, tmp_path, "--lr", "1")
    store.update({"user": ([7], torch.ones(1, 3))})
    assert store.lookup({"user": [7]})["user"].tolist() == [[0.75] * 3]


def test_state_that_could_be_either_tables_is_left_out(tmp_path):
    model = build(True)
    optimizer = torch.optim.Adagrad(list(model.parameters())[1:])
    _, report = imported({"model": model.state_dict(), "o": optimizer.state_dict()}, tmp_path)
    assert report.count("give the optimizer named_parameters()") == 2


def test_state_that_zch_has_no_optimizer_for_is_left_out(tmp_path):
    model, optimizer = trained(torch.optim.RMSprop)
    saved = {"model": model.state_dict(), "o": optimizer.state_dict()}
    _, report = imported(saved, tmp_path, "--optimizer", "sgd", "--lr", "0.5")
    assert "['square_avg'] has no match in zch" in report
    assert "SGD(lr=0.5" in report
