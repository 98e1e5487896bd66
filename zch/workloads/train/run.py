"""One whole run: read, train, save, evaluate and compare."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from zch.checkpoint.commit import drafting
from zch.checkpoint.extra import load_extra
from zch.checkpoint.manifest import MANIFEST
from zch.errors import InvalidInput, warn
from zch.progress import progress_bar
from zch.shard.interface import Seat
from zch.store.store import Store
from zch.workloads.logs.events import LogSpec
from zch.workloads.logs.reading import read_log
from zch.workloads.train.curves import Curves, check_can_draw, draw
from zch.workloads.train.dataset import Dataset
from zch.workloads.train.hashing import Hashing
from zch.workloads.train.placement import Placement, joined_team, opened_store
from zch.workloads.train.settings import Settings
from zch.workloads.train.trainer import Trainer

# In a checkpoint's `extra`. Its entries are part of what users store.
EXTRA_KEY = "zch-train"


@dataclass(frozen=True)
class Job:
    log: LogSpec
    # Each is named for messages, and changes the settings before it. See `Settings.updated`.
    changes: Sequence[tuple[str, Mapping[str, Any]]] = ()
    placement: Placement = field(default_factory=Placement)
    save: Path | None = None
    resume: Path | None = None
    compare_hashing: bool = False
    plot: Path | None = None


def run(job: Job) -> dict[str, Any] | None:
    """The report, as `zch train --json` prints it; None on all trainers but the first."""
    torch.set_num_threads(1)  # Or the dense part's sums, and so the digest, would vary.
    saved = None if job.resume is None else _saved_run(job.resume)
    settings = _settings(job, saved)
    if job.plot is not None:
        check_can_draw(job.plot)
    with joined_team() as seat, contextlib.ExitStack() as stack:
        if job.save is not None and seat.rank == 0:
            _check_can_save(job.save)
        data = stack.enter_context(dataset(job.log, settings, quiet=seat.rank > 0))
        tables = [settings.table(column) for column in data.columns]
        with opened_store(job.placement, seat, [] if saved else tables, settings.seed) as store:
            if saved is not None and job.resume is not None:
                store.restore(job.resume, tables=tables)
            elif used := [
                name for name, stats in store.stats().items() if stats.rows and name in data.columns
            ]:
                raise InvalidInput(
                    f"the workers already hold rows of table {used[0]!r}, which would not fit a "
                    "new model; pass --resume with that run's checkpoint, or start empty workers"
                )
            trainer = Trainer(store, data, settings, seat)
            if saved is not None:
                trainer.resume(saved)
            curves = {"a row per ID": _fit(job, trainer, data, settings, seat, job.save)}
            report = _report(trainer, data, settings)
            if job.compare_hashing and seat.rank == 0:
                hashing = Hashing({name: entry["rows"] for name, entry in report["tables"].items()})
                collisions = {column: hashing.collisions(store, column) for column in data.columns}
        if seat.rank > 0:
            return None
        if job.compare_hashing:
            plain = settings.updated("", {"capacity": None, "min_count": 1})
            with Store(map(plain.table, data.columns), seed=settings.seed, trainers=1) as store:
                trainer = Trainer(store, data, plain, rename=hashing)
                curves["the hashing trick"] = _fit(job, trainer, data, plain, Seat(), None)
                report["hashing"] = trainer.quality()._asdict() | _shares(report, collisions)
    if job.plot is not None:
        draw(job.plot, curves)
    return report


@contextlib.contextmanager
def dataset(log: LogSpec, settings: Settings, quiet: bool = False) -> Iterator[Dataset]:
    with tempfile.TemporaryDirectory(prefix="zch-train-") as directory:
        with progress_bar("reading", quiet=quiet) as progress:
            events, by_time = read_log(log, progress), log.time is not None
            data = Dataset(events, Path(directory), settings.test_share, by_time, settings.seed)
        yield data


def _saved_run(path: Path) -> Mapping[str, Any]:
    extra = load_extra(path)
    if not isinstance(extra, Mapping) or EXTRA_KEY not in extra:
        raise InvalidInput(f"{path} holds no model of zch train; give one that --save wrote")
    saved: Mapping[str, Any] = extra[EXTRA_KEY]
    return saved


def _settings(job: Job, saved: Mapping[str, Any] | None) -> Settings:
    settings = before = Settings().updated(str(job.resume), saved["settings"] if saved else {})
    for where, changes in job.changes:
        settings = settings.updated(where, changes)
    if saved is not None:
        ours, theirs = _shape(settings, _columns(job.log)), _shape(before, saved["columns"])
        for name in (name for name in ours if ours[name] != theirs[name]):
            raise InvalidInput(
                f"{job.resume} was trained with {name} {theirs[name]}, not {ours[name]}; resume it "
                "with the same, or start a new run"
            )
    return settings


def _columns(log: LogSpec) -> dict[str, list[str]]:
    return {"--ids": list(log.ids), "--dense": list(log.dense)}


def _shape(settings: Settings, columns: Mapping[str, list[str]]) -> dict[str, object]:
    """What a saved model cannot change."""
    shape: dict[str, object] = {
        flag: ",".join(names) or "(none)" for flag, names in columns.items()
    }
    optimizers = {
        "--optimizer": settings.tables.optimizer,
        "--dense-optimizer": settings.dense.optimizer,
    }
    return shape | optimizers | {f"--{n}": getattr(settings, n) for n in ("model", "dim", "seed")}


def _check_can_save(path: Path) -> None:
    """Before the training, rather than after it."""
    existed = path.exists()
    with drafting(path):
        pass
    if not existed and not os.path.lexists(path / MANIFEST):
        with contextlib.suppress(OSError):
            path.rmdir()


def _fit(
    job: Job, trainer: Trainer, data: Dataset, settings: Settings, seat: Seat, save: Path | None
) -> Curves:
    epochs = range(trainer.epoch, settings.epochs)
    steps, done = sum(data.steps(epoch, settings.batch_size) for epoch in epochs), 0
    curves = Curves(trainer, steps)
    if not epochs and seat.rank == 0:
        warn(f"the checkpoint has had {trainer.epoch} epochs of this log; raise --epochs to go on")
    with progress_bar("training", unit="step", quiet=seat.rank > 0) as progress:

        def stepped(loss: float) -> None:
            nonlocal done
            progress(done := done + 1, steps)
            if job.plot is not None:
                curves.add(loss)

        for epoch in epochs or [None]:
            if epoch is not None:
                trainer.fit_epoch(stepped)
            if save is not None:
                state = trainer.state() | {"columns": _columns(job.log)}
                trainer.store.save(save, extra={EXTRA_KEY: state})
    return curves


def _report(trainer: Trainer, data: Dataset, settings: Settings) -> dict[str, Any]:
    stats = trainer.store.stats()
    return {
        "rows": data.rows,
        "train_rows": data.train_rows,
        "test_rows": data.test_rows,
        "positives": data.positives,
        "model": settings.model,
        "step": trainer.store.step,
        **trainer.quality()._asdict(),
        "digest": trainer.store.digest(),
        "tables": {column: {"rows": stats[column].rows} for column in data.columns},
    }


def _shares(report: Mapping[str, Any], collisions: Mapping[str, int]) -> dict[str, Any]:
    rows = {name: entry["rows"] for name, entry in report["tables"].items()}
    return {
        "collision_share": sum(collisions.values()) / max(1, sum(rows.values())),
        "tables": {n: {"collision_share": collisions[n] / max(1, rows[n])} for n in rows},
    }
