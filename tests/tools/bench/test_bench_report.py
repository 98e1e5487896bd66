"""The report's arithmetic and its three forms, on timings that are given."""

import json
from dataclasses import replace

import pytest

from zch.tools.bench import chart, report
from zch.tools.bench.catalog import CASES
from zch.tools.bench.results import Comparison, Figure, Timing
from zch.tools.bench.runs import Run
from zch.tools.bench.settings import Traffic
from zch.tools.bench.thresholds import threshold_of
from zch.tools.bench.timing import race

ZIPF = Traffic("zipf", 65_536)
OURS = Timing([[0.001, 0.003], [0.001, 0.001], [0.004, 0.004]], 8000)
THEIRS = Timing([[0.01, 0.01]] * 3, 8000)
RESULTS = [
    Comparison("Fast", "MCH", OURS, THEIRS, ZIPF),
    Comparison("Fast", "ready rows", THEIRS, OURS, ZIPF),
    Comparison("Slow", "C", Timing([[2.0], [4.0], [5.0]]), Timing([[1.0]])),
]
OUTCOMES = [
    report.Outcome(Run("train", CASES["train"].own), RESULTS),
    report.Outcome(Run("memory", CASES["memory"].own), [Figure("Size", 44.04, "bytes", "of each")]),
]


def test_p99_is_of_single_batches():
    seconds = [float(n) for n in range(200, 0, -1)]
    assert Timing([seconds[:100], seconds[100:]]).p99 == 198


def test_the_ratio_is_of_rates_where_batches_differ():
    assert Comparison("", "", Timing([[1.0]], 30), Timing([[2.0]], 20)).ratio == 3


def test_sides_take_turns_and_the_first_round_does_not_count():
    calls = []

    def side(name):
        return lambda number: calls.append((name, number)) or Timing([[float(number)]], 5)

    assert race(2, [side("a"), side("b")]) == [Timing([[1.0], [2.0]], 5)] * 2
    assert calls == [(name, number) for number in range(3) for name in "ab"]


def test_the_table():
    lines = report.as_markdown(OUTCOMES).splitlines()
    timings = "4.00 (2.00-8.00) | 4.00 ms | 0.800 (0.800-0.800) | 10.0 ms | 5.00x"
    assert f"| Fast, Zipf | MCH | {timings} |" in lines
    seconds = "4.00 s (2.00-5.00) | 5.00 s | 1.00 s (1.00-1.00) | 1.00 s"
    assert f"| Slow | C | {seconds} | 0.250x |" in lines
    assert "| Size | 44.0 bytes | of each |" in lines


def test_cpu_time_is_named_in_the_table_the_json_and_the_chart():
    timing = replace(OURS, cpu_time=True)
    run = Run("shards", CASES["shards"].own)
    outcomes = [report.Outcome(run, [Comparison("Work", "A", timing, timing)])]
    assert "| Work | A (CPU time) |" in report.as_markdown(outcomes)
    (found,) = report.as_json(outcomes, [])["cases"]["shards"]["results"]
    assert (found["zch"]["clock"], found["at_least"], found["met"]) == ("cpu", None, None)
    (axes,) = chart.figure_of(outcomes).axes
    assert "beside A (CPU time)" in [text.get_text() for text in axes.texts]


def test_the_json():
    found = json.loads(json.dumps(report.as_json(OUTCOMES, ["a notice"])))
    assert found["hardware"]["cores"] >= 1 and {"zch", "torch"} <= found["versions"].keys()
    options, (fast, behind, slow) = (found["cases"]["train"][k] for k in ("options", "results"))
    (size,) = found["cases"]["memory"]["results"]
    assert options.keys() == CASES["train"].takes
    assert (options["rows"], options["lr"], options["momentum"]) == (1_260_000, 0.05, 0)
    assert (fast["ratio"], fast["at_least"], fast["met"]) == (pytest.approx(5), 5, True)
    assert (behind["at_least"], behind["met"]) == (0.8, False)
    assert (fast["distribution"], fast["batch_size"]) == ZIPF
    assert (fast["zch"]["median_seconds"], fast["zch"]["p99_seconds"]) == (0.002, 0.004)
    assert (slow["ratio"], slow["met"], size["at_most"], size["met"]) == (0.25, None, 40, False)


def test_the_chart_has_a_bar_for_each_ratio_coloured_by_who_is_faster():
    (axes,) = chart.figure_of(OUTCOMES).axes
    assert [bar.get_x() + bar.get_width() for bar in axes.patches] == pytest.approx([5, 0.2, 0.25])
    faster, slower, also_slower = (bar.get_facecolor() for bar in axes.patches)
    assert faster != slower == also_slower


@pytest.mark.parametrize(
    ("changes", "traffic", "holds"),
    [
        ({}, ZIPF, True),
        ({"rounds": 2, "backend": "native", "lr": 0.05, "distributions": ("zipf",)}, ZIPF, True),
        ({"batch_sizes": (512, 65_536)}, ZIPF, True),
        ({"batch_sizes": (512, 65_536)}, Traffic("zipf", 512), False),
        ({"batch_sizes": (512,)}, None, False),
        ({"distributions": ("log",)}, Traffic("log", 65_536), False),
        ({"dim": 32}, ZIPF, False),
        ({"weight_decay": 0.1}, ZIPF, False),
        ({"backend": "torch"}, ZIPF, False),
    ],
)
def test_the_json_has_a_threshold_only_with_a_cases_own_options(changes, traffic, holds):
    run = Run("train", replace(CASES["train"].own, **changes))
    assert threshold_of(run, replace(RESULTS[0], traffic=traffic)) == (5 if holds else None)
