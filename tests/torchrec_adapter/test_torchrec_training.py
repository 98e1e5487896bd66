"""With zch's module, TorchRec trains as a plain table with a row for each ID does."""

from functools import partial

import pytest
import torch
from torchrec_models import (
    POOL,
    SIZE,
    START,
    Plain,
    batch,
    build,
    call,
    loss_of,
    random_ids,
    ranks,
    read,
    singles,
    step_both,
    trainable,
)

import zch


def equals_plain_training():
    for bags in (True, False):
        model, plain = trainable(bags), Plain(bags)
        for seed in range(4):
            step_both(model, plain, partial(batch, seed))
        step_both(model, plain, partial(batch, 4, longest=0))
        step_both(model, plain, lambda rank: batch(5, rank, longest=3 * rank))
        step_both(model, plain, partial(batch, 6, pool=POOL[:1]))  # All for one rank.
        step_both(model, plain, partial(batch, 7, pool=POOL[:3].int()))
        for _ in range(2):
            step_both(model, plain, lambda rank: singles(POOL))


def weights_count():
    model, plain = trainable(True, weighted=True, need_preprocess=False), Plain(True)
    for seed in range(4):
        step_both(model, plain, partial(batch, seed, weighted=True), prepare=zch.torchrec.mix_ids)
    other = trainable(True)
    slots = [call(other, batch(seed, ranks()[0]))[1] for seed in range(4)][-1]
    again = call(model.eval(), zch.torchrec.mix_ids(batch(3, ranks()[0], weighted=True)))[1]
    torch.testing.assert_close(again, slots)


def new_ids_get_slots_of_their_own():
    ids, size = random_ids(65_536), zch.torchrec.zch_size_for(65_536)
    slots = call(trainable(False, size=size), singles(ids))[1]
    assert slots["seen"].unique().numel() == 65_536
    assert torch.equal(slots["seen"], slots["bought"])
    assert torch.equal(slots["viewer"] // (size // 768), torch.as_tensor(zch.bucket_of(ids)))


def eval_mode_admits_nothing():
    model, unknown = trainable(True), random_ids(50, seed=1)
    loss_of(call(model, singles(POOL))[0]).backward()
    for _ in range(2):
        vectors, slots = read(model, unknown)
        last_slots = (torch.as_tensor(zch.bucket_of(unknown)) + 1) * (SIZE // 768) - 1
        assert torch.equal(slots["seen"], last_slots)
        assert (vectors["seen"] == START).all()
    assert (read(model, POOL)[0]["seen"] != START).all()


@pytest.mark.parametrize("world_size", [None, 3])
@pytest.mark.parametrize(
    "check",
    [
        equals_plain_training,
        weights_count,
        new_ids_get_slots_of_their_own,
        eval_mode_admits_nothing,
    ],
)
def test_training(check, world_size, on_ranks):
    on_ranks(world_size, check) if world_size else check()


def test_unsharded_weights_need_no_mixing():
    model, plain = trainable(True, weighted=True), Plain(True)
    for seed in range(3):
        step_both(model, plain, partial(batch, seed, weighted=True))


@pytest.mark.cuda
def test_ids_on_a_gpu_get_the_same_slots_and_rows():
    on_gpu, on_cpu = build(True, "cuda", size=1536), build(True, size=1536)
    for seed in range(3):
        ids = random_ids(300, seed)
        found = call(on_gpu, singles(ids.cuda()))
        assert found[1]["seen"].is_cuda
        torch.testing.assert_close(found, call(on_cpu, singles(ids)), check_device=False)
