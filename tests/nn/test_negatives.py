"""`zch.Negatives`: what it draws, and that nothing but the store's state decides it."""

import copy
import math
from pathlib import Path

import formula_reference as ref
import numpy as np
import pytest
import torch
import xxhash

import zch

FORMATS = Path(__file__).parents[2] / "docs" / "formats.md"
TABLES = [zch.Table("item", 4, min_count=2), zch.Table("empty", 1)]


def with_counts(counts, **options):
    store = zch.Store(TABLES, **options)
    ids = torch.tensor(list(counts)).repeat_interleave(torch.tensor(list(counts.values())))
    store.update({"item": (ids, torch.ones(len(ids), 4))})
    return store


@pytest.mark.parametrize("power", [0, 0.75, 1, -0.5])
def test_ids_come_in_proportion(power):
    live = {-(2**63): 2, 0: 2, 7: 2, 2**63 - 1: 9, 5: 100}
    ids, log_q = zch.Negatives(with_counts(live | {8: 1}), "item", power=power)(200_000)
    assert (ids.dtype, log_q.dtype) == (torch.int64, torch.float32)
    assert set(ids.tolist()) == set(live)
    for id_, count in live.items():
        share = count**power / sum(each**power for each in live.values())
        assert (ids == id_).double().mean() == pytest.approx(share, abs=0.004)
        assert log_q[ids == id_].unique().tolist() == [pytest.approx(math.log(share), abs=1e-6)]


def test_the_written_formula():
    negatives = zch.Negatives(with_counts({3: 2, 1: 2, 9: 4}, seed=5), "item", power=1)
    for call in (1, 2):
        key = xxhash.xxh64_intdigest(f"negatives 5 1 {call} item".encode())
        words = [ref.mix((key + k * 0x9E3779B97F4A7C15) % 2**64) for k in range(1, 101)]
        u = [(word >> 11) / 2**53 for word in words]
        expected = [
            9 if a < 0.5 else [1, 3][int(2 * b)] for a, b in zip(u[::2], u[1::2], strict=True)
        ]
        assert negatives(50)[0].tolist() == expected
        assert call > 1 or f"`{' '.join(map(str, expected[:8]))}`" in FORMATS.read_text("utf-8")


class Sampler(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        self.items = zch.Embedding(store, "item")
        self.negatives = zch.Negatives(store, "item", refresh=8)

    def forward(self, ids):
        drawn, log_q = self.negatives(16)
        scores = self.items(ids) @ self.items(drawn, count=False).T - log_q
        return scores.sum(), [drawn.tolist(), log_q.tolist()]


def train(store, model, until):
    optimizer, draws = zch.StoreOptimizer(store), []
    while store.step < until:
        loss, drawn = model(torch.from_numpy(np.random.default_rng(store.step).zipf(1.3, 60) % 99))
        loss.backward()
        optimizer.step()
        draws.append(drawn)
    return draws


def whole_run(store):
    return train(store, Sampler(store), 20), store.digest()


def test_the_same_at_every_world_size_and_on_workers(start_workers):
    expected = whole_run(zch.Store(TABLES))
    assert expected[0][0] == [[], []] and len(expected[0][1][0]) == 16
    assert whole_run(zch.Store(TABLES, world_size=12)) == expected
    with zch.connect(start_workers(2).addresses, TABLES) as store:
        assert whole_run(store) == expected


@pytest.mark.parametrize(("step", "with_state"), [(11, True), (3, True), (8, False)])
def test_the_same_after_a_resume(tmp_path, step, with_state):
    draws, digest = whole_run(zch.Store(TABLES))
    train(store := zch.Store(TABLES), model := Sampler(store), step)
    store.save(tmp_path, extra=model.state_dict())
    model = Sampler(store := zch.Store.load(tmp_path, world_size=3))
    if with_state:
        model.load_state_dict(zch.load_extra(tmp_path))
    assert (train(store, model, 20), store.digest()) == (draws[step:], digest)


def test_counts_are_read_again_once_a_period():
    store, newest = with_counts({0: 2}), []
    negatives = zch.Negatives(store, "item", power=0, refresh=6)
    while store.step <= 13:
        newest.append(negatives(999)[0].max().item() + 1)
        store.update({"item": ([store.step] * 2, torch.ones(2, 4))})
    assert newest == [1, 2, 2, 4, 4, 6, 6, 6, 6, 6, 6, 12, 12]


def test_copies_and_bad_input():
    store = with_counts({1: 2, 2: 3})
    model = Sampler(store)
    assert copy.deepcopy(model).negatives(9)[0].equal(model.negatives(9)[0])
    assert not isinstance(zch.freeze(model).negatives, zch.Negatives)
    for call, message in [
        (lambda: zch.Negatives(store, "items"), "'items'"),
        (lambda: zch.Negatives(store, "item", power=math.nan), "power must be"),
        (lambda: zch.Negatives(store, "item", refresh=0), "refresh must be"),
        (lambda: model.negatives(-1), "number of negatives"),
    ]:
        with pytest.raises(zch.InvalidInput, match=message):
            call()
