"""What the journal, deltas, replicas and a resize cost, on workers with a filled table."""

import contextlib
import functools
import itertools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import torch

import zch
from zch.engine.host import SERVE_DTYPES
from zch.serving.launch import local_workers
from zch.tools import demo
from zch.tools.bench.results import Figure
from zch.tools.bench.settings import Options, Traffic
from zch.tools.bench.sides import Rival, check, require, sample
from zch.tools.bench.stores import Served, workers_for
from zch.tools.bench.suite.commands import bytes_in, installed
from zch.tools.bench.timing import BATCHES_PER_ROUND, seconds_of
from zch.tools.train import run as train
from zch.tools.train.dataset import Dataset
from zch.tools.train.prediction import LabelTrainer
from zch.tools.train.settings import Settings
from zch.tools.train.tasks import dataset

_PATIENCE_SECONDS = 300


@contextlib.contextmanager
def _running(options: Options, *flags: str) -> Iterator[tuple[Served, list[str]]]:
    with workers_for(options, *flags) as workers, Served(options, workers.addresses) as side:
        yield side, workers.addresses


def _median(work: str, seconds: list[float], detail: str = "") -> Figure:
    spread = f"{min(seconds):.3f} to {max(seconds):.3f}"
    return Figure(work, statistics.median(seconds), "s", "; ".join(filter(None, [spread, detail])))


def journal(options: Options, flags: Sequence[str] = ()) -> Iterator[Figure]:
    """First while the journal takes fresh files, and then once it writes over its old ones."""
    work = " ".join(["Throughput lost to --journal", *flags])
    for traffic in options.traffic:
        with (
            tempfile.TemporaryDirectory() as name,
            _running(options) as (plain, _),
            _running(options, f"--journal={name}", *flags) as (logged, _),
        ):
            check(logged, {"zch, no journal": Rival(plain)}, sample(plain))
            loss = functools.partial(_loss, plain, logged, Path(name), traffic)
            first = loss(f"{work}, in its first two logs", until_snapshot=3)
            yield loss(work)
            yield first


def _loss(
    plain: Served,
    logged: Served,
    directory: Path,
    traffic: Traffic,
    work: str,
    until_snapshot: int | None = None,
) -> Figure:
    """Totals rather than medians, so that the snapshots count.

    One that runs on into the other side's turn slows that side, so each turn waits for it.
    """
    spent, steps = {plain: 0.0, logged: 0.0}, 0
    _await_snapshots(directory)
    first_snapshot = last_snapshot = _last_snapshot(directory)
    for number in range(plain.options.rounds):
        for side in spent:
            spent[side] += sum(side.round(traffic, number).rounds[0])
        spent[logged] += seconds_of(_await_snapshots, directory)
        steps, last_snapshot = steps + BATCHES_PER_ROUND, _last_snapshot(directory)
        if until_snapshot is not None and last_snapshot >= until_snapshot:
            break
    without, within = (steps * traffic.batch_size / total / 1e6 for total in spent.values())
    snapshots = last_snapshot - first_snapshot
    detail = f"{within:.2f} against {without:.2f} million IDs a second; {steps} steps, " + (
        f"{snapshots} snapshots" if snapshots else "too few for a snapshot: raise --rounds"
    )
    return Figure(work, 100 * (1 - within / without), "%", detail, traffic)


def journal_with_fsync(options: Options) -> Iterator[Figure]:
    return journal(options, ["--journal-fsync"])


def _await_snapshots(directory: Path) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    # Each rank's older log goes once its snapshot is whole.
    while len(list(directory.glob("*/log-*[0-9]"))) > len(list(directory.iterdir())):
        require(time.monotonic() < deadline, "a snapshot never ended")
        time.sleep(0.005)


def _last_snapshot(directory: Path) -> int:
    return max(int(path.stem.partition("-")[2]) for path in directory.glob("*/snapshot-*"))


