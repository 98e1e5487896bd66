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
from zch.tools.bench.results import Comparison, Timing
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import require
from zch.tools.bench.stores import Training, tables_of, workers_for
from zch.tools.bench.timing import race, seconds_of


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


def reshard(options: Options) -> Iterator[Comparison]:
    """Both read from the page cache, and both wait for the disk."""
    before, after = options.world_size, 4 * options.world_size
    with tempfile.TemporaryDirectory() as directory:
        source, out = Path(directory, "source"), Path(directory, "out")
        with Training(options) as filled:
            digest = filled.store.digest()
            filled.store.save(source)
        del filled

        def copy(commands: list[list[str]], world_size: int, number: int) -> Timing:
            os.sync()  # Neither side is to pay for what was written before it.
            seconds = sum(seconds_of(_run, command) for command in commands)
            if number == 0:
                with zch.Store.load(out) as store:
                    same = (store.world_size, store.digest()) == (world_size, digest)
                require(same, f"{commands[0][0]} wrote another checkpoint")
            shutil.rmtree(out)
            return Timing([[seconds]])

        ours = [[installed("zch-reshard"), str(source), f"--to-world-size={after}", f"--out={out}"]]
        theirs = [["cp", "-r", str(source), str(out)], ["sync"]]
        timings = race(options.rounds, [partial(copy, ours, after), partial(copy, theirs, before)])
        work = f"zch-reshard, {before} to {after}, {bytes_in(source) / 1e9:.2g} GB"
    yield Comparison(work, "cp -r, then sync", timings[0], timings[1])


def _run(command: list[str]) -> None:
    ended = subprocess.run(command, capture_output=True, text=True)
    require(ended.returncode == 0, f"{command[0]} failed: {ended.stderr.strip()}")
