"""A kill or a full disk leaves a whole checkpoint, and the next save tidies up."""

import itertools
import os
import resource
import shutil
import signal

import pytest
from checkpoint_support import (
    EXTRA,
    before_each_write,
    contents,
    delta_paths,
    digest_at,
    exit_code_of,
    litter,
    shard_paths,
    small_store,
    train,
)

import zch
from zch.checkpoint.reshard import reshard

NEW_EXTRA = {"epoch": 4}


def save_later_step(path):
    small_store(steps=3, world_size=1).save(path, extra=NEW_EXTRA)


def add_delta(path):
    train(zch.Store.load(path, world_size=1), 1).save(path, extra=NEW_EXTRA, delta=True)
    assert delta_paths(path)


def reshard_in_place(path):
    reshard(path, 1)


def killed_at(stage, job, path):
    before_each_write(lambda number: number == stage and os.kill(os.getpid(), signal.SIGKILL))
    job(path)


def out_of_space_at(limit, job, path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    try:
        job(path)
    except zch.CheckpointError as error:
        assert str(path) in str(error) and "Free some space" in str(error)
    else:
        raise AssertionError("it fitted")


def found_at(path):
    return len(shard_paths(path)), digest_at(path), zch.load_extra(path)


@pytest.mark.slow
@pytest.mark.parametrize("job", [save_later_step, add_delta, reshard_in_place])
def test_a_kill_before_any_write_leaves_the_old_checkpoint_or_the_new(tmp_path, job):
    store = small_store()
    store.save(tmp_path / "old", extra=EXTRA)
    train(store, 1).save(tmp_path / "old", delta=True)
    job(shutil.copytree(tmp_path / "old", tmp_path / "new"))
    outcomes = [found_at(tmp_path / "old"), found_at(tmp_path / "new")]
    seen = []
    for stage in itertools.count():
        path = shutil.copytree(tmp_path / "old", tmp_path / str(stage))
        (path / "notes.txt").write_text("mine")
        if (code := exit_code_of(killed_at, stage, job, path)) == 0:
            break
        assert code == -signal.SIGKILL
        seen.append(outcomes.index(found_at(path)))
        with zch.Store.load(path) as resumed:
            train(resumed, 1).save(path, delta=stage % 2 == 1)
            assert (litter(path), digest_at(path)) == ({"notes.txt"}, resumed.digest())
    assert seen == sorted(seen)
    assert set(seen) == {0, 1}


def test_a_killed_first_save_is_no_checkpoint(tmp_path):
    assert exit_code_of(killed_at, 10, save_later_step, tmp_path) == -signal.SIGKILL
    assert list(tmp_path.glob("shard-*"))
    with pytest.raises(zch.CheckpointError, match=r"manifest\.json is missing"):
        zch.Store.load(tmp_path)
    small_store().save(tmp_path)
    assert not litter(tmp_path)


@pytest.mark.parametrize("job", [save_later_step, add_delta, reshard_in_place])
@pytest.mark.parametrize("limit", [0, 100, 10_000])
def test_a_full_disk_changes_nothing(tmp_path, job, limit):
    small_store().save(tmp_path, extra=EXTRA)
    before = contents(tmp_path)
    assert exit_code_of(out_of_space_at, limit, job, tmp_path) == 0
    assert contents(tmp_path) == before


def save_many_empty_tables(path):
    zch.Store([zch.Table(str(number), 1) for number in range(100)]).save(path)


def test_a_disk_that_fills_at_the_manifest_changes_nothing(tmp_path):
    small_store().save(tmp_path)
    before = contents(tmp_path)
    assert exit_code_of(out_of_space_at, 10_000, save_many_empty_tables, tmp_path) == 0
    assert contents(tmp_path) == before
