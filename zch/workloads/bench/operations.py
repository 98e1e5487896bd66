"""What the journal, deltas, replicas and a resize cost, on two workers with a filled table."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import zch
from zch.rpc.launch import Workers, local_workers
from zch.shard.serving_backend import SERVE_DTYPES
from zch.workloads import demo
from zch.workloads.bench.timing import Workload, require
from zch.workloads.train import run as train
from zch.workloads.train.settings import Settings
from zch.workloads.train.trainer import Trainer

ROWS = 2_000_000
_REPEATS = 5
_STEPS_PER_TURN = 25
_TURNS = 8
_PATIENCE_SECONDS = 300


class Figure(NamedTuple):
    what: str
    value: str


class _Run:
    """A trainer and its workers."""

    def __init__(self, workload: Workload, workers: Workers, store: zch.Store) -> None:
        self.workers, self.store = workers, store
        self.ids = workload.population(ROWS)
        self._gradients = torch.randn(workload.batch, workload.dim)
        for batch in self.ids.split(workload.batch):
            self.step(batch)

    def step(self, ids: torch.Tensor) -> None:
        self.store.lookup({"t": ids})
        self.store.update({"t": (ids, self._gradients[: len(ids)])})


@contextlib.contextmanager
def _running(workload: Workload, *flags: str) -> Iterator[_Run]:
    with (
        local_workers(2, flags=flags) as workers,
        zch.connect(workers.addresses, [zch.Table("t", workload.dim)]) as store,
    ):
        yield _Run(workload, workers, store)


def _seconds(work: Callable[..., object], *args: object, **options: object) -> float:
    began = time.perf_counter()
    work(*args, **options)
    return time.perf_counter() - began


def _spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _bytes_in(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.iterdir())


def journal(workload: Workload, flags: Sequence[str] = ()) -> Iterator[Figure]:
    """Totals rather than medians, so that the snapshots count.

    One that runs on into the other side's turn slows that side, so each turn waits for it.
    """
    for name, zipf in (("uniform", False), ("Zipf", True)):
        with (
            tempfile.TemporaryDirectory() as directory,
            _running(workload) as plain,
            _running(workload, f"--journal={directory}", *flags) as logged,
        ):
            draw, spent = workload.batches(plain.ids, zipf), {plain: 0.0, logged: 0.0}
            for _ in range(_TURNS * (3 if zipf else 1)):
                batches = [draw() for _ in range(_STEPS_PER_TURN)]
                for run in spent:
                    spent[run] += sum(_seconds(run.step, batch) for batch in batches)
                spent[logged] += _seconds(_await_snapshots, Path(directory))
            steps = logged.store.step - -(-ROWS // workload.batch)
            rates = [steps * workload.batch / seconds / 1e6 for seconds in spent.values()]
            snapshots = int(max(Path(directory).glob("*/snapshot-*")).name.partition("-")[2]) - 1
            require(snapshots > 0, "the journal was never compacted")
            yield Figure(
                " ".join([f"Journal's cost, {name}", *flags]),
                f"{1 - rates[1] / rates[0]:.0%}: {rates[1]:.2f} against {rates[0]:.2f} million IDs "
                f"a second, over {steps} steps and {snapshots} snapshots",
            )


def _await_snapshots(directory: Path) -> None:
    while any(directory.glob("*/*.part")):
        time.sleep(0.005)


def delta(workload: Workload) -> Iterator[Figure]:
    with (
        tempfile.TemporaryDirectory() as root,
        _running(workload, f"--checkpoint-root={root}") as run,
    ):
        path, store = Path(root, "ckpt"), run.store
        fulls = [_seconds(store.save, path) for _ in range(_REPEATS)]
        full_bytes, deltas, lags = _bytes_in(path), [], []
        with (
            local_workers(2, flags=[f"--follow={path}"]) as replicas,
            zch.connect(replicas.addresses) as reader,
        ):
            for ids in run.ids.split(ROWS // 100)[:_REPEATS]:
                run.step(ids)
                wanted = store.lookup({"t": ids})["t"]
                deltas.append(_seconds(store.save, path, delta=True))
                lags.append(_seconds(_await_rows, reader, ids, wanted))
        share = (_bytes_in(path) - full_bytes) / _REPEATS / full_bytes
    yield Figure("A full save", f"{full_bytes / 1e6:.0f} MB in {_spread(fulls, '.2f')} s")
    yield Figure(
        "A delta of 1% of the rows",
        f"{share:.2%} of the bytes, in {_spread(deltas, '.3f')} s: "
        f"{statistics.median(deltas) / statistics.median(fulls):.1%} of the time",
    )
    yield Figure("Until two replicas serve that delta", f"{_spread(lags, '.2f')} s")


def _await_rows(reader: zch.Store, ids: torch.Tensor, wanted: torch.Tensor) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not torch.equal(reader.lookup({"t": ids})["t"], wanted):
        require(time.monotonic() < deadline, "the replicas never served the delta")


def resize(workload: Workload) -> Iterator[Figure]:
    for name, zipf in (("uniform", False), ("Zipf", True)):
        with _running(workload) as run, local_workers(4) as new:
            draw = workload.batches(run.ids, zipf)
            usual = statistics.median(_seconds(run.step, draw()) for _ in range(_STEPS_PER_TURN))
            addresses = [",".join(workers.addresses) for workers in (run.workers, new)]
            command = [str(Path(sys.executable).with_name("zch")), "resize"]
            began, steps = time.perf_counter(), []
            with subprocess.Popen(
                [*command, f"--from={addresses[0]}", f"--to={addresses[1]}"],
                stdout=subprocess.DEVNULL,
            ) as process:
                while process.poll() is None:
                    steps.append(_seconds(run.step, draw()))
            took = time.perf_counter() - began
            steps.append(_seconds(run.step, draw()))
            moved = run.store.world_size == 4 and run.store.stats()["t"].rows == ROWS
            require(moved, "the store did not move")
        yield Figure(
            f"Resize from 2 to 4, {name}",
            f"the longest step took {max(steps):.2f} s and a usual one {usual:.2f} s; "
            f"{len(steps)} steps in its {took:.1f} s",
        )


def serve_dtypes(workload: Workload) -> Iterator[Figure]:
    """On the demo's model, after one epoch."""
    with tempfile.TemporaryDirectory() as directory:
        log, path = demo.movielens(Path(directory)), Path(directory, "ckpt")
        train.run(train.Job(log, save=path))
        ids, exact = zch.Store.load(path).export("movieId")
        for dtype in SERVE_DTYPES:
            with (
                local_workers(1, flags=[f"--follow={path}", f"--serve-dtype={dtype}"]) as replica,
                zch.connect(replica.addresses) as reader,
                train.dataset(log, Settings()) as data,
            ):
                served = Trainer(reader, data, Settings())
                served.resume(zch.load_extra(path)[train.EXTRA_KEY])
                error = reader.lookup({"movieId": ids})["movieId"] - exact
                yield Figure(
                    f"--serve-dtype {dtype}",
                    f"relative error {error.norm() / exact.norm():.1e}, largest "
                    f"{error.abs().max():.1e}; AUC {served.quality().auc:.5f}",
                )


OPERATIONS: dict[str, Callable[[Workload], Iterator[Figure]]] = {
    "journal": journal,
    "journal-fsync": lambda workload: journal(workload, ["--journal-fsync"]),
    "delta": delta,
    "resize": resize,
    "dtypes": serve_dtypes,
}
