"""Rows that spill to the directory for temporary files, and rows in bfloat16."""

import errno
import functools
import mmap
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import zch
from zch.core.declarations import row_bytes
from zch.core.native import core
from zch.tools.bench.results import Comparison, Figure, Result, Timing
from zch.tools.bench.settings import Options, Traffic
from zch.tools.bench.sides import HostedSide, Rival, check, compared, require, sample
from zch.tools.bench.stores import Training, tables_of
from zch.tools.bench.suite.footprint import resident
from zch.tools.bench.timing import BATCHES_PER_ROUND, race, seconds_of

_WORK = "Lookup + update"
_TIMES_THE_BUDGET = 10
_SECTOR_BYTES = 512
_WARM_UP_SEED = 10**6
# A step of bfloat16 rows is off by up to their last bit, which is no small part of an update.
_ROUNDING_OF_BFLOAT16 = 0.05


def fits(options: Options) -> Iterator[Comparison]:
    room = 2 * options.rows * (row_bytes(options.table()) + 64) + 2**26
    with (
        tempfile.TemporaryDirectory(prefix="zch-bench-") as directory,
        Training(options, zch.Store(tables_of(options), max_memory=room, spill=directory)) as ours,
        Training(options) as plain,
    ):
        yield from compared(
            f"{_WORK}, spill on, all fits", ours, {"zch, spill off": Rival(plain, 0)}
        )
        require(not any(s.cache_misses for s in ours.store.stats().values()), "rows spilled")


def bfloat16(options: Options) -> Iterator[Result]:
    tables = [replace(table, dtype="bfloat16") for table in tables_of(options)]
    with Training(options, zch.Store(tables)) as ours, Training(options) as plain:
        rivals = {"zch, float32": Rival(plain, _ROUNDING_OF_BFLOAT16)}
        yield from compared(f"{_WORK}, bfloat16", ours, rivals)
        narrow, wide = (sum(s.bytes for s in side.store.stats().values()) for side in (ours, plain))
    detail = f"{narrow / 1e6:,.0f} MB over {wide / 1e6:,.0f} MB, with the index and optimizer state"
    yield Figure("Tables in bfloat16: bytes over float32's", narrow / wide, "x", detail)


class _Spilling(Training):
    """Its cache has a tenth of the rows' bytes. It counts the misses of each round."""

    def __init__(self, options: Options, directory: str) -> None:
        self.cache_bytes = options.rows * row_bytes(options.table()) // _TIMES_THE_BUDGET
        self.max_memory = self.cache_bytes + _index_bytes(options, directory)
        self.misses: list[int] = []
        store = zch.Store(tables_of(options), max_memory=self.max_memory, spill=directory)
        super().__init__(options, store)

    def round(self, traffic: Traffic, number: int) -> Timing:
        before = self.store.stats()["t0"].cache_misses
        timing = super().round(traffic, number)
        self.misses.append(self.store.stats()["t0"].cache_misses - before)
        return timing

    def warm_up_rounds(self, traffic: Traffic) -> Iterator[int]:
        """Their numbers, until as many rows have been read as the cache holds."""
        before, rows = sum(self.misses), self.options.rows // _TIMES_THE_BUDGET
        while sum(self.misses) - before < rows:
            self.round(traffic, number := _WARM_UP_SEED + len(self.misses))
            require(self.misses[-1], "no row had spilled")
            yield number


def _index_bytes(options: Options, directory: str) -> int:
    """From a store of those IDs with the smallest rows, of which none leaves memory."""
    table = zch.Table("t0", 1, optimizer=zch.optim.SGD())
    with zch.Store([table], max_memory=2**26 + 128 * options.rows, spill=directory) as store:
        Training(replace(options, dim=1), store)
        return store.stats()["t0"].bytes - 16 * options.rows  # That is a cached row of one float.


