"""Each error of a recovery is brought about, and then its remedy is followed."""

import os
import shutil

import pytest
from churn import SEED, TABLES, embedded, rows_of, store_over, train, undisturbed
from journal_support import cut, entries_of, fleet, folder_of, journalled, move_away, put_back

import zch
from zch.shard.ownership import START_AFRESH


@pytest.fixture
def run(tmp_path):
    """Two workers' journal of 12 steps, a checkpoint of step 8, and a backup of step 4."""
    zch.Store(TABLES, seed=SEED).save(tmp_path / "ckpt")
    with started(tmp_path) as shards:
        train(store_over(shards), 4)
        shutil.copytree(tmp_path / "journal", tmp_path / "backup")
        store = store_over(shards)
        train(store, 8).save(tmp_path / "ckpt")
        train(store, 12)
    return tmp_path


def started(run):
    return fleet(run / "journal", checkpoint=run / "ckpt")


def file_of(run, kind):
    return next(folder_of(run / "journal", 1).glob(f"{kind}-*"))


def drop_a_step(run):
    log = file_of(run, "log")
    whole, ends = log.read_bytes(), [end for _, end in entries_of(log)]
    log.write_bytes(whole[: ends[-5]] + whole[ends[-3] :])


def mix_with_another_run(run):
    with fleet(run / "backup") as shards:
        train(store_over(shards), 12)
    put_back(run / "backup", run / "journal", 1)


def start_from_two_checkpoints(run):
    shutil.rmtree(run / "journal")
    embedded(3).save(run / "other")
    with journalled(run / "journal", 1, 2, checkpoint=run / "other"):
        pass


DAMAGE = {
    "it is missing": lambda run: file_of(run, "log").unlink(),
    "a log but no snapshot": lambda run: file_of(run, "snapshot").unlink(),
    "is cut or fails its checksum": lambda run: os.truncate(file_of(run, "snapshot"), 99),
}
MISHAPS = {
    **{words: (words, damage) for words, damage in DAMAGE.items()},
    "a step is missing": ("cannot be replayed", drop_a_step),
    "one rank cut before the save": ("rank 1.* restarted", lambda r: cut(r / "journal", 1, 6)),
    "one rank cut after the save": ("prepared on rank 1", lambda r: cut(r / "journal", 1, 9)),
    "one disk lost": ("rank 1.* restarted", lambda r: shutil.rmtree(folder_of(r / "journal", 1))),
    "another run": ("rank 1.* another run", mix_with_another_run),
    "two checkpoints": ("rank 1.* the same checkpoint", start_from_two_checkpoints),
}


def error_of(run):
    with pytest.raises((zch.OutOfStep, zch.CheckpointError)) as caught, started(run) as shards:
        rows_of(store_over(shards))
    return caught


@pytest.mark.parametrize("mishap", MISHAPS)
def test_starting_afresh(run, mishap):
    words, bring_about = MISHAPS[mishap]
    bring_about(run)
    for _ in range(2):  # A restart alone does not help, and hides nothing.
        error_of(run).match(f"{words}.*{START_AFRESH}")
    move_away(run / "journal")
    with started(run) as shards:
        store = store_over(shards)
        assert (store.step, train(store, 14).digest()) == (8, undisturbed(14))


@pytest.mark.parametrize("words", DAMAGE)
def test_putting_back_a_copy(run, words):
    shutil.copytree(run / "journal", run / "copy")
    DAMAGE[words](run)
    error_of(run).match(f"{words}.*Put back a copy of its folder")
    put_back(run / "copy", run / "journal", 1)
    with started(run) as shards:
        assert store_over(shards).digest() == undisturbed(12)


def test_another_world_size(run):
    words = "that world size, or with another --journal"
    with pytest.raises(zch.CheckpointError, match=words), fleet(run / "journal", 3):
        pass
    with fleet(run / "another", 3, checkpoint=run / "ckpt") as shards:
        assert store_over(shards).digest() == undisturbed(8)
    with started(run) as shards:
        assert store_over(shards).digest() == undisturbed(12)


def test_a_second_worker_on_one_journal(run):
    with started(run):
        error_of(run).match("stop it, or give this one another --journal")
        with fleet(run / "another", checkpoint=run / "ckpt") as shards:
            assert store_over(shards).digest() == undisturbed(8)
    with started(run) as shards:
        assert store_over(shards).digest() == undisturbed(12)


def test_a_journal_of_an_empty_store(run):
    shutil.rmtree(run / "journal")
    with fleet(run / "journal"):
        pass
    words = "empty the --journal directory, or leave out --checkpoint"
    with pytest.raises(zch.InvalidInput, match=words), started(run):
        pass
    with fleet(run / "journal") as shards:
        assert not store_over(shards).tables
    for folder in (run / "journal").iterdir():
        shutil.rmtree(folder)
    with started(run) as shards:
        assert store_over(shards).digest() == undisturbed(8)
