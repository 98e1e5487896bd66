"""A trainer's steps while another process looks up as fast as it can."""

import functools
import itertools
import statistics
import threading
import time
from collections.abc import Iterator

from torch import Tensor

import zch
from zch.tools.bench.results import Comparison, Figure, Result, Timing
from zch.tools.bench.settings import Options, Traffic
from zch.tools.bench.sides import HostedSide, Side
from zch.tools.bench.stores import Batch, Served, workers_for
from zch.tools.bench.timing import race

_THREADS = 64
_BATCHES = 16


class Readers(Side):
    def __init__(self, options: Options, addresses: list[str]) -> None:
        super().__init__(options)
        self._store, self._stopping = zch.connect(addresses), threading.Event()
        self._threads: list[threading.Thread] = []
        self._ended: list[float] = []

    def work(self, batch: Batch) -> list[Tensor]:
        return list(self._store.lookup({name: ids for name, (ids, _) in batch.items()}).values())

    def start(self, traffic: Traffic) -> None:
        """Returns once as many lookups have ended as there are threads."""
        batches = [self.batch(self.draw(traffic, seed)) for seed in range(_BATCHES)]
        ready = threading.Semaphore(0)

        def read() -> None:
            try:
                for batch in itertools.cycle(batches):
                    self.work(batch)
                    self._ended.append(time.perf_counter())
                    ready.release()
                    if self._stopping.is_set():
                        return
            finally:
                ready.release()

        self._stopping.clear()
        self._threads = [threading.Thread(target=read) for _ in range(_THREADS)]
        for thread in self._threads:
            thread.start()
        for _ in self._threads:
            ready.acquire()
        self._ended, self._began = [], time.perf_counter()

    def stop(self) -> float:
        """Returns the lookups a second since `start` returned."""
        rate = len(self._ended) / (time.perf_counter() - self._began)
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        return rate

    def close(self) -> None:
        self._stopping.set()
        self._store.close()


def beside_readers(options: Options) -> Iterator[Result]:
    with (
        workers_for(options) as workers,
        Served(options, workers.addresses) as trainer,
        HostedSide("suite.readers:Readers", options, workers.addresses) as readers,
    ):
        for traffic in options.traffic:
            yield from _with_and_without(trainer, readers, traffic)


def _with_and_without(trainer: Served, readers: HostedSide, traffic: Traffic) -> Iterator[Result]:
    rates: list[float] = []

    def crowded(number: int) -> Timing:
        readers.call("start", traffic)
        timing = trainer.round(traffic, number)
        rates.append(readers.call("stop"))
        return timing

    ours, alone = race(trainer.options.rounds, [crowded, functools.partial(trainer.round, traffic)])
    work = f"Lookup + update over gRPC, beside {_THREADS} reading threads"
    yield Comparison(work, "zch, no readers", ours, alone, traffic)
    yield Figure("Those threads' lookups", statistics.median(rates[1:]), "a second", "", traffic)
