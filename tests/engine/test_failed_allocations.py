"""Each allocation of the core fails in turn, under every kind of call that a store takes.

tests/support/failed_allocations.py has the scenarios and their checks. tests/native has the same
for the core alone.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
SCENARIOS = ["steps", "tensor steps", "snapshots", "saves", "loads", "journal"]

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="it compiles and preloads a library"
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("allocations") / "failing.so"
    source = TESTS / "native" / "failing_allocations.cpp"
    subprocess.check_call(["c++", "-std=c++20", "-shared", "-fPIC", source, "-o", built, "-ldl"])
    return built


def refusals(library, scratch, stride, scenarios):
    script = TESTS / "support" / "failed_allocations.py"
    command = [sys.executable, script, library, scratch, str(stride), *scenarios]
    environment = {**os.environ, "LD_PRELOAD": str(library)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout)


@pytest.mark.slow
def test_some_allocations_of_every_scenario(library, tmp_path):
    counts = refusals(library, tmp_path, 101, SCENARIOS)
    assert all(sum(counts[name]) > 0 for name in SCENARIOS)


@pytest.mark.slow
@pytest.mark.timeout(1800)  # A scenario has up to 2,000 trials.
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_allocation(library, tmp_path, scenario):
    # The tensor engine is slow, and "steps" fails each allocation of the index that it shares.
    stride = 3 if scenario == "tensor steps" else 1
    assert min(refusals(library, tmp_path, stride, [scenario])[scenario]) > 10
