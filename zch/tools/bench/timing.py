"""Times contenders in turns, so that the machine's drift falls on all alike."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from zch.tools.bench.results import Timing

# One eviction interval of TorchRec's MCH, so that each round pays for one eviction.
BATCHES_PER_ROUND = 10


def seconds_of(work: Callable[..., object], *args: Any, **options: Any) -> float:
    return seconds_on(time.perf_counter, functools.partial(work, *args, **options))


def seconds_on(clock: Callable[[], float], work: Callable[..., object], *args: Any) -> float:
    began = clock()
    work(*args)
    return clock() - began


def race(rounds: int, turns: Sequence[Callable[[int], Timing]]) -> list[Timing]:
    """Each turn times one round, given its number. Round 0 warms up, and does not count."""
    _, *timed = [[turn(number) for turn in turns] for number in range(rounds + 1)]
    return [
        replace(own[0], rounds=[seconds for timing in own for seconds in timing.rounds])
        for own in zip(*timed, strict=True)
    ]
