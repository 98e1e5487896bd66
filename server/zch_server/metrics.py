"""Prometheus metrics. Their names are public; docs/workers.md lists them."""

import math
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, Summary
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from zch.core.batch import Share
from zch.core.native import Bools, Int64s
from zch.core.schema import Schema
from zch.shard.interface import Status
from zch_server.admission import Lanes
from zch_server.journal.journal import Journal
from zch_server.regions import Regions

_MOST_TALLIES = 64
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
# By field of TableStats.
_TABLE_GAUGES = {
    "rows": ("zch_rows", "Rows held."),
    "bytes": ("zch_bytes", "Bytes held."),
    "pending": ("zch_pending_ids", "IDs counted towards min_count."),
    "spilled_bytes": ("zch_spilled_bytes", "Bytes on disk, or beside a GPU on the host."),
}
_TABLE_COUNTERS = {
    "evicted": ("zch_evictions", "Rows evicted."),
    "expired": ("zch_expirations", "Rows expired."),
    "rejected": ("zch_rejections", "New IDs that found no room."),
    "cache_hits": ("zch_cache_hits", "With --spill: rows that were in memory."),
    "cache_misses": ("zch_cache_misses", "With --spill: rows that were not."),
}


class Metrics(Collector):
    """Calls are counted as they happen. The shard is read at each scrape."""

    def __init__(
        self,
        status: Callable[[], Status | None],
        lanes: Lanes,
        regions: Regions,
        journal: Journal | None,
    ) -> None:
        self._status, self._lanes, self._regions, self._journal = status, lanes, regions, journal
        self._checkpointed = math.nan
        # By the tables that a lookup named: their names, and a line of IDs and misses for each.
        self._tallies: dict[bytes, tuple[list[str], Int64s]] = {}
        self._tallying = threading.Lock()
        self._series: dict[tuple[str, str], tuple[Counter, Histogram]] = {}
        self.registry = registry = CollectorRegistry()
        registry.register(self)  # First, as it brings the two counters below up to date.
        self._ids = Counter("zch_lookup_ids", "IDs looked up.", ["table"], registry=registry)
        self._misses = Counter(
            "zch_misses", "Of those, unknown ones.", ["table"], registry=registry
        )
        self._calls = Counter("zch_calls", "Calls ended.", ["method", "code"], registry=registry)
        self._latency = Histogram(
            "zch_call_latency_seconds", "Per call.", ["method"], buckets=_SECONDS, registry=registry
        )
        self._waits = Summary(
            "zch_trainer_wait_seconds", "For the other trainers.", ["trainer"], registry=registry
        )
        ProcessCollector(registry=registry)

    def called(self, method: str, code: str, seconds: float) -> None:
        if (series := self._series.get((method, code))) is None:  # `labels` takes long.
            series = self._calls.labels(method, code), self._latency.labels(method)
            self._series[method, code] = series
        series[0].inc()
        series[1].observe(seconds)

    def looked_up(self, share: Share, found: Bools, schema: Schema) -> None:
        """A labelled counter costs microseconds, so all tables' are added up together first."""
        key = share.tables.tobytes()
        with self._tallying:
            if key not in self._tallies:
                names = [table.name for table in schema.tables_of(share)]
                self._tallies[key] = names, np.zeros((len(names), 2), np.int64)
            share.tally(found, self._tallies[key][1])
        if len(self._tallies) > _MOST_TALLIES:
            self._count_tallies()

    def _count_tallies(self) -> None:
        with self._tallying:
            tallies, self._tallies = self._tallies, {}
        for names, totals in tallies.values():
            for name, (asked, missed) in zip(names, totals.tolist(), strict=True):
                self._ids.labels(name).inc(asked)
                self._misses.labels(name).inc(missed)

    def waited(self, trainer: int, seconds: float) -> None:
        self._waits.labels(str(trainer)).observe(seconds)

    def checkpointed(self) -> None:
        self._checkpointed = time.monotonic()

    def collect(self) -> Iterator[Metric]:
        self._count_tallies()
        age = time.monotonic() - self._checkpointed
        yield GaugeMetricFamily("zch_checkpoint_age_seconds", "Since a save or a load.", age)
        calls = GaugeMetricFamily("zch_calls_in_flight", "Calls under way.", labels=["lane"])
        held = GaugeMetricFamily("zch_bytes_in_flight", "Bytes that they hold.", labels=["lane"])
        for lane in vars(self._lanes).values():
            calls.add_metric([lane.what], lane.calls)
            held.add_metric([lane.what], lane.bytes)
        yield from (calls, held)
        yield GaugeMetricFamily("zch_shared_memory_bytes", "With clients.", self._regions.size)

        if (journal := self._journal) is not None:
            yield GaugeMetricFamily(
                "zch_journal_bytes", "Since the last snapshot.", journal.backlog
            )
            yield CounterMetricFamily("zch_journal_compactions", "Snapshots.", journal.compactions)

        status = self._status()
        step, memory = (status.version.step, status.memory) if status else (0, 0)
        yield GaugeMetricFamily("zch_step", "The last committed step.", step)
        yield GaugeMetricFamily("zch_memory_bytes", "What counts against the limit.", memory)
        if status and status.max_memory:
            yield GaugeMetricFamily("zch_max_memory_bytes", "The limit.", status.max_memory)
        for field, (name, text) in (_TABLE_GAUGES | _TABLE_COUNTERS).items():
            kind = GaugeMetricFamily if field in _TABLE_GAUGES else CounterMetricFamily
            family = kind(name, text, labels=["table"])
            for table, stats in status.tables.items() if status else ():
                family.add_metric([table], getattr(stats, field))
            yield family
