"""Each comparison's ratio, as an image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zch import optional
from zch.checkpoint.files import naming
from zch.errors import InvalidInput
from zch.tools.bench.report import Outcome, beside, digits, labelled
from zch.tools.bench.results import Comparison
from zch.tools.bench.runs import Run

_FORMATS = (".png", ".svg")
# Blue and orange stay apart for colour-blind readers.
_FASTER, _SLOWER = "#2b6cb0", "#dd6b20"
_TICKS = (0.01, 0.03, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 300, 1000)


def check_can_draw(path: Path, runs: Sequence[Run]) -> None:
    """Before the run, rather than after it."""
    optional.require("matplotlib.figure", "--chart", optional.TRAIN_EXTRA)
    if path.suffix.lower() not in _FORMATS:
        raise InvalidInput(f"--chart must name a {' or '.join(_FORMATS)} file, not {path}")
    if not any(run.case.gives_ratios for run in runs):
        raise InvalidInput("--chart draws ratios, and these cases give none; leave it out")


def figure_of(outcomes: Sequence[Outcome]) -> Any:
    from matplotlib.figure import Figure

    rows = [(label, r) for label, r in labelled(outcomes) if isinstance(r, Comparison)]
    figure = Figure(figsize=(10, 0.8 + 0.38 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log")
    for line, (label, result) in enumerate(rows):
        color = _FASTER if result.ratio >= 1 else _SLOWER
        # Bars start at equal speed, so that a log scale does not distort them.
        axes.barh(line, result.ratio - 1, 0.6, left=1, color=color)
        _text(axes, 0, line, label, (-8, 5), ha="right", size=10)
        _text(axes, 0, line, f"beside {beside(result)}", (-8, -6), ha="right", size=8.5, alpha=0.65)
        _text(axes, 1, line, f"{digits(result.ratio)}x", (8, 0), size=10, weight="bold")
    values = [1, *(r.ratio for _, r in rows)]
    low, high = min(values) / 1.5, max(values) * 1.5
    ticks = [tick for tick in _TICKS if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.tick_params(labeltop=True)  # The chart is too tall to read from one scale.
    axes.set(xlim=(low, high), ylim=(len(rows) - 0.5, -0.5), yticks=[], axisbelow=True)
    axes.set_xlabel("zch's speed over the other's: above 1x, zch is faster")
    axes.axvline(1, color="#4a5568", lw=0.8)
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["left", "top", "right"]].set_visible(False)
    return figure


def _text(
    axes: Any, edge: int, line: int, text: str, offset: tuple[int, int], **style: Any
) -> None:
    """At the left (0) or right (1) edge of the axes, moved by some points."""
    where = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
    axes.annotate(text, (edge, line), offset, va="center", **where, **style)


def draw(path: Path, outcomes: Sequence[Outcome]) -> None:
    figure = figure_of(outcomes)
    with naming(path, "write"):
        figure.savefig(path, dpi=150, facecolor="white")
