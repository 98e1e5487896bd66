"""`zch bench` as a user meets it: options, refusals and files."""

import dataclasses
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import zch
from zch.cli.bench import bench
from zch.tools.bench import machine
from zch.tools.bench.catalog import CASES
from zch.tools.bench.processes import Hosted
from zch.tools.bench.runs import Run, plan
from zch.tools.bench.settings import Options, flag_of
from zch.tools.bench.traffic import Sampler, log_ranks, population
from zch.tools.logs.events import LogSpec

TINY = "--rows 2000 --batch-sizes 100 --dim 8 --rounds 1"


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text("user,item\n7,7|9\n8,\n7,9\n")
    return LogSpec(tmp_path / "log.csv", ("user", "item"))


def invoke(arguments):
    return CliRunner().invoke(bench, arguments.split())


def test_a_run_in_a_fresh_process_writes_a_table_json_and_a_chart():
    result = invoke(f"scale {TINY} --log log.csv --ids user,item --json r.json --chart r.png")
    assert result.exit_code == 0, result.output
    assert "| Lookup + update, 2,000 live IDs, the log, 100 IDs | zch, 200 live" in result.output
    case = json.loads(Path("r.json").read_text())["cases"]["scale"]
    assert (case["options"]["rows"], case["options"]["log"]["ids"]) == (2000, ["user", "item"])
    assert [len(seconds) for seconds in case["results"][0]["zch"]["rounds"]] == [10]
    assert Path("r.png").read_bytes().startswith(b"\x89PNG")


def test_a_case_that_fails_leaves_the_others_results(in_one_process):
    Path("wide.csv").write_text("user\n" + "\n".join(map(str, range(300))))
    result = invoke(f"scale threads {TINY} --log wide.csv --ids user --chart r.svg")
    assert result.exit_code == 1
    assert "case scale: wide.csv has 300 distinct IDs, and a table only 200 rows" in result.output
    assert "| zch, 1 thread |" in result.output and "<svg" in Path("r.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hash --dim 8", "--dim acts on none of the cases to run"),
        ("scale --trainers 2", "name one of: trainers, wire, fleet"),
        ("scale --rows 2000000000 --dim 4096", "GB, and this machine has"),
        ("scale --batch-sizes 10,0", "0 is not in the range"),
        ("scale --momentum 0.9", "has no momentum"),
        ("scale --lr nan", "must be a finite number"),
        ("scale --world-size 5", "768"),
        ("scale --device tpu", "device must be"),
        ("bag --optimizer rowwise-adagrad", "torch's sparse optimizers match only"),
        ("bag --pooling-factors 3,4", "raise --tables"),
        ("bag --poolings 3 --batch-sizes 59", "one bag of each feature is 60 IDs"),
        ("bag --poolings sum+max", "'max' is not one of"),
        ("model --tables 1", "two-tower needs --tables 2"),
        ("tables --batch-sizes 20", "counts over all 26 tables"),
        ("reshard --world-size 256", "4 times --world-size must divide 768"),
        ("scale --distributions log", "--log and the distribution log go together"),
        ("scale --ids user", "--ids needs --log"),
        ("scale --log log.csv --ids user --label item", "--label is of no use"),
        ("scale --log log.csv --ids buyer", "buyer"),
        ("scale --chart r.jpg", "must name a .png or .svg file"),
        ("delta --chart r.png", "--chart draws ratios"),
        ("scale --json absent/r.json", "no file in a directory that exists"),
    ],
)
def test_refusals(arguments, message):
    if arguments.startswith("hash"):
        pytest.importorskip("torchrec")
    result = invoke(arguments)
    assert result.exit_code in (1, 2) and message in result.output


def test_a_missing_peer_refuses_a_named_case_and_leaves_out_a_default_one(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda m: m != "torchrec" and find(m))
    assert "case train cannot run: it needs torchrec, which is not" in invoke("train").output
    runs, notices = plan([], {"rounds": 2})
    assert "bag" in [run.name for run in runs] and "train" not in [run.name for run in runs]
    assert any(notice.startswith("case train is left out: it needs torchrec") for notice in notices)


def test_an_option_reaches_the_cases_that_take_it_and_the_others_are_named():
    (scale, start), notices = plan(["scale", "start"], {"rows": 10**6})
    assert (scale.options.rows, start.options) == (10**6, CASES["start"].own)
    assert notices == ["--rows does not act on start"]


@pytest.mark.parametrize("name", CASES)
def test_each_case_stays_under_8_gb(name):
    assert Run(name, CASES[name].own).memory_bytes() < 8e9


def test_the_memory_limit_is_the_machines(monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 4 * 10**9)
    assert "this machine has 4.0 GB; lower --rows" in invoke("scale").output


def test_the_manual_says_which_cases_an_option_acts_on():
    page = (Path(__file__).parents[3] / "docs" / "performance.md").read_text()
    for field in dataclasses.fields(Options):
        (cell,) = re.findall(rf"(?m)^\| `{flag_of(field.name)}[ `].*\| (.*) \|$", page)
        named = set(re.findall(r"`([a-z0-9-]+)`", cell))
        said = CASES.keys() - named if cell.startswith("All but") else named
        assert said == {name for name, case in CASES.items() if field.name in case.takes}, (
            field.name
        )


def test_the_command_loads_neither_torch_nor_the_peers():
    code = "import sys, zch.cli.bench; sys.exit(bool({'torch', 'matplotlib'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_hosted_object_has_its_threads_and_reports_its_end():
    with Hosted("importlib:import_module", "os", threads=3) as hosted:
        hosted.begin("getenv", "ZCH_THREADS")
        assert hosted.finish() == "3"
        hosted.begin("_exit", 7)
        with pytest.raises(zch.ZchError, match="ended with status 7"):
            hosted.finish()


def test_a_log_keeps_its_order_and_its_columns_apart(log):
    assert log_ranks(log).tolist() == [0, 2, 3, 1, 0, 3]


def test_zipf_has_its_exponent_and_each_table_its_own_ids():
    options = Options(tables=2, rows=2000)
    first, second = Sampler(options, "zipf")([1_000_000, 10], seed=0)
    counts = first.bincount().sort(descending=True).values
    assert counts[0] / counts[3] == pytest.approx(4**1.05, rel=0.02)
    assert first.max() < 1000 <= second.min()
    assert torch.equal(population(options) % 1000, torch.arange(2000) % 1000)
