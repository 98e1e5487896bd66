"""`save_async` pins its step, and its failure is never lost."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from checkpoint_support import shard_paths
from golden_runs import Run
from life_cycle import TABLES, train

import zch
from zch.client import saving


@pytest.fixture
def held(monkeypatch):
    """A background save writes its files once this is set, and fails if it has an `error`."""
    go, finish = threading.Event(), saving._finish

    def slowly(*arguments):
        go.wait()
        if error := vars(go).pop("error", None):
            raise error
        return finish(*arguments)

    monkeypatch.setattr(saving, "_finish", slowly)
    yield go
    go.set()


@pytest.mark.parametrize("where", ["embedded", "on workers"])
def test_it_equals_a_blocking_save_of_its_step(where, held, start_workers, tmp_path):
    if where == "embedded":
        store = zch.Store(TABLES, world_size=2)
    else:
        store = zch.connect(start_workers(2).addresses, TABLES)
    train(store, run := Run(0, "cpu"))
    held.set()
    store.save(tmp_path / "blocking")
    held.clear()
    future = store.save_async(tmp_path / "async", extra=(weights := torch.ones(2)))
    weights += 1
    train(store, run, 25)  # All records change, and some expire.
    assert not future.done()
    held.set()
    store.close()
    for ours, theirs in zip(
        *(shard_paths(tmp_path / n) for n in ("async", "blocking")), strict=True
    ):
        assert ours.read_bytes() == theirs.read_bytes()
    assert zch.load_extra(tmp_path / "async").tolist() == [1, 1] and future.result() is None


@pytest.mark.parametrize("seen_by", ["result", "save", "save_async", "restore", "close"])
def test_a_failure_is_raised_just_once(seen_by, held, tmp_path):
    store = zch.Store(TABLES)
    held.set()
    store.save(tmp_path)
    train(store, Run(0, "cpu"))
    held.error = zch.CheckpointError("the disk is full")
    future = store.save_async(tmp_path)
    with pytest.raises(zch.CheckpointError, match="the disk is full"):
        if seen_by in ("result", "close"):
            future.result() if seen_by == "result" else store.close()
        else:
            getattr(store, seen_by)(tmp_path)
    store.close()
    assert zch.Store.load(tmp_path).step == 0


def test_what_is_wrong_from_the_start_is_raised_at_once(tmp_path):
    (tmp_path / "file").touch()
    with zch.Store(TABLES) as store:
        with pytest.raises(zch.CheckpointError):
            store.save_async(tmp_path / "file")
        with pytest.raises(zch.InvalidInput, match="keep must"):
            store.save_async(tmp_path, keep=0)


ENDS_EARLY = """
import sys, time, zch
from zch.client import saving
finish = saving._finish
saving._finish = lambda draft, stream: time.sleep(0.5) or (
    finish(draft, stream) if draft.directory.name == "good" else 1 / 0
)
for name in ("good", "bad"):
    zch.Store([zch.Table("t", 2)]).save_async(f"{sys.argv[1]}/{name}")
"""


def test_the_program_waits_for_it_and_reports_its_failure(tmp_path):
    ended = subprocess.run(
        [sys.executable, "-c", ENDS_EARLY, tmp_path], capture_output=True, text=True
    )
    assert zch.Store.load(tmp_path / "good").step == 0
    assert f"save_async to {tmp_path}/bad failed" in ended.stderr


def test_a_relative_path_outlasts_a_change_of_directory(tmp_path, monkeypatch):
    store = zch.Store([zch.Table("t", 64)])
    store.assign("t", np.arange(100_000), np.ones((100_000, 64), "f4"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    saving = store.save_async("run")
    monkeypatch.chdir("elsewhere")
    saving.result()
    assert zch.Store.load(tmp_path / "run").digest() == store.digest()
