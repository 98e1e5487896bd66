"""`keep=N`, and erasure from checkpoints and journals."""

import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from faulty_files import FaultyFiles
from power_loss_support import kills_during, mounted

import zch
from zch.checkpoint.commit import drafting
from zch.checkpoint.erase import erase
from zch.checkpoint.manifest import read_manifest
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.reshard import reshard
from zch.cli.main import main

TABLES = [zch.Table("t", 4, min_count=2), zch.Table("other", 2)]
SECRETS = np.array([0x1122334455667788, -0x1234567812345678, *zch.ids_of(["ann@example.org"])])


def step(store, ids=(1, 2, 3)):
    store.update({"t": (np.repeat(ids, 2), np.ones((2 * len(ids), 4), "f4"))})


def test_the_last_full_saves_stay_with_their_deltas(tmp_path):
    store = zch.Store(TABLES)
    (tmp_path / "000000").mkdir()
    (tmp_path / "000000" / "manifest.json").write_text("not ours")
    for number in range(8):
        step(store)
        store.save(tmp_path, delta=number % 2 == 1, keep=2, extra=number)
        if number == 0:
            (tmp_path / "000001" / "notes.txt").write_text("mine")
    assert sorted(os.listdir(tmp_path)) == ["000000", "000001", "000003", "000004"]
    assert os.listdir(tmp_path / "000001") == ["notes.txt"]
    assert [zch.Store.load(p).step for p in (tmp_path, tmp_path / "000003")] == [8, 6]
    assert zch.load_extra(tmp_path) == 7 and len(read_manifest(tmp_path / "000004").deltas) == 1
    assert reshard(tmp_path, 3).state.step == 8
    assert "is whole: step 8" in CliRunner().invoke(main, ["verify", str(tmp_path)]).output

    with open_checkpoint(tmp_path / "000003"):
        store.save(tmp_path, keep=1)
    store.save(tmp_path)  # Without keep, none is deleted.
    assert sorted(os.listdir(tmp_path))[2:] == ["000003", "000005", "000006"]


def test_keep_does_not_hide_a_plain_checkpoint(tmp_path):
    (store := zch.Store(TABLES)).save(tmp_path)
    with pytest.raises(zch.CheckpointError, match="saved without keep"):
        store.save(tmp_path, keep=2)


def test_a_kill_at_any_moment_leaves_a_whole_newest_save():
    store, files, path = zch.Store(TABLES), FaultyFiles(), Path("/zch-kept")
    with mounted(files):
        store.save(path, keep=1)
    step(store)

    def save(files):
        with mounted(files):
            store.save(path, keep=1)

    steps = []
    for _, left, _ in kills_during(save, files):
        with mounted(left):
            steps.append(zch.Store.load(path).step)
            store.save(path, keep=1)
            assert sum(left.exists(path / n / "manifest.json") for n in left.names(path)) == 1
    assert steps == sorted(steps) and set(steps) == {0, 1}


def traces(folder, *arrays):
    """The files that hold any line of these arrays."""
    needles = [line.tobytes() for array in arrays for line in np.asarray(array)]
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if any(map(path.read_bytes().__contains__, needles))]


def run_erase(path, text, *flags):
    (ids := path.parent / "ids.txt").write_bytes(
        text.encode("utf-8-sig") if isinstance(text, str) else text
    )
    return CliRunner().invoke(main, ["erase", str(path), "--table=t", f"--ids-file={ids}", *flags])


@pytest.mark.parametrize("keep", [None, 3])
def test_erase_leaves_no_byte(keep, tmp_path):
    store, twin, path = zch.Store(TABLES, world_size=2), zch.Store(TABLES), tmp_path / "ckpt"
    for number in range(4):
        step(store, [*range(500), *SECRETS[::2]])
        step(twin, range(500))
        for each in (store, twin):  # The second is only counted, and then gone.
            ids = SECRETS[1:2] if each is store and number == 0 else SECRETS[:0]
            each.update({"t": (ids, np.ones((len(ids), 4), "f4"))})
            each.remove("t", SECRETS[1:2] if number else [])
        store.save(path, delta=number % 2 == 1, keep=keep, extra=number)
    rows = store.lookup({"t": SECRETS[::2]})["t"]
    assert traces(path, SECRETS, rows)

    first = run_erase(path, f"{SECRETS[0]}\r\n\r\n {SECRETS[1]}\r\n7000")
    second = run_erase(path, "ann@example.org\r\n", "--text-ids")
    assert (first.output + second.output).count("removed 1 rows") == (4 if keep else 2)
    assert "2 of the IDs had no record" in first.output and "had no record" not in second.output
    assert traces(path, SECRETS, rows) == []
    assert zch.Store.load(path).digest() == twin.digest() and zch.load_extra(path) == 3
    with pytest.warns(RuntimeWarning, match="saved in full"):  # The store still has them.
        store.save(path, delta=True)


