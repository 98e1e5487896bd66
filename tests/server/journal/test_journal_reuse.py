"""A journal writes over its old files. Their bytes never pass for new entries."""

import os
import shutil

import pytest
from churn import SEED, TABLES, store_over, train, undisturbed
from journal_support import entries_of, files_of, journalled, newest, written_over
from processes import wait_until

import zch
from zch.checkpoint.files import File

FRAME_BYTES = 32


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """What a kill leaves, two steps into a log that is written over a longer one."""
    directory = tmp_path_factory.mktemp("reuse")
    with written_over(directory / "live") as store:
        return shutil.copytree(directory / "live", directory / "killed"), store.step


@pytest.fixture
def copy(killed, tmp_path):
    directory = shutil.copytree(killed[0], tmp_path / "journal")
    log = newest(directory, "log")
    assert log.stat().st_size > entries_of(log)[-1][1] + 4 * FRAME_BYTES
    return directory, log, killed[1]


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def step_of(directory):
    with journalled(directory) as shard:
        store = store_over([shard])
        assert store.digest() == undisturbed(store.step)
        return store.step


def test_a_restart_ends_at_the_mark_and_goes_on(copy, caplog):
    directory, _, step = copy
    assert step_of(directory) == step and "torn" not in caplog.text
    assert not list(directory.glob("*/*.part"))
    with journalled(directory) as shard:
        train(store_over([shard]), step + 3)
    assert step_of(directory) == step + 3


@pytest.mark.parametrize("written", [0, 1, FRAME_BYTES, 200])
def test_a_torn_entry_is_dropped_though_old_entries_follow_it(copy, written, caplog):
    """The old log's own entries take the place of all that the kill kept from being written."""
    directory, log, step = copy
    (_, start), (kind, _), _ = entries_of(log)[-3:]
    old = (
        newest(directory, "snapshot").read_bytes() + log.read_bytes()[entries_of(log)[-1][1] + 32 :]
    )
    assert kind == "prepared" and b"zchJ" in old
    overwrite(log, start + written, old)
    assert step_of(directory) == step - 1 and "torn" in caplog.text


@pytest.mark.parametrize("damage", ["a frame", "a payload", "an old mark"])
def test_damage_before_the_last_entry_is_still_refused(copy, damage):
    directory, log, _ = copy
    (_, start), _, (_, end) = entries_of(log)[-3:]
    mark = log.read_bytes()[end:][:FRAME_BYTES]
    overwrite(log, start + 40 * (damage == "a payload"), mark if "mark" in damage else b"\xff")
    before = files_of(directory)
    with pytest.raises(zch.CheckpointError, match=f"{log.name} is damaged"):
        step_of(directory)
    assert files_of(directory) == before


@pytest.mark.parametrize("how", ["replaced by a copy", "overwritten by an older copy", "cut"])
def test_a_lost_log_shows_though_its_size_stays(tmp_path, how):
    with written_over(tmp_path / "journal") as store:
        older = (log := newest(tmp_path / "journal", "log")).read_bytes()
        train(store, store.step + 1)
        if how == "replaced by a copy":
            os.replace(shutil.copy(log, tmp_path / "copy"), log)
        else:
            log.write_bytes(older[: 100 if how == "cut" else None])
        step = train(store, store.step + 2).step
    assert step_of(tmp_path / "journal") == step


def test_a_backup_by_hard_links_is_not_written_over(tmp_path):
    with journalled(tmp_path / "journal", compact_at=20_000) as shard:
        store, journal = store_over([shard], TABLES, SEED), shard.machine.journal
        while not journal.compactions:
            train(store, store.step + 1)
            wait_until(lambda: not journal._compacting)
        shutil.copytree(tmp_path / "journal", tmp_path / "backup", copy_function=os.link)
        step = store.step
        train(store, step + 30)
        assert journal.compactions > 3
    assert step_of(tmp_path / "backup") >= step


def test_a_worker_that_stops_gives_the_room_back(tmp_path):
    with written_over(tmp_path):
        assert len(list(tmp_path.glob("*/*.part"))) == 2
    log = newest(tmp_path, "log")
    assert not list(tmp_path.glob("*/*.part")) and log.stat().st_size == entries_of(log)[-1][1]


def test_an_old_snapshots_entry_does_not_pass_in_a_new_one(tmp_path):
    """A power loss may leave one, where an entry of the same size was to go."""
    with journalled(tmp_path / "live", compact_at=20_000) as shard:
        store, seen = store_over([shard], [zch.Table("t", 4)]), {}
        while len(seen) < 5:
            store.update({"t": (range(50), [[1.0] * 4] * 50)})
            wait_until(lambda: not shard.machine.journal._compacting)
            path = newest(tmp_path / "live", "snapshot")
            seen[path] = path.read_bytes(), entries_of(path)
    (old, old_ends), _, (_, ends) = list(seen.values())[-3:]
    at = [kind for kind, _ in ends].index("received")
    entry = old[old_ends[at - 1][1] : old_ends[at][1]]
    assert len(entry) == ends[at][1] - ends[at - 1][1]
    overwrite(path, ends[at - 1][1], entry)
    with pytest.raises(zch.CheckpointError, match=f"{path.name} is damaged"):
        step_of(tmp_path / "live")


def test_spares_give_way_to_a_step(tmp_path, monkeypatch):
    write = File.write

    def short_of_room(file, *arguments):
        if any(tmp_path.glob("*/*-0000000000.part")):
            raise zch.CheckpointError("no space is left")
        write(file, *arguments)

    with written_over(tmp_path) as store:
        monkeypatch.setattr(File, "write", short_of_room)
        step = train(store, store.step + 25).step
    assert step_of(tmp_path) == step
