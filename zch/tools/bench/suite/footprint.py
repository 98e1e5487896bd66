"""Resident memory, as Linux reports it for the case's own process."""

import statistics
import time
from collections.abc import Iterator

import torch

import zch
from zch.core.declarations import row_bytes
from zch.tools.bench.machine import memory_status
from zch.tools.bench.results import Figure
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import require
from zch.tools.bench.stores import embedded_store
from zch.tools.bench.suite.embedded import Churning
from zch.tools.bench.timing import seconds_of

_SOAK_PARTS = 10


def resident() -> tuple[int, int]:
    """The bytes now, and at their peak."""
    status = memory_status()
    return status["VmRSS"], status["VmHWM"]


class _Growing:
    """Takes steps of new IDs only."""

    def __init__(self, options: Options) -> None:
        self._options, (self._size,) = options, options.batch_sizes
        self._gradients = torch.ones(self._size, options.dim)
        # A first store warms the code, and the buffers that follow the batch rather than the table.
        with embedded_store(options) as store:
            for _ in self.steps(store, 2 * self._size):
                pass

    def steps(self, store: zch.Store, rows: int) -> Iterator[float]:
        """The seconds of each."""
        names = self._options.names
        for start in range(0, rows, self._size):
            ids = torch.arange(start, min(start + self._size, rows))
            parts = (
                values.tensor_split(len(names)) for values in (ids, self._gradients[: len(ids)])
            )
            batch = dict(zip(names, zip(*parts, strict=True), strict=True))
            yield seconds_of(store.update, batch)
        held = sum(stats.rows for stats in store.stats().values())
        require(held == rows, f"the store holds {held:,} rows, not {rows:,}")


def memory(options: Options) -> Iterator[Figure]:
    growing = _Growing(options)
    before, _ = resident()
    with embedded_store(options) as store:
        for _ in growing.steps(store, options.rows):
            pass
        per_id, own = (resident()[0] - before) / options.rows, row_bytes(options.table())
    detail = f"{per_id:.1f} in all, of which {own} are weights and state; {options.rows:,} IDs"
    yield Figure("Memory beyond weights and state", per_id - own, "bytes per ID", detail)


def growth(options: Options) -> Iterator[Figure]:
    growing = _Growing(options)
    with embedded_store(options) as store:
        steps = [(seconds, *resident()) for seconds in growing.steps(store, options.rows)]
    work, (_, final, peak) = f"Growth to {options.rows:,} IDs", steps[-1]
    detail = f"{peak / 1e6:,.0f} MB over {final / 1e6:,.0f} MB"
    yield Figure(f"{work}: peak memory over final", peak / final, "x", detail)
    # The final size would hide a table that doubled when it was half as large.
    _, then, peak = max(steps, key=lambda step: step[2] / step[1])
    detail = f"{peak / 1e6:,.0f} MB over {then / 1e6:,.0f} MB"
    yield Figure(f"{work}: the same, at its worst step", peak / then, "x", detail)
    times = [seconds for seconds, *_ in steps]
    slowest, usual = max(times), statistics.median(times)
    detail = f"{slowest * 1e3:.1f} ms over {usual * 1e3:.1f} ms; {len(times):,} steps"
    yield Figure(f"{work}: slowest step over median", slowest / usual, "x", detail)


def soak(options: Options) -> Iterator[Figure]:
    (traffic,), peaks, steps = options.traffic, [0] * _SOAK_PARTS, 0
    with Churning(options, "lru") as side:
        evicted, began = side.evicted(), time.monotonic()
        for part in range(_SOAK_PARTS):
            end = began + options.seconds * (part + 1) / _SOAK_PARTS
            while not peaks[part] or time.monotonic() < end:
                side.work(side.batch(side.draw(traffic, steps := steps + 1)))
                peaks[part] = max(peaks[part], resident()[0])
        evicted = side.evicted() - evicted
    require(evicted, "nothing was evicted")
    early, late = peaks[1], peaks[-1]  # In the first part, buffers are still filling.
    detail = f"{late / 1e6:,.0f} MB over {early / 1e6:,.0f} MB; {steps:,} steps evicted {evicted:,}"
    work = f"Soak of {options.seconds:g} s: late memory over early"
    yield Figure(work, late / early, "x", detail)