class _BareDisk:
    """Random reads and writes, past the page cache, in a file as large as the spill file."""

    def __init__(self, path: Path, rows: int, width: int) -> None:
        self._rows, self._queue = rows, core.DiskQueue()
        self._size = core.spilled_size(1, width, _SECTOR_BYTES)
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT, 0o600)
        block = mmap.mmap(-1, 2**23)
        for offset in range(0, rows * self._size, len(block)):
            os.pwrite(self._descriptor, block, offset)

    def round(self, ours: _Spilling, number: int) -> Timing:
        """As many rows as `ours` has just missed."""
        count, random = ours.misses[-1] // BATCHES_PER_ROUND, np.random.default_rng(number)
        buffer = np.frombuffer(mmap.mmap(-1, max(1, count) * self._size), np.uint8)
        buffer[:] = 1

        def work(offsets: np.ndarray) -> None:
            for writes, own in zip((False, True), offsets, strict=True):
                error = self._queue.run(self._descriptor, own, buffer, writes)
                require(not error, f"the disk gave {errno.errorcode.get(error)}")

        shape = BATCHES_PER_ROUND, 2, max(1, count)
        batches = np.sort(random.integers(self._rows, size=shape)) * self._size
        return Timing([[seconds_of(work, offsets) for offsets in batches]])

    def close(self) -> None:
        os.close(self._descriptor)


def beside_rocksdb(options: Options) -> Iterator[Result]:
    work = f"{_WORK}, {_TIMES_THE_BUDGET} times the cache"
    with (
        tempfile.TemporaryDirectory(prefix="zch-bench-") as directory,
        _Spilling(options, directory) as ours,
        HostedSide("peer.rocks:RocksTable", options, directory, ours.cache_bytes) as rocks,
    ):
        check(ours, {"RocksDB": Rival(rocks)}, sample(ours))
        for traffic in options.traffic:
            for number in ours.warm_up_rounds(traffic):
                rocks.round(traffic, number)
            turns = [functools.partial(side.round, traffic) for side in (ours, rocks)]
            own, theirs = race(options.rounds, turns)
            yield Comparison(work, "RocksDB and NumPy", own, theirs, traffic)


def beside_the_disk(options: Options) -> Iterator[Result]:
    with (
        tempfile.TemporaryDirectory(prefix="zch-bench-") as directory,
        _Spilling(options, directory) as ours,
    ):
        disk = _BareDisk(Path(directory, "bare"), options.rows, row_bytes(options.table()))
        try:
            for traffic in options.traffic:
                yield from _misses(ours, disk, traffic)
        finally:
            disk.close()


def _misses(ours: _Spilling, disk: _BareDisk, traffic: Traffic) -> Iterator[Result]:
    list(ours.warm_up_rounds(traffic))
    before = ours.store.stats()["t0"]
    turns = [functools.partial(ours.round, traffic), functools.partial(disk.round, ours)]
    own, bare = race(ours.options.rounds, turns)
    after = ours.store.stats()["t0"]
    hits, misses = after.cache_hits - before.cache_hits, after.cache_misses - before.cache_misses
    per_step = misses // ((ours.options.rounds + 1) * BATCHES_PER_ROUND)
    own, bare = replace(own, ids=per_step), replace(bare, ids=per_step)
    yield Comparison(f"{_WORK}, by its misses", "bare reads and writes", own, bare, traffic)
    detail = f"{per_step:,} misses a step; {after.spilled_bytes / 1e6:,.0f} MB on disk"
    yield Figure("Its hit rate", 100 * hits / (hits + misses), "% of distinct IDs", detail, traffic)


def memory(options: Options) -> Iterator[Figure]:
    """It makes each batch as it goes, so that the process holds nothing but the store."""
    (size,), random = options.batch_sizes, np.random.default_rng(0)
    gradients, table = np.ones((size, options.dim), np.float32), options.table()
    limit = options.rows * (row_bytes(table) // _TIMES_THE_BUDGET + 45)
    idle, _ = resident()
    with (
        tempfile.TemporaryDirectory(prefix="zch-bench-") as directory,
        zch.Store([table], max_memory=limit, spill=directory) as store,
    ):
        for start in range(0, options.rows, size):
            ids = np.arange(start, min(start + size, options.rows))
            store.update({table.name: (ids, gradients[: len(ids)])})
        for _ in range(options.rounds):
            store.lookup({table.name: (ids := random.integers(options.rows, size=size))})
            store.update({table.name: (ids, gradients)})
        require(store.stats()[table.name].cache_misses, "no row had spilled")
        peak = resident()[1] - idle
    buffers = size * (3 * row_bytes(table) + 256)  # As in docs/tables.md.
    detail = f"{peak / 1e6:,.0f} MB over {limit / 1e6:,.0f} MB + {buffers / 1e6:,.0f} MB"
    yield Figure(
        "Spilling: peak memory over max_memory and buffers", peak / (limit + buffers), "x", detail
    )