def delta(options: Options) -> Iterator[Figure]:
    with (
        tempfile.TemporaryDirectory() as root,
        _running(options, f"--checkpoint-root={root}") as (side, _),
    ):
        path, store, (name,) = Path(root, "ckpt"), side.store, options.names
        fulls = [seconds_of(store.save, path) for _ in range(options.rounds)]
        full_bytes, deltas, lags, sizes = bytes_in(path), [], [], []
        with (
            local_workers(options.world_size, flags=[f"--follow={path}"]) as replicas,
            zch.connect(replicas.addresses) as reader,
        ):
            for ids in itertools.islice(itertools.cycle(side.ids.chunk(100)), options.rounds):
                store.update({name: (ids, torch.ones(len(ids), options.dim))})
                wanted, before = store.lookup({name: ids})[name], bytes_in(path)
                deltas.append(seconds_of(store.save, path, delta=True))
                lags.append(seconds_of(_await_rows, reader, name, ids, wanted))
                sizes.append(bytes_in(path) - before)
    yield _median("A full save", fulls, f"{full_bytes / 1e6:.0f} MB")
    shares = (
        f"{statistics.median(sizes) / full_bytes:.2%} of the bytes, "
        f"{statistics.median(deltas) / statistics.median(fulls):.1%} of the time"
    )
    yield _median("A delta of 1% of the rows", deltas, shares)
    yield _median(f"Until {options.world_size} replicas serve that delta", lags)


def _await_rows(reader: zch.Store, table: str, ids: torch.Tensor, wanted: torch.Tensor) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not torch.equal(reader.lookup({table: ids})[table], wanted):
        require(time.monotonic() < deadline, "the replicas never served the delta")


def resize(options: Options) -> Iterator[Figure]:
    before, after = options.world_size, 2 * options.world_size
    for traffic in options.traffic:
        with _running(options) as (side, old), local_workers(after) as new:
            usual = statistics.median(side.round(traffic, 0).rounds[0])
            batches = (side.batch(side.draw(traffic, seed)) for seed in itertools.count())
            flags = [f"--from={','.join(old)}", f"--to={','.join(new.addresses)}"]
            began, steps = time.perf_counter(), []
            with subprocess.Popen(
                [installed("zch"), "resize", *flags], stdout=subprocess.DEVNULL
            ) as process:
                while process.poll() is None:
                    steps.append(seconds_of(side.work, next(batches)))
            took = time.perf_counter() - began
            steps.append(seconds_of(side.work, next(batches)))
            rows = sum(stats.rows for stats in side.store.stats().values())
            moved = side.store.world_size == after and rows == len(side.ids)
            require(moved, "the store did not move")
        detail = f"a usual one takes {usual:.3f} s; {len(steps)} steps in the resize's {took:.1f} s"
        work = f"The longest step in a resize from {before} to {after}"
        yield Figure(work, max(steps), "s", detail, traffic)


def serve_dtypes(options: Options) -> Iterator[Figure]:
    """On the demo's model, after one epoch."""
    with tempfile.TemporaryDirectory() as directory:
        log, path = demo.movielens(Path(directory)), Path(directory, "ckpt")
        train.run(train.Job(log, save=path))
        ids, exact = zch.Store.load(path).export("movieId")
        for dtype in SERVE_DTYPES:
            with (
                local_workers(1, flags=[f"--follow={path}", f"--serve-dtype={dtype}"]) as replica,
                zch.connect(replica.addresses) as reader,
                dataset(log, Settings()) as data,
            ):
                served = LabelTrainer(reader, cast(Dataset, data), Settings())
                served.resume(zch.load_extra(path)[train.EXTRA_KEY])
                error = reader.lookup({"movieId": ids})["movieId"] - exact
                yield Figure(
                    f"--serve-dtype {dtype}",
                    float(error.norm() / exact.norm()),
                    "relative error",
                    f"the largest is {error.abs().max():.1e}; AUC {served.quality()['auc']:.5f}",
                )
