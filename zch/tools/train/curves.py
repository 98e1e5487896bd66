"""A run's loss and test quality as it goes, and their chart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zch import optional
from zch.checkpoint.files import naming
from zch.errors import InvalidInput
from zch.tools.train.trainer import Trainer

_LOSS_POINTS, _QUALITY_POINTS = 60, 12
_FORMATS = (".png", ".svg", ".pdf")


class Curves:
    def __init__(self, trainer: Trainer[Any], steps: int) -> None:
        self.losses: list[tuple[int, float]] = []
        self.qualities: list[tuple[int, float]] = []
        self._trainer, self._steps, self._done = trainer, steps, 0
        self._measure, self.title = trainer.headline
        self._recent: list[float] = []

    def add(self, loss: float) -> None:
        self._done += 1
        self._recent.append(loss)
        if self._is_due(_LOSS_POINTS):
            self.losses.append((self._done, sum(self._recent) / len(self._recent)))
            self._recent.clear()
        if self._is_due(_QUALITY_POINTS):
            self.qualities.append((self._done, self._trainer.quality()[self._measure]))

    def _is_due(self, points: int) -> bool:
        return self._done * points // self._steps > (self._done - 1) * points // self._steps


def check_can_draw(path: Path) -> None:
    """Before the training, rather than after it."""
    optional.require("matplotlib.figure", "--plot", optional.TRAIN_EXTRA)
    if path.suffix.lower() not in _FORMATS or path.is_dir() or not path.parent.is_dir():
        raise InvalidInput(
            f"--plot must name a {', '.join(_FORMATS)} file in a directory that exists, not {path}"
        )


def draw(path: Path, runs: Mapping[str, Curves]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, qualities = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for name, curves in runs.items():
        for axes, points in ((losses, curves.losses), (qualities, curves.qualities)):
            axes.plot([step for step, _ in points], [value for _, value in points], label=name)
    for axes, title in ((losses, "Training log loss"), (qualities, curves.title)):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    qualities.legend()
    with naming(path, "write"):
        figure.savefig(path, dpi=120)
