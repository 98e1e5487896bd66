"""Sizes come from a checkpoint or a log."""

import numpy as np
import pytest
import torch

import zch
from zch.workloads.logs.events import Events, IdLists
from zch.workloads.plan.distinct import KEPT, DistinctCounter
from zch.workloads.plan.observed import from_events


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
    rows = [f"u{row % 700},{row % 3}|{10 + row % 5}" for row in range(2000)]
    (log := tmp_path / "log.csv").write_text("\n".join(["user,tags", *rows]))
    toml = """
        tables.user = { dim = 8, optimizer = "adam", ids = 700, ids_per_step = 100 }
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


@pytest.mark.parametrize("piece", [1, 7, 50, 64, 1000])
def test_batches_do_not_depend_on_how_the_log_is_read(piece):
    random = np.random.default_rng(0)
    cells = [random.integers(300, size=random.integers(4)) for _ in range(520)]

    def events(some):
        lists = IdLists(np.concatenate(some), np.array([len(cell) for cell in some]))
        return Events({"t": lists}, *[np.zeros(len(some))] * 3)

    log = [events(cells[at : at + piece]) for at in range(0, 520, piece)]
    (demand,) = from_events(log, 8, zch.optim.SGD(), 50)
    distinct = [len(set(np.concatenate(cells[at : at + 50]))) for at in range(0, 500, 50)]
    assert demand.ids_per_step == np.ceil(np.mean(distinct))
