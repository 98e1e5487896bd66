"""`zch plan` and `zch train`, with rows that spill or are in bfloat16."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import zch
from zch.cli.main import main
from zch.tools.plan.demand import Demand
from zch.tools.plan.spilling import spill_of


def report(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def plan(tmp_path, table, *flags):
    (tmp_path / "t.toml").write_text(f"[tables.t]\ndim = 64\n{table}")
    return report("plan", tmp_path / "t.toml", *flags)


def test_a_plan_needs_fewer_workers(tmp_path):
    sizes = [
        plan(tmp_path, f"ids = 1e9\n{dtype}", "--memory=32GiB", *flags)["recommended"]
        for dtype, flags in (("", []), ('dtype = "bfloat16"', []), ("", ["--spill"]))
    ]
    assert sizes == [16, 8, 3]
    on_gpu = plan(
        tmp_path, "ids = 1e9", "--memory=80GiB", "--device=cuda", "--backend=native", "--spill"
    )
    first = on_gpu["world_sizes"][0]
    assert first["host_memory"]["rows"] > 260e9 and first["device_memory"]["total"] < 80 * 2**30


def test_a_plan_foresees_the_disk_and_the_misses(tmp_path):
    rows, table, random = 40_000, zch.Table("t", 64), np.random.default_rng(0)
    odds = np.arange(1, rows + 1) ** -1.05
    with zch.Store([table], max_memory=3_300_000, spill=tmp_path) as store:
        for ids in np.arange(rows).reshape(-1, 500):
            store.assign("t", ids, np.ones((500, 64), np.float32))
        stats = []
        for _ in ("to warm up", "to count"):
            for ids in random.choice(rows, (40, 1000), p=odds / odds.sum()):
                store.lookup({"t": ids})
            stats.append(store.stats()["t"])
    before, after = stats
    hits, misses = after.cache_hits - before.cache_hits, after.cache_misses - before.cache_misses
    demand = Demand(table, rows, (hits + misses) // 40)
    planned = spill_of([demand], 1, 1, 3_300_000 - 48 * rows, to_disk=True)
    assert planned.spilled_bytes == pytest.approx(after.spilled_bytes, rel=0.1)
    assert 1 < 2 * misses / 40 / planned.transfers_per_step < 1.5


def test_training_gives_the_same_digest_when_it_spills(tmp_path):
    users, items = np.random.default_rng(0).integers(1500, size=(2, 3000))
    lines = [f"{user},{item},{(user + item) % 2}" for user, item in zip(users, items, strict=True)]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,label", *lines]))
    command = ["train", tmp_path / "log.csv", "--ids=user,item", "--label=label", "--dim=256"]
    command += ["--batch-size=128", "--dtype=bfloat16"]
    spilled = report(
        *command, "--max-memory=700kB", f"--spill={tmp_path}", f"--save={tmp_path}/saved"
    )
    assert spilled["digest"] == report(*command)["digest"]
    assert spilled["tables"]["user"]["hit_rate"] < 1 and spilled["tables"]["user"]["spilled_bytes"]
    assert zch.open(tmp_path / "saved").tables["user"].dtype == "bfloat16"
