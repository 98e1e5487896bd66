"""A run's results as Markdown and as JSON."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from zch.core.declarations import momentum_of
from zch.tools.bench import machine
from zch.tools.bench.results import Comparison, Figure, Result, Timing
from zch.tools.bench.runs import Run
from zch.tools.bench.settings import DISTRIBUTIONS
from zch.tools.bench.thresholds import threshold_of


class Outcome(NamedTuple):
    run: Run
    results: Sequence[Result] = ()
    error: str | None = None


def labelled(outcomes: Iterable[Outcome]) -> list[tuple[str, Result]]:
    """Each result with its work and traffic. The batch size is named where it tells rows apart."""
    rows = []
    for run, results, _ in outcomes:
        for result in results:
            label = result.work
            if result.traffic is not None:
                label += f", {DISTRIBUTIONS[result.traffic.distribution]}"
                if (
                    run.options.batch_sizes[1:]
                    or run.options.batch_sizes != run.case.own.batch_sizes
                ):
                    label += f", {result.traffic.batch_size:,} IDs"
            rows.append((label, result))
    return rows


def beside(comparison: Comparison) -> str:
    return comparison.beside + " (CPU time)" * comparison.ours.cpu_time


def digits(value: float) -> str:
    """Three significant ones, and never an exponent."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(0, decimals)}f}"


def as_markdown(outcomes: Sequence[Outcome]) -> str:
    rows, hardware = labelled(outcomes), machine.hardware()
    comparisons = [
        [label, beside(r), *_cells(r.ours), *_cells(r.theirs), f"{digits(r.ratio)}x"]
        for label, r in rows
        if isinstance(r, Comparison)
    ]
    figures = [[label, _amount(r), r.detail] for label, r in rows if isinstance(r, Figure)]
    parts = [
        f"{hardware['cpu']}, {hardware['cores']} cores, {hardware['simd']}, "
        f"{hardware['memory_bytes'] / 2**30:.0f} GiB; "
        + ", ".join(f"{name} {version}" for name, version in machine.versions().items()),
        _table(["Work", "Beside", "zch", "p99", "Peer", "p99", "Ratio"], comparisons),
        "Rates are millions of IDs a second: the median round, and the range. p99 is of one batch."
        * bool(comparisons),
        _table(["What", "Result", "Detail"], figures),
    ]
    return "\n\n".join(filter(None, parts))


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) if rows else ""


def _cells(timing: Timing) -> tuple[str, str]:
    seconds = timing.median, min(timing.means), max(timing.means)
    if timing.ids is None:
        return "{} s ({}-{})".format(*map(digits, seconds)), f"{digits(timing.p99)} s"
    median, high, low = (digits(timing.ids / each / 1e6) for each in seconds)
    return f"{median} ({low}-{high})", f"{digits(timing.p99 * 1e3)} ms"


def _amount(figure: Figure) -> str:
    return digits(figure.value) + " " * (figure.unit not in ("x", "%")) + figure.unit


def as_json(outcomes: Sequence[Outcome], notices: Sequence[str]) -> dict[str, Any]:
    return {
        "hardware": machine.hardware(),
        "versions": machine.versions(),
        "notices": list(notices),
        "cases": {
            run.name: {
                "options": _options(run),
                "results": [_result(result, threshold_of(run, result)) for result in results],
                "error": error,
            }
            for run, results, error in outcomes
        },
    }


def _options(run: Run) -> dict[str, Any]:
    """Those that the case takes, with the optimizer's own defaults filled in."""
    options = {k: v for k, v in dataclasses.asdict(run.options).items() if k in run.case.takes}
    if options.get("log"):
        options["log"]["path"] = str(options["log"]["path"])
    if "optimizer" in options:
        optimizer = run.options.table().optimizer
        options |= {
            "lr": optimizer.lr,
            "momentum": momentum_of(optimizer),
            "weight_decay": vars(optimizer).get("weight_decay", vars(optimizer).get("l2")),
        }
    return options


def _result(result: Result, threshold: float | None) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "work": result.work,
        **(result.traffic._asdict() if result.traffic else {}),
    }
    if isinstance(result, Figure):
        entry |= {"value": result.value, "unit": result.unit, "detail": result.detail}
        met = None if threshold is None else result.value <= threshold
        return entry | {"at_most": threshold, "met": met}
    entry |= {"beside": result.beside, "zch": _timing(result.ours), "peer": _timing(result.theirs)}
    met = None if threshold is None else result.ratio >= threshold
    return entry | {"ratio": result.ratio, "at_least": threshold, "met": met}


def _timing(timing: Timing) -> dict[str, Any]:
    return {
        "clock": "cpu" if timing.cpu_time else "wall",
        "ids_per_batch": timing.ids,
        "median_seconds": timing.median,
        "least_seconds": min(timing.means),
        "most_seconds": max(timing.means),
        "p99_seconds": timing.p99,
        "rounds": timing.rounds,
    }
