"""Each --serve-dtype against the formula and the error bound of docs/serving.md."""

import numpy as np
import pytest
import torch
from replica_support import following

import zch
from zch.core.native import core

DIMS = (1, 3, 8, 67)
MOST = float(np.finfo(np.float32).max)
BYTES = {"float32": 256, "float16": 128, "bfloat16": 128, "int8": 68}


def weights_for(dim):
    random = np.random.default_rng(dim)
    rows = random.standard_normal((2000, dim)) * 10.0 ** random.integers(-44, 37, (2000, 1))
    rows[0], rows[1], rows[2, 0], rows[3], rows[4] = 0, MOST, -MOST, 65520, 1 + 2**-8
    return torch.from_numpy(rows.astype(np.float32))


def formula(dtype, weights):
    """What is served, and how far that may be from the weights."""
    if dtype == "float32":
        return weights, 0
    if dtype == "int8":
        scale = weights.abs().amax(1, keepdim=True).div(127).clamp(max=2.6793884e36)
        levels = (weights / scale.where(scale > 0, 1)).round().clamp(-127, 127)
        return levels * scale, 0.5001 * scale.double() + 2.0**-142
    kind = getattr(torch, dtype)
    limits = torch.finfo(kind)
    kept = weights.clamp(-limits.max, limits.max)
    rounding = kept.double().abs().clamp(min=limits.tiny) * limits.eps / 2
    return kept.to(kind).float(), rounding + (weights.double() - kept).abs()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tables = [zch.Table(f"dim{dim}", dim, optimizer=zch.optim.Adam()) for dim in (*DIMS, 64)]
    store, path = zch.Store(tables, seed=3), tmp_path_factory.mktemp("ckpt")
    for table in tables:
        store.assign(table.name, torch.arange(2000), weights_for(table.dim))
    store.save(path)
    return store, path


@pytest.mark.parametrize("dtype", BYTES)
def test_rows_follow_the_formula_and_unknown_ids_are_exact(saved, dtype):
    exact, path = saved
    store, _ = following(path, 2, dtype)
    for dim in DIMS:
        name, weights, ids = f"dim{dim}", weights_for(dim), torch.arange(-50, 2000)
        (expected, bound), rows = formula(dtype, weights), store.lookup({name: ids})[name]
        assert rows[50:].equal(expected)
        assert ((rows[50:].double() - weights).abs() <= bound).all()
        assert store.export(name)[1].equal(expected)
        assert rows[:50].equal(exact.lookup({name: ids[:50]})[name])
        assert not store.lookup({name: ids[:50]}, missing="zeros")[name].any()
        assert store.lookup({name: []})[name].shape == (0, dim)


@pytest.mark.parametrize("dtype", BYTES)
def test_a_row_takes_its_weights_and_no_optimizer_state(saved, dtype):
    stats = following(saved[1], 1, dtype)[0].stats()["dim64"]
    index = saved[0].stats()["dim64"].bytes - core.resident_bytes(2000 * 3 * 256)
    assert stats.bytes == pytest.approx(index + core.resident_bytes(2000 * BYTES[dtype]), rel=0.1)
    assert stats.backend == f"replica-{dtype}"
