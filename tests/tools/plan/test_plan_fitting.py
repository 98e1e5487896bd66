"""The recommendation follows the rules by which workers refuse."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from zch_server import admission, resources

from zch.core.routing import buckets_of
from zch.tools.plan import costs, fitting

BILLION = "tables.t = { dim = 64, ids = 1e9 }"  # 297 GB of tables.


def test_tables_must_fit_the_default_share_and_not_just_the_memory(planned):
    report = planned(BILLION, "--memory=100GB")
    obstacles = [report["at"][size]["obstacle"] for size in (2, 4, 6)]
    assert obstacles == ["memory", "max_memory", None]
    assert report["recommended"] == 6


def test_the_native_backend_keeps_a_map_on_the_gpu(planned):
    default, native = (
        planned(BILLION, "--device=cuda", "--memory=100GB", *flags)["at"][4]["device_memory"]
        for flags in ([], ["--backend=native"])
    )
    assert 17 <= (native["rows"] - default["rows"]) / 250e6 <= 17 + (260 + 17) / 16


def test_beside_a_gpu_the_index_must_fit_the_host(planned):
    assert planned(BILLION, "--device=cuda", "--memory=100GB")["recommended"] == 4
    report = planned(BILLION, "--device=cuda", "--memory=100GB", "--host-memory=6500MB")
    assert (report["at"][6]["obstacle"], report["recommended"]) == ("host_memory", 8)


@pytest.mark.parametrize(
    ("settings", "obstacle"),
    [
        ("dim = 1, ids = 3e9", "rows"),
        ("dim = 256, ids = 2e6, ids_per_step = 2e6", "step"),
    ],
)
def test_limits_hold_with_any_memory(planned, settings, obstacle):
    report = planned(f"tables.t = {{ {settings} }}", "--memory=10TB")
    assert (report["at"][1]["obstacle"], report["recommended"]) == (obstacle, 2)


def test_it_fails_if_nothing_fits(run_plan):
    result = run_plan(BILLION, "--memory=200MB")
    assert result.exit_code == 1
    assert "no world size fits" in result.output and "Recommended" not in result.output


@pytest.mark.parametrize("world_size", [4, 128, 768])
def test_the_fullest_share_is_near_a_real_one(world_size):
    ranks = buckets_of(np.arange(1_000_000)) * world_size // 768
    fullest = np.bincount(ranks).max()
    assert costs.fullest_share(1_000_000, world_size) == pytest.approx(fullest, rel=0.03)


def test_the_constants_are_the_workers():
    assert (resources._HOST_SHARE, resources._GPU_SHARE) == (fitting.HOST_SHARE, fitting.GPU_SHARE)
    least = admission.Bounds.of(1)
    assert least.reply_bytes == fitting.LEAST_REPLY_BYTES
    assert least.step_bytes == fitting.LEAST_STEP_BYTES


def test_the_manuals_example_prints_what_it_shows_and_needs_no_torch(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "world-size.md").read_text()
    (toml,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    ((command, shown),) = re.findall(r"```console\n\$ zch (.*?)\n(.*?)```", page, re.DOTALL)
    (tmp_path / "tables.toml").write_text(toml)
    script = "import sys; sys.modules['torch'] = None; from zch.cli.main import main; main()"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *shlex.split(command)], cwd=tmp_path, text=True, timeout=60
    )
    assert printed == shown
    assert "Recommended: world size 128." in shown
