"""One whole run: read, train, save, evaluate and compare."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch

from zch.checkpoint.commit import drafting
from zch.checkpoint.extra import load_extra
from zch.checkpoint.files import naming
from zch.checkpoint.manifest import MANIFEST
from zch.checkpoint.places import files_for, is_url
from zch.errors import InvalidInput, warn
from zch.shard.interface import TrainerRank
from zch.store import Store
from zch.tools.logs.events import LogSpec
from zch.tools.logs.names import positions_of
from zch.tools.progress import progress_bar
from zch.tools.train.curves import Curves, check_can_draw, draw
from zch.tools.train.hashing import Collisions, Hashing
from zch.tools.train.item_export import check_can_export, export_items
from zch.tools.train.placement import Placement, joined_team, opened_store
from zch.tools.train.retrieval import RetrievalTrainer
from zch.tools.train.settings import Settings, defaults
from zch.tools.train.tasks import dataset, trainer_for
from zch.tools.train.trainer import Data, Trainer

# In a checkpoint's `extra`. Users store it, so to change what an entry means raises the version.
EXTRA_KEY, _EXTRA_VERSION = "zch-train", 1
_COUNTING_BATCH = 2**18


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
    export_items: Path | None = None  # Only without a label.


def run(job: Job) -> dict[str, Any] | None:
    """The report, as `zch train --json` prints it; None on all trainers but the first."""
    torch.set_num_threads(1)  # Or the dense part's sums, and so the digest, would vary.
    if job.compare_hashing and job.resume is not None:
        raise InvalidInput(
            "--compare-hashing trains the hashing trick from the start, so a resumed model would "
            "have a lead; leave out one of it and --resume"
        )
    saved = None if job.resume is None else _saved_run(job.resume)
    settings = _settings(job, saved)
    kind = trainer_for(job.log, settings, [name for _, given in job.changes for name in given])
    if job.plot is not None:
        check_can_draw(job.plot)
    if job.export_items is not None:
        check_can_export(job.export_items, job.log)
    with joined_team() as place, contextlib.ExitStack() as stack:
        if job.save is not None and place.rank == 0:
            _check_can_save(job.save, job.resume)
        data = stack.enter_context(dataset(job.log, settings, quiet=place.rank > 0))
        if place.rank == 0:
            _warn_of_data(job, data, saved)
        columns = kind.tables_for(data.columns)
        tables = [settings.table(column) for column in columns]
        with opened_store(job.placement, place, [] if saved else tables, settings.seed) as store:
            if saved is not None and job.resume is not None:
                store.restore(job.resume, tables=tables)
            elif used := [
                name for name, stats in store.stats().items() if stats.rows and name in columns
            ]:
                raise InvalidInput(
                    f"the workers already hold rows of table {used[0]!r}, which would not fit a "
                    "new model; pass --resume with that run's checkpoint, or start empty workers"
                )
            trainer = kind(store, data, settings, place)
            if saved is not None:
                trainer.resume(saved)
            curves = {"a row per ID": _fit(job, trainer, settings, place, job.save)}
            report = _report(trainer, data, settings, spills=job.placement.spill is not None)
            if job.export_items is not None:
                catalogue = cast(RetrievalTrainer, trainer).catalogue()
                if place.rank == 0:
                    export_items(
                        job.export_items, job.log, catalogue, report["tables"][columns[-1]]["rows"]
                    )
        if place.rank > 0:
            return None
        if job.compare_hashing:
            hashing = Hashing({name: entry["rows"] for name, entry in report["tables"].items()})
            plain = dataclasses.replace(settings, capacity=None, min_count=1)
            collisions = hashing.collisions(
                data.training(0, _COUNTING_BATCH), plain == settings and kind.trains_all_ids
            )
            with Store(map(plain.table, columns), seed=settings.seed, trainers=1) as store:
                trainer = kind(store, data, plain, rename=hashing)
                curves["the hashing trick"] = _fit(job, trainer, plain, TrainerRank(), None)
                report["hashing"] = trainer.quality() | _shares(collisions)
    if job.plot is not None:
        draw(job.plot, curves)
    return report


def _saved_run(path: Path) -> Mapping[str, Any]:
    if not is_url(path) and not os.path.lexists(path):
        raise InvalidInput(f"there is no {path} to resume; check the path, or leave out --resume")
    extra = load_extra(path)
    if not isinstance(extra, Mapping) or EXTRA_KEY not in extra:
        raise InvalidInput(f"{path} holds no model of zch train; give one that --save wrote")
    saved: Mapping[str, Any] = extra[EXTRA_KEY]
    if saved.get("version") != _EXTRA_VERSION:
        raise InvalidInput(f"another version of zch train wrote {path}; resume it with that one")
    return saved


def _settings(job: Job, saved: Mapping[str, Any] | None) -> Settings:
    has_label = job.log.label is not None
    if saved is not None and saved.get("has_label", True) != has_label:
        raise InvalidInput(
            f"{job.resume} was trained {'without' if has_label else 'with'} --label; resume it in "
            "the same way, or start a new run"
        )
    settings = before = defaults(has_label).updated(
        str(job.resume), saved["settings"] if saved else {}
    )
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
    """`17` as text is another ID, so a change of --text-ids would miss every saved row."""
    return {
        "--ids": list(log.ids),
        "--dense": list(log.dense),
        "--text-ids": [name for name in log.ids if positions_of(name, log.text_ids)],
    }


def _shape(settings: Settings, columns: Mapping[str, list[str]]) -> dict[str, object]:
    """What a saved model cannot change."""
    shape: dict[str, object] = {
        flag: ",".join(names) or "(none)" for flag, names in columns.items()
    }
    of_tables = vars(settings.table("any").optimizer)
    optimizers = {
        "--optimizer": settings.tables.optimizer,
        "--momentum": of_tables.get("betas", [of_tables.get("momentum")])[0],
        "--weight-decay": of_tables.get("weight_decay", of_tables.get("l2")),
        "--dense-optimizer": settings.dense.optimizer,
    }
    return (
        shape
        | optimizers
        | {f"--{n}": getattr(settings, n) for n in ("model", "dim", "seed", "history")}
    )


def _warn_of_data(job: Job, data: Data, saved: Mapping[str, Any] | None) -> None:
    for name, filled in zip(job.log.ids + job.log.dense, data.filled, strict=True):
        if not filled:
            warn(f"column {name!r} is empty in every training row; check it, or leave it out")
    if saved and saved["split"]["ids"] == data.split["ids"] and saved["split"] != data.split:
        warn(
            f"{job.resume} was trained on this log with another split, so test rows that it has "
            "seen will flatter it; to avoid that, give the same --time and --test-share"
        )


def _check_can_save(path: Path, resumed: Path | None) -> None:
    """Before the training, rather than after it."""
    files = files_for(path)
    with naming(path, "write"):
        if files.exists(path / MANIFEST) and not (resumed and _is_same(path, resumed)):
            warn(f"the checkpoint in {path} will be replaced; --resume {path} would go on from it")
        existed = files.exists(path)
    with drafting(path) as draft:
        draft.extra_path()
    if not existed:
        with contextlib.suppress(OSError):
            files.remove_directory(path)


def _is_same(a: Path, b: Path) -> bool:
    return is_url(a) == is_url(b) and files_for(a).is_same_directory(a, b)


def _fit(
    job: Job,
    trainer: Trainer[Any],
    settings: Settings,
    place: TrainerRank,
    save: Path | None,
) -> Curves:
    epochs = range(trainer.epoch, settings.epochs)
    steps, done = sum(map(trainer.steps, epochs)), 0
    curves = Curves(trainer, steps)
    if not epochs and place.rank == 0:
        warn(f"the checkpoint is at epoch {trainer.epoch} of this log; raise --epochs to go on")
    with progress_bar("training", unit="step", quiet=place.rank > 0) as progress:

        def stepped(loss: float) -> None:
            nonlocal done
            progress(done := done + 1, steps)
            if job.plot is not None:
                curves.add(loss)

        for epoch in epochs or [None]:
            if epoch is not None:
                trainer.fit_epoch(stepped)
            if save is not None:
                state = trainer.state() | {"version": _EXTRA_VERSION, "columns": _columns(job.log)}
                state["has_label"] = job.log.label is not None
                trainer.store.save(save, extra={EXTRA_KEY: state})
    return curves


def _report(trainer: Trainer[Any], data: Data, settings: Settings, spills: bool) -> dict[str, Any]:
    quality, stats = trainer.quality(), trainer.store.stats()
    fields = ["rows", *["spilled_bytes", "hit_rate"] * spills]
    return {
        **data.sizes(),
        "model": settings.model,
        "step": trainer.store.step,
        **quality,
        **trainer.baselines(),
        "digest": trainer.store.digest(),
        "tables": {
            name: {f: getattr(stats[name], f) for f in fields}
            for name in trainer.tables_for(data.columns)
        },
    }


def _shares(collisions: Mapping[str, Collisions]) -> dict[str, Any]:
    return {
        "collision_share": Collisions(*map(sum, zip(*collisions.values(), strict=True))).share,
        "tables": {name: {"collision_share": found.share} for name, found in collisions.items()},
    }
