"""A distributed checkpoint of two ranks loads at any world size, and training goes on."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchrec_models import (
    POOL,
    Plain,
    batch,
    build,
    call,
    random_ids,
    read,
    singles,
    step_both,
    trainable,
)

FIRST_STEPS, KNOWN = range(4), POOL[:150]


def state_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def save(folder):
    found = {}
    for bags in (True, False):
        model, plain = trainable(bags), Plain(bags)
        for seed in FIRST_STEPS:
            step_both(model, plain, partial(batch, seed, pool=KNOWN))
        dcp.save(state_of(model), checkpoint_id=folder / str(bags))
        found[bags] = read(model, POOL)
    return found


@pytest.fixture(scope="module")
def saved(on_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    return folder, on_ranks(2, save, folder)[0]


def load(folder, bags, then_load_state_dict):
    model, plain = trainable(bags), Plain(bags)
    call(model, singles(random_ids(300, seed=9)))  # The index must forget these.
    state = state_of(model)
    dcp.load(state, checkpoint_id=folder / str(bags))
    if then_load_state_dict:
        model.load_state_dict(state["model"])
        model.fused_optimizer.load_state_dict(state["optimizer"])
    found = read(model, POOL)
    # The plain model never stopped, so lost optimizer state would show.
    for seed in FIRST_STEPS:
        plain.step([batch(seed, rank, KNOWN) for rank in range(2)])
    for seed in range(10, 13):
        step_both(model, plain, partial(batch, seed))
    return found


def load_both_ways(folder, turn):
    return {bags: load(folder, bags, bags == turn) for bags in (True, False)}


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_each_id_keeps_its_slot_row_and_state(saved, world_size, on_ranks):
    folder, expected = saved
    for found in on_ranks(world_size, load_both_ways, folder, world_size == 3):
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("bags", [True, False])
def test_an_unsharded_model_loads_it(saved, bags):
    (folder, expected), model = saved, build(bags)
    call(model, singles(random_ids(300, seed=9)))
    dcp.load({"model": model.state_dict()}, checkpoint_id=folder / str(bags))
    torch.testing.assert_close(read(model, POOL), expected[bags], atol=0, rtol=0)
    ids = torch.cat([random_ids(300, seed=8), POOL])
    slots, old = call(model, singles(ids))[1]["seen"], expected[bags][1]["seen"]
    assert slots.unique().numel() == len(ids)
    assert torch.equal(slots[300:][old % 8 != 7], old[old % 8 != 7])
