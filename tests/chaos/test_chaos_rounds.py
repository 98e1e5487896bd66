"""A few rounds of the chaos test. `make chaos` runs many."""

import subprocess
import sys
from pathlib import Path

from chaos_plan import plan_of

RUN_CHAOS = Path(__file__).parents[1] / "support" / "run_chaos.py"
SEEDS = (0, 55, 75, 171, 179)
KINDS = [
    "kill worker: before prepare",
    "kill worker: after prepare",
    "kill worker: mid-append",
    "kill worker: mid-commit",
    "kill worker: compaction",
    "kill worker: resize",
    "worker: full save",
    "worker: delta save",
    "kill new worker: resize",
    "kill resize: after switch",
    "kill resize: before switch",
    "kill trainer: before prepare",
    "kill trainer: after one prepare",
    "kill trainer: mid-commit",
    "kill trainer: full save",
    "kill trainer: delta save",
    "proxy: drop request",
    "proxy: drop reply",
    "proxy: delay reply",
    "proxy: cut reply",
    "proxy: duplicate late",
]


def lacking(seeds):
    plans = [plan_of(seed) for seed in seeds]
    faults = [fault for plan in plans for fault in plan.faults]
    met = {kind: any(kind in fault.kind for fault in faults) for kind in KINDS}
    met["a restore"] = any(fault.then_restore for fault in faults)
    met["one trainer and two"] = len({plan.trainers for plan in plans}) == 2
    met["a root and none"] = len({plan.root for plan in plans}) == 2
    return [kind for kind, found in met.items() if not found]


def test_the_seeds_cover_the_kinds_of_fault():
    assert not lacking(SEEDS)


def test_each_round_ends_with_the_reference_digest():
    # A process has one fork server, and ours needs other imports than the checkpoint tests'.
    command = [sys.executable, RUN_CHAOS, *map(str, SEEDS)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"{len(SEEDS)} of {len(SEEDS)} rounds" in run.stdout
