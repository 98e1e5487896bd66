"""Sizes come from a checkpoint or a log."""

import numpy as np
import pytest
import torch

import zch
from zch.tools.logs.events import Events, IdLists
from zch.tools.plan.distinct import KEPT, DistinctCounter
from zch.tools.plan.observed import from_events


def test_a_checkpoint_counts_with_its_deltas(tmp_path, planned):
    tables = [zch.Table("a", 8), zch.Table("b", 4, min_count=2), zch.Table("unused", 4)]
    with zch.Store(tables, world_size=2) as store:
        store.update({"a": (range(1000), torch.ones(1000, 8)), "b": (range(9), torch.ones(9, 4))})
        store.save(tmp_path)
        store.update({"a": (range(900, 1200), torch.ones(300, 8)), "b": ([1], torch.ones(1, 4))})
        store.remove("a", range(50))
        store.save(tmp_path, delta=True)
    report = planned(tmp_path, "--batch-size=100")
    found = {n: (t["rows"], t["pending"], t["ids_per_step"]) for n, t in report["tables"].items()}
    assert found == {"a": (1150, 0, 100), "b": (1, 8, 9), "unused": (0, 0, 0)}
    assert planned(tmp_path / "manifest.json", "--batch-size=100") == report


def test_a_log_plans_as_its_toml_does(tmp_path, planned):
    rows = [f"u{row},{row % 3}|{10 + row % 5}" for row in range(2000)]
    (log := tmp_path / "log.csv").write_text("\n".join(["user,tags", *rows]))
    toml = """
        tables.user = { dim = 8, optimizer = "adam", ids = 2000, ids_per_step = 100 }
        tables.tags = { dim = 8, optimizer = "adam", ids = 8, ids_per_step = 8 }
    """
    flags = "--ids=user,tags", "--dim=8", "--optimizer=adam", "--batch-size=100"
    assert planned(log, *flags) == planned(toml)


def test_a_large_count_is_marked_as_an_estimate(tmp_path, run_plan):
    (log := tmp_path / "log.csv").write_text("\n".join(["user", *map(str, range(KEPT + 5000))]))
    assert "about 26" in run_plan(log, "--ids=user").output


@pytest.mark.parametrize("count", [0, KEPT, KEPT + 1, 3_000_000])
def test_the_count_is_exact_while_small_and_close_beyond(count):
    ids, counter = (np.arange(count) - 5) << 32, DistinctCounter()
    for part in np.array_split(np.concatenate([ids, ids[::2]]), 7):
        counter.add(part)
    assert counter.is_exact == (count <= KEPT)
    assert counter.count() == pytest.approx(count, rel=0 if counter.is_exact else 0.008)


def test_a_batch_is_of_shuffled_rows_however_the_log_is_read():
    users = np.repeat(np.arange(1000), 20)  # Sorted, so 1,000 neighbouring rows have 50 users.

    def per_step(piece):
        lists = (IdLists(some, np.ones_like(some)) for some in np.split(users, users.size // piece))
        log = (Events({"t": each}, *[np.zeros(piece)] * 3) for each in lists)
        return from_events(log, 8, zch.optim.SGD(), 1000)[0].ids_per_step

    assert per_step(100) == per_step(20_000) == pytest.approx(1000 * (1 - 0.95**20), rel=0.05)
