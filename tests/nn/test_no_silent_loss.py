"""Ordinary changes to a training loop leave a row with exactly its gradient."""

import dataclasses
import warnings

import pytest
import torch

import zch

ONE = torch.tensor([1])


def table(lr=1.0):
    return zch.Table("t", 1, optimizer=zch.optim.SGD(lr=lr), init=zch.init.Zeros(), ttl=10)


@pytest.fixture
def store():
    return zch.Store([table()])


@pytest.mark.parametrize("decay", ["as a second loss", "by hand"])
def test_weight_decay_over_all_parameters(decay, store):
    rows, sparse = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
    rows(ONE).sum().backward()
    for parameter in rows.parameters():
        if decay == "by hand":
            parameter.grad.add_(parameter.data, alpha=1e-4)
        else:
            parameter.pow(2).sum().backward()
    sparse.step()
    assert rows(ONE).item() == -1


@pytest.mark.parametrize("then", ["retry", "next batch"])
def test_a_refused_step_under_a_scaler(then, store):
    rows, sparse = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
    store.assign("t", [2], [[0.0]], clock=1000)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(rows(ONE).sum()).backward()
    with pytest.raises(zch.InvalidInput, match="leaps"):
        scaler.step(sparse, clock=10**6)
    if then == "next batch":
        scaler.update()
        sparse.zero_grad()
        scaler.scale(rows(ONE).sum()).backward()
    scaler.step(sparse, clock=1001)
    assert rows(ONE).item() == -1


def test_a_restored_learning_rate_reaches_the_optimizer(store, tmp_path):
    rows, sparse = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
    store.save(tmp_path)
    store.restore(tmp_path, tables=[table(lr=0.25)])
    rows(ONE).sum().backward()
    sparse.step()
    assert rows(ONE).item() == -0.25


def test_a_dense_optimizer_leaves_the_anchor_at_zero(store):
    rows = zch.Embedding(store, "t")
    dense = torch.optim.Adam(rows.parameters())
    (rows(ONE) * torch.nan).sum().backward()
    dense.step()
    assert [parameter.item() for parameter in rows.parameters()] == [0]


def test_the_index_shrinks_after_a_burst_has_expired(store):
    store.update({"t": (torch.arange(500_000), torch.ones(500_000, 1))}, clock=100)
    peak = store.stats()["t"].bytes
    for clock in (200, 201):
        store.update({"t": (torch.arange(5000) + 5000 * clock, torch.ones(5000, 1))}, clock=clock)
    per_bucket = 256  # What expiry keeps for each, once it has run.
    assert store.stats()["t"].bytes < peak - 500_000 * 5 + 768 * per_bucket


def test_a_frozen_table_with_a_ttl_warns_before_it_empties(store, tmp_path):
    rows, sparse = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
    with warnings.catch_warnings(action="error"):
        rows(ONE).sum().backward()
        sparse.step()
        sparse.step()  # A table that a step merely leaves out is no cause.
    rows.requires_grad_(False)
    with pytest.warns(RuntimeWarning, match="'t' is frozen, but has ttl=10") as caught:
        for _ in range(3):
            sparse.step()
    assert len(caught) == 1

    store.save(tmp_path)
    store.restore(tmp_path, tables=[dataclasses.replace(table(), ttl=None)])
    sparse = zch.StoreOptimizer(store)
    with warnings.catch_warnings(action="error"):
        for _ in range(20):
            sparse.step()
    assert rows(ONE).item() == -1


@pytest.mark.parametrize(("clocks", "warned_at"), [([None] * 9, 5), (range(94, 106, 2), 3)])
def test_a_table_that_is_read_without_gradients_warns_after_half_its_ttl(clocks, warned_at, store):
    rows, sparse = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in range(24):  # An evaluation between steps, and a gradient now and then.
            rows(ONE).sum().backward() if step % 4 == 3 else rows(ONE).detach()
            sparse.step(clock=None if clocks[0] is None else 70 + step)
        for step, clock in enumerate(clocks):
            assert len(caught) == (step > warned_at)
            with torch.no_grad():
                assert rows(ONE).item() == -6 or step > warned_at
            sparse.step(clock=clock)
    assert "'t' has had no gradient for" in str(caught[0].message)