def test_bad_input_erases_nothing(tmp_path):
    step(store := zch.Store(TABLES))
    store.save(path := tmp_path / "ckpt")
    for text, flags, message in [
        ("id\n1", [], "line 1: 'id' is no 64-bit integer"),
        (f"1\n{2**64}", [], "line 2"),
        ("", [], "has no IDs"),
        ("1".encode("utf-16"), [], "not UTF-8"),
        ("a".encode("utf-16-le"), ["--text-ids"], "line 1 has a NUL"),
        ("a\n\ufeffb", ["--text-ids"], "line 2 has a NUL or a byte-order mark"),
        ("1", ["--table=tt"], "'tt'"),
    ]:
        result = run_erase(path, text, *flags)
        assert result.exit_code == 1 and message in result.output
    assert zch.Store.load(path).digest() == store.digest()


def test_a_save_that_commits_while_erase_waits_is_erased_and_stays(tmp_path, monkeypatch):
    step(store := zch.Store(TABLES))
    for _ in range(2):
        store.save(tmp_path, keep=2)
    (manifest := tmp_path / "000002" / "manifest.json").rename(tmp_path / "uncommitted")

    def after_the_commit(folder):
        if folder == manifest.parent:
            (tmp_path / "uncommitted").rename(manifest)
        return drafting(folder)

    monkeypatch.setattr("zch.checkpoint.erase.drafting", after_the_commit)
    assert [erased.rows for erased in erase(tmp_path, "t", np.array([2]))] == [1, 1]
    assert zch.Store.load(manifest.parent).export("t")[0].tolist() == [1, 3]


def test_erase_names_the_folders_that_it_did_not_reach(tmp_path, monkeypatch):
    step(store := zch.Store(TABLES))
    for _ in range(2):
        store.save(tmp_path, keep=9)
    (tmp_path / "000001" / ".zch-kept").unlink()
    with pytest.warns(RuntimeWarning, match="000001 is no kept save"):
        erase(tmp_path, "t", np.array([2]))

    def after_another_save(folder):
        store.save(tmp_path, keep=9)
        return drafting(folder)

    monkeypatch.setattr("zch.checkpoint.erase.drafting", after_another_save)
    with pytest.raises(zch.CheckpointError, match="000003 was saved meanwhile"):
        erase(tmp_path, "t", np.array([2]))


def test_a_save_that_was_moved_away_and_linked_is_not_pruned(tmp_path):
    (store := zch.Store(TABLES)).save(tmp_path / "run", keep=1)
    (tmp_path / "run" / "000001").rename(tmp_path / "best")
    (tmp_path / "run" / "000001").symlink_to(tmp_path / "best")
    store.save(tmp_path / "run", keep=1)
    assert zch.Store.load(tmp_path / "best").digest() == store.digest()


def test_a_kill_within_erase_leaves_each_checkpoint_whole():
    store, files, path = zch.Store(TABLES), FaultyFiles(), Path("/zch-erased")
    with mounted(files):
        for _ in range(2):
            step(store)
            store.save(path, keep=2)

    def job(files):
        with mounted(files):
            erase(path, "t", np.array([2]))

    for _, left, _ in kills_during(job, files):
        with mounted(left):
            for folder in ("000001", "000002"):
                assert zch.Store.load(path / folder).export("t")[0].tolist() in ([1, 2, 3], [1, 3])


def test_a_purge_leaves_no_byte_in_the_journals(start_workers, tmp_path):
    flags = [f"--journal={tmp_path}", "--journal-compact-at=60000"]
    workers = start_workers(2, flags)
    with zch.connect(workers.addresses, TABLES) as store:
        for _ in range(60):  # Enough for files that are written over older ones.
            step(store, [*range(300), *SECRETS])
        rows = store.lookup({"t": SECRETS})["t"]
        store.remove("t", SECRETS[:1])
        assert traces(tmp_path, SECRETS[:1])
        store.remove("t", SECRETS, purge=True)
        assert traces(tmp_path, SECRETS, rows) == []
        for _ in range(30):
            step(store, range(300))
        assert traces(tmp_path, SECRETS, rows) == []
        digest = store.digest()
    for process in workers.processes:
        process.kill()
        process.wait()
    with zch.connect(start_workers(2, flags).addresses) as recovered:
        assert recovered.digest() == digest
