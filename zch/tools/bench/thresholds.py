"""The values of the JSON keys `at_least` and `at_most`, on which users' programs may rely.

They are frozen: nothing else shows them, and a new case gets none.
"""

from dataclasses import replace
from typing import Any

from zch.tools.bench.results import Comparison, Result
from zch.tools.bench.runs import Run
from zch.tools.bench.settings import Traffic

# By case, and then by a word that tells its results apart, where they differ.
_THRESHOLDS: dict[str, dict[str, float]] = {
    "hash": {"hits": 8, "misses": 30},
    "hash-train": {"": 20},
    "train": {"MCH": 5, "ready": 0.8},
    "bag": {"": 3},
    "threads": {"": 1.5},
    "scale": {"": 0.6},
    "grpc": {"": 0.8},
    "rpc": {"": 2},
    "tables": {"": 0.8},
    "start": {"": 0.5},
    "reshard": {"": 0.7},
    "memory": {"": 40},
    "growth": {"final": 2, "worst": 2, "slowest": 10},
    "soak": {"": 1.05},
}


def threshold_of(run: Run, result: Result) -> float | None:
    if run.name not in _THRESHOLDS or not _has_own_options(run, result.traffic):
        return None
    text = f"{result.work} {result.beside}" if isinstance(result, Comparison) else result.work
    return next((value for word, value in _THRESHOLDS[run.name].items() if word in text), None)


def _has_own_options(run: Run, traffic: Traffic | None) -> bool:
    own, options = run.case.own, run.options
    harmless: dict[str, Any] = {"rounds": own.rounds, "log": None}
    if traffic is not None:
        harmless |= {"batch_sizes": own.batch_sizes, "distributions": own.distributions}
    if options.backend == "native":
        harmless["backend"] = None
    if options.table() == own.table():
        harmless |= dict.fromkeys(("lr", "momentum", "weight_decay"))
    return replace(options, **harmless) == own and traffic in (None, *own.traffic)
