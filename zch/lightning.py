"""zch under Lightning's `Trainer`, which stays optional. docs/frameworks.md shows the way."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zch import checks, optional
from zch.checkpoint import series
from zch.checkpoint.places import files_for, is_url, location
from zch.errors import CheckpointError, InvalidInput, warn
from zch.nn.joint_optimizer import Optimizer
from zch.nn.module import anchors_by_store
from zch.nn.optimizer import StoreOptimizer
from zch.store import Store

if TYPE_CHECKING:
    _Callback = object
else:
    # Lightning is published under two names, and each refuses the other's callbacks.
    _is_old_name = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
    _package = "pytorch_lightning" if _is_old_name else "lightning.pytorch"
    _Callback = optional.require(_package, "zch.lightning", "run pip install lightning").Callback

__all__ = ["Checkpoint"]

_SUFFIX = ".rows"
# In Lightning's checkpoint: which of the numbered folders has its rows.
_ROWS_KEY = "zch_rows"
_ALL_SAVES = 100_000


class Checkpoint(_Callback):
    """Keeps the rows of each of Lightning's checkpoints in `<its path>.rows`.

    They are deleted with it, and restored with it by `ckpt_path=`. The callback also makes
    `gradient_clip_val` clip the rows together with the dense weights.

    Args:
        store: By default the one that the model's modules read. That suits a store which is made
            in `setup` or `configure_model`, once the process group exists.
    """

    def __init__(self, store: Store | None = None) -> None:
        if store is not None and not isinstance(store, Store):
            raise InvalidInput(f"Checkpoint takes a zch.Store, not {checks.show(store)}")
        self._given, self._trainer = store, None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """A callback hears of no path, no deletion and no clipping, so we surround those calls."""
        if self._trainer is trainer:
            return
        self._trainer, strategy = trainer, trainer.strategy
        _surround(strategy, "save_checkpoint", _save, trainer, self._given)
        _surround(strategy, "load_checkpoint", _load, trainer, self._given)
        _surround(strategy, "remove_checkpoint", _remove, trainer)
        _surround(trainer.precision_plugin, "clip_gradients", _clip, trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        anchors = anchors_by_store(pl_module).get(_store_of(trainer, self._given), {})
        has_optimizer = any(isinstance(o, Optimizer | StoreOptimizer) for o in trainer.optimizers)
        is_trained = any(anchor.requires_grad for anchor in anchors.values())
        if pl_module.automatic_optimization and is_trained and not has_optimizer:
            raise InvalidInput(
                "no optimizer would train the rows; return zch.Optimizer(dense, store) from "
                "configure_optimizers, or freeze the modules with requires_grad_(False)"
            )


def _surround(owner: Any, method: str, ours: Callable[..., Any], *context: Any) -> None:
    theirs = getattr(owner, method)
    setattr(owner, method, lambda *args, **options: ours(theirs, *context, *args, **options))


def _store_of(trainer: Any, given: Store | None) -> Store:
    stores = list(anchors_by_store(trainer.lightning_module)) if given is None else [given]
    if len(stores) != 1:
        raise InvalidInput(
            f"the model reads {len(stores)} stores, and zch.lightning.Checkpoint keeps one; put "
            "all tables in one store, and pass it to every module"
        )
    return stores[0]


def _rows_of(checkpoint_path: Any) -> Path:
    return location(os.fspath(checkpoint_path) + _SUFFIX)


def _save(
    save: Callable[..., None],
    trainer: Any,
    store: Store | None,
    checkpoint: dict[str, Any],
    filepath: Any,
    **options: Any,
) -> None:
    """Every rank comes here.

    Lightning overwrites files such as last.ckpt. So the rows go to a new folder, the file names
    that folder, and only then do older ones go. A kill at any moment leaves a pair that fits.
    """
    rows = _rows_of(filepath)
    _store_of(trainer, store).save(rows, keep=_ALL_SAVES)
    if trainer.is_global_zero:
        checkpoint[_ROWS_KEY] = series.newest(rows, files_for(rows)).name
    save(checkpoint, filepath, **options)
    if trainer.is_global_zero:
        series.prune(rows, 1, files_for(rows))


def _load(
    load: Callable[..., dict[str, Any]],
    trainer: Any,
    given: Store | None,
    path: Any,
    **options: Any,
) -> dict[str, Any]:
    """The rows come first, as a module checks that its state_dict is of the store's step."""
    checkpoint = load(path, **options)
    if (folder := checkpoint.get(_ROWS_KEY)) is None:
        warn(f"{path} was saved without zch.lightning.Checkpoint, so it has no rows to restore")
        return checkpoint
    store = _store_of(trainer, given)
    store.restore(_find_rows(path, folder), tables=list(store.tables.values()))
    return checkpoint


def _find_rows(path: Any, folder: str) -> Path:
    """The file may be a link, as last.ckpt can be. Its rows are then those of its target."""
    file = location(path)
    rows = _rows_of(file.resolve() if not is_url(file) and file.is_symlink() else file) / folder
    if not files_for(rows).is_directory(rows):
        raise CheckpointError(
            f"the rows of {path} are missing from {rows}; copy or rename its {_SUFFIX} directory "
            "together with a checkpoint"
        )
    return rows


def _remove(remove: Callable[[Any], None], trainer: Any, filepath: Any) -> None:
    remove(filepath)
    if trainer.is_global_zero:
        files = files_for(rows := _rows_of(filepath))
        series.prune(rows, 0, files)
        with contextlib.suppress(OSError):  # Others' files stay, and so do a reader's.
            files.remove_directory(rows)


def _clip(
    clip: Callable[..., None],
    trainer: Any,
    optimizer: Any,
    clip_val: float = 0.0,
    gradient_clip_algorithm: Any = "norm",
) -> None:
    if clip_val <= 0:
        return
    inner = getattr(optimizer, "optimizer", optimizer)  # Manual optimization has it wrapped.
    if isinstance(inner, StoreOptimizer):
        raise InvalidInput(
            "a StoreOptimizer cannot be clipped by itself; return zch.Optimizer(dense, store) from "
            "configure_optimizers"
        )
    if not isinstance(inner, Optimizer):  # It has no rows.
        return clip(optimizer, clip_val, gradient_clip_algorithm)
    if gradient_clip_algorithm != "norm":
        raise InvalidInput('rows cannot be clipped by value; use gradient_clip_algorithm="norm"')
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        scaler.unscale_(inner)
    inner.clip_grad_norm_(clip_val)
