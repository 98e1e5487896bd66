"""A slot that changes owner keeps neither its row nor its optimizer state."""

import pytest
import torch
from torchrec_models import (
    SETTINGS,
    START,
    TINY,
    Plain,
    RowWiseAdagrad,
    build,
    call,
    loss_of,
    read,
    rivals,
    shard,
    singles,
    step_both,
    torchrec,
    trainable,
)

import zch


def replaces_every_other_owner(model, bags, kind, optimizer=None):
    ids = rivals()
    plain = Plain(bags, kind, ids.flatten())
    for newcomers in ids:
        owners = torch.where(torch.arange(768) % 2 == 0, newcomers, ids[0])
        for _ in range(2):
            step_both(model, plain, lambda rank, ids=owners: singles(ids), optimizer)


@pytest.mark.parametrize("bags", [True, False])
@pytest.mark.parametrize("kind", [RowWiseAdagrad, torch.optim.Adagrad, torch.optim.Adam])
def test_unsharded(bags, kind):
    model = build(bags, size=TINY)
    replaces_every_other_owner(model, bags, kind, kind(model.parameters(), **SETTINGS))
    replaces_every_other_owner(trainable(bags, kind, size=TINY), bags, kind)


def test_under_torchrecs_optimizer_wrappers():
    model, kind = build(True, size=TINY), torch.optim.Adagrad
    keyed = torchrec.optim.KeyedOptimizerWrapper(
        dict(model.named_parameters()), lambda parameters: kind(parameters, **SETTINGS)
    )
    replaces_every_other_owner(model, True, kind, torchrec.optim.CombinedOptimizer([keyed]))


def fused(bags):
    for kind in (RowWiseAdagrad, torch.optim.Adagrad):
        replaces_every_other_owner(trainable(bags, kind, size=TINY), bags, kind)


def stateless(bags):
    model = shard(build(bags, "meta", size=TINY))  # Fused SGD.
    for ids in rivals():
        vectors, _ = call(model, singles(ids))
        assert (vectors["seen"] == START).all()
        loss_of(vectors).backward()


def dense(bags):
    model, kind = shard(build(bags, "meta", size=TINY), "dense"), torch.optim.Adagrad
    replaces_every_other_owner(model, bags, kind, kind(model.parameters(), **SETTINGS))


# On a CPU, FBGEMM's dense kernel always pools.
@pytest.mark.parametrize(
    ("kernel", "bags"), [(fused, True), (fused, False), (stateless, True), (dense, True)]
)
def test_sharded(kernel, bags, on_ranks):
    on_ranks(2, kernel, bags)


def test_a_newcomer_gets_a_row_from_the_default_initializer():
    model, (first, second, _) = build(True, size=TINY, init=None), rivals()
    old, new = (call(model, singles(ids))[0]["viewer"] for ids in (first, second))
    assert (old != new).any(1).all()
    assert 0 < new.abs().max() <= TINY**-0.5


def test_without_eviction_a_full_bucket_warns():
    def keeping(size, device):
        return zch.torchrec.ZchManagedCollisionModule(size, device, eviction=None)

    model, (first, second, _) = build(True, size=TINY, module=keeping), rivals()
    call(model, singles(first))
    with pytest.warns(Warning, match="is full: 768 new IDs"):
        assert torch.equal(call(model, singles(second))[1]["seen"], torch.arange(1, TINY, 2))
    assert torch.equal(read(model, first)[1]["seen"], torch.arange(0, TINY, 2))
