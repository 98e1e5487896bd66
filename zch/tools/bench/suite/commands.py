"""Work that takes seconds: starting workers, and resharding."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import zch
from zch.tools.bench.clocks import cpu_of_ended_children
from zch.tools.bench.results import Comparison, Timing
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import require
from zch.tools.bench.stores import Training, tables_of, workers_for
from zch.tools.bench.timing import race, seconds_on

_FEW_SHARDS = 8


def installed(command: str) -> str:
    return str(Path(sys.executable).with_name(command))


def bytes_in(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.iterdir())


def start(options: Options) -> Iterator[Comparison]:
    def connect(options: Options, number: int) -> Timing:
        tables, ids = tables_of(options), torch.arange(1000)
        began = time.perf_counter()
        with workers_for(options) as workers, zch.connect(workers.addresses, tables) as store:
            seconds, last = time.perf_counter() - began, tables[-1]
            with zch.Store([last]) as embedded:
                rows = [each.lookup({last.name: ids})[last.name] for each in (store, embedded)]
            serves = torch.equal(*rows) and len(store.stats()) == options.tables
            require(serves, "the workers do not serve the tables")
        return Timing([[seconds]])

    sides = options, replace(options, tables=1)
    many, one = race(options.rounds, [partial(connect, side) for side in sides])
    work = f"Start {options.world_size} workers and connect, {options.tables:,} tables"
    yield Comparison(work, "zch, 1 table", many, one)


class _Copies:
    """A filled store's checkpoint, and commands that copy it to `out`."""

    def __init__(self, options: Options, directory: str) -> None:
        self.source, self.out = Path(directory, "source"), Path(directory, "out")
        with Training(options) as filled:
            self._digest = filled.store.digest()
            filled.store.save(self.source)

    def reshard_command(self, world_size: int) -> list[str]:
        flags = [f"--to-world-size={world_size}", f"--out={self.out}"]
        return [installed("zch-reshard"), str(self.source), *flags]

    def round(
        self, commands: list[list[str]], world_size: int, number: int, cpu_time: bool = False
    ) -> Timing:
        """The round that warms up also checks the copy."""
        os.sync()  # Neither side is to pay for what was written before it.
        clock = cpu_of_ended_children if cpu_time else time.perf_counter
        seconds = sum(seconds_on(clock, _run, command) for command in commands)
        if number == 0:
            with zch.Store.load(self.out) as store:
                same = (store.world_size, store.digest()) == (world_size, self._digest)
            require(same, f"{commands[0][0]} wrote another checkpoint")
        shutil.rmtree(self.out)
        return Timing([[seconds]], cpu_time=cpu_time)


def reshard(options: Options) -> Iterator[Comparison]:
    """Both read from the page cache, and both wait for the disk."""
    before, after = options.world_size, 4 * options.world_size
    with tempfile.TemporaryDirectory() as directory:
        copies = _Copies(options, directory)
        plain_copy = [["cp", "-r", str(copies.source), str(copies.out)], ["sync"]]
        turns = [
            partial(copies.round, [copies.reshard_command(after)], after),
            partial(copies.round, plain_copy, before),
        ]
        ours, theirs = race(options.rounds, turns)
        work = f"zch-reshard, {before} to {after}, {bytes_in(copies.source) / 1e9:.2g} GB"
    yield Comparison(work, "cp -r, then sync", ours, theirs)


def reshard_tables(options: Options) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as directory:
        copies = _Copies(replace(options, world_size=1), directory)
        turns = [
            partial(copies.round, [copies.reshard_command(size)], size, cpu_time=True)
            for size in (options.world_size, _FEW_SHARDS)
        ]
        many, few = race(options.rounds, turns)
    work = f"zch-reshard, {options.tables:,} tables, 1 to {options.world_size}"
    yield Comparison(work, f"zch-reshard, 1 to {_FEW_SHARDS}", many, few)


def _run(command: list[str]) -> None:
    ended = subprocess.run(command, capture_output=True, text=True)
    require(ended.returncode == 0, f"{command[0]} failed: {ended.stderr.strip()}")
