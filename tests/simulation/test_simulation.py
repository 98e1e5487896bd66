"""The simulation patches Python's own modules, so each run has an interpreter to itself."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

RUNNER = Path(__file__).parents[1] / "support" / "run_simulation.py"


def simulate(*arguments, hash_seed=0):
    environment = {**os.environ, "PYTHONHASHSEED": str(hash_seed)}
    command = [sys.executable, RUNNER, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def fingerprints(output):
    return dict(re.findall(r"^seed (\d+) ended on .*: (\w+)$", output, re.MULTILINE))


@pytest.mark.slow
def test_a_seed_replays_exactly_whatever_ran_before_it():
    together = fingerprints(simulate("0:8", "--each"))
    assert len(set(together.values())) == 8
    apart = fingerprints(simulate("7", "5", "2", "--each", hash_seed=1))
    assert apart == {seed: together[seed] for seed in "752"}


@pytest.mark.slow
def test_no_seed_ends_on_wrong_rows_and_every_fault_is_met():
    output = simulate("0:300")
    met = re.findall(r"^ +([\d,]+) (.+)$", output, re.MULTILINE)
    assert len(met) > 17 and [event for count, event in met if count == "0"] == []
    assert re.search(r"^2\d\d of 300 seeds ended on the reference digest$", output, re.MULTILINE)
