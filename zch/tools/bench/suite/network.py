"""A trainer and its workers in two network namespaces, with a slow link between them."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor

from zch.tools.bench import link, processes
from zch.tools.bench.results import Figure, Result
from zch.tools.bench.settings import Options, Traffic
from zch.tools.bench.sides import Rival, check, compared, sample, timed
from zch.tools.bench.stores import Served, workers_for
from zch.tools.bench.suite.served import BFLOAT16_ROUNDING, Computing, Prefetching
from zch.tools.bench.timing import BATCHES_PER_ROUND
from zch.tools.plan.demand import Demand
from zch.tools.plan.step_time import Network, step_time


def over_a_link(options: Options) -> list[Result]:
    factory, threads = f"{__name__}:NearSide", options.threads
    with processes.Hosted(factory, options, threads=threads, prefix=link.ISOLATED) as near:
        near.begin("measure")
        results: list[Result] = near.finish()
    return results


class NearSide:
    """In a namespace of its own."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._where = f"{options.gbits:g} Gbit/s and {options.round_trip_ms:g} ms"

    def measure(self) -> list[Result]:
        with link.far_side(self._options.gbits, self._options.round_trip_ms) as far:
            return [*self._bfloat16(far), *self._prefetch(far)]

    @contextlib.contextmanager
    def _workers(self, far: Executor) -> Iterator[list[str]]:
        with contextlib.ExitStack() as stack:
            workers = workers_for(self._options, f"--host={link.FAR_HOST}", "--insecure")
            yield far.submit(stack.enter_context, workers).result().addresses

    def _bfloat16(self, far: Executor) -> Iterator[Result]:
        options, work = self._options, f"Lookup + update at {self._where}"
        with (
            self._workers(far) as first,
            self._workers(far) as second,
            Served(options, first, wire_dtype="bfloat16") as ours,
            Served(options, second) as exact,
        ):
            rivals = {"zch, float32": Rival(exact, tolerance=BFLOAT16_ROUNDING)}
            check(ours, rivals, sample(ours))
            for comparison in timed(f"{work}, bfloat16", options, ours, rivals):
                yield comparison
                assert comparison.traffic is not None
                measured = comparison.theirs.median
                planned = self._planned(exact, comparison.traffic)
                detail = f"{planned * 1e3:.1f} ms planned, and {measured * 1e3:.1f} ms measured"
                error = 100 * (planned / measured - 1)
                yield Figure(f"{work}: zch plan's error", error, "%", detail, comparison.traffic)

    def _planned(self, side: Served, traffic: Traffic) -> float:
        options = self._options
        batches = [side.draw(traffic, seed) for seed in range(BATCHES_PER_ROUND)]
        demands = [
            Demand(
                options.table(name),
                options.rows_per_table,
                sum(len(p.unique()) for p in parts) // len(parts),
            )
            for name, *parts in zip(options.names, *batches, strict=True)
        ]
        network = Network(options.gbits, options.round_trip_ms)
        return step_time(demands, options.world_size, 1, network).seconds

    def _prefetch(self, far: Executor) -> Iterator[Result]:
        with (
            self._workers(far) as first,
            self._workers(far) as second,
            Prefetching(self._options, first) as ours,
            Computing(self._options, second) as plain,
        ):
            work = f"Lookup, compute and update at {self._where}, prefetch"
            yield from compared(work, ours, {"zch, no prefetch": Rival(plain, tolerance=1e-4)})
