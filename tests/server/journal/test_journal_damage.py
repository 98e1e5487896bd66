"""A torn last entry is dropped. Any other damage is a named error, and changes no file."""

import shutil

import pytest
from churn import SEED, TABLES, store_over, train, undisturbed
from journal_support import Worker, entries_of, files_of, journalled, newest
from processes import PATIENCE, wait_until
from zch_server.journal import folder
from zch_server.journal.frames import Entry

import zch


@pytest.fixture
def directory(tmp_path):
    """A snapshot of step 1, and a log of steps 2 to 5."""
    with journalled(tmp_path, compact_at=1) as shard:
        train(store_over([shard], TABLES, SEED), 1)
        wait_until(lambda: shard.machine.journal.compactions)
    with journalled(tmp_path) as shard:
        train(store_over([shard]), 5)
    return tmp_path


def refusal(directory, **options):
    before = files_of(directory)
    with pytest.raises(zch.CheckpointError) as caught, journalled(directory, **options):
        pass
    assert files_of(directory) == before
    return str(caught.value)


@pytest.mark.parametrize("zero_filled", [False, True])
def test_a_torn_last_entry_is_dropped(directory, zero_filled):
    log = newest(directory, "log")
    whole = log.read_bytes()
    (_, start), (kind, prepared), (_, committed) = entries_of(log)[-3:]
    assert kind == "prepared"
    cuts = [*range(start, start + 36, 5), *range(start + 99, prepared - 8, 397)]
    for cut in [*cuts, prepared, prepared + 31, committed - 9]:
        log.write_bytes(whole[:cut] + bytes(zero_filled * (len(whole) + 4096 - cut)))
        with journalled(directory) as shard:
            store = store_over([shard])
            # Connecting commits step 5 if that was prepared.
            assert store.digest() == undisturbed(4 + (cut >= prepared)), cut
            store.remove("lru", [])
            step, digest = store.step, store.digest()
            assert step == 5 + (cut >= prepared)
        with journalled(directory) as shard:
            assert store_over([shard]).digest() == digest


@pytest.mark.parametrize("kind", ["log", "snapshot"])
def test_a_flipped_bit_before_the_last_entry_names_the_file(directory, kind):
    path = newest(directory, kind)
    whole, ends = path.read_bytes(), [end for _, end in entries_of(path)]
    starts = [0, *ends[: -2 if kind == "log" else -1]]
    for at in (start + offset for start in starts for offset in (0, 5, 9, 17, 25, 40)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        assert f"{path} is damaged" in refusal(directory), at


def test_a_cut_snapshot_is_damage(directory):
    path = newest(directory, "snapshot")
    whole = path.read_bytes()
    for cut in (0, 50, *(end for _, end in entries_of(path)[:-1]), len(whole) - 1):
        path.write_bytes(whole[:cut])
        assert f"{path} is damaged" in refusal(directory)


@pytest.mark.parametrize(("kind", "words"), [("log", "is missing"), ("snapshot", "no snapshot")])
def test_a_missing_file_is_damage(directory, kind, words):
    newest(directory, kind).unlink()
    assert words in refusal(directory)


def test_a_step_missing_from_the_log_is_refused(directory):
    log = newest(directory, "log")
    whole, ends = log.read_bytes(), [end for _, end in entries_of(log)]
    log.write_bytes(whole[: ends[-5]] + whole[ends[-3] :])
    assert "cannot be replayed" in refusal(directory)


def test_the_journal_of_another_rank_or_world_size_is_refused(tmp_path):
    with journalled(tmp_path, rank=0, world_size=2):
        pass
    assert "world size 2, not 4" in refusal(tmp_path, world_size=4)
    shutil.copytree(tmp_path / "rank-000-of-002", tmp_path / "rank-001-of-002")
    assert "another worker's" in refusal(tmp_path, rank=1, world_size=2)


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        newer = Entry({"format_version": folder.FORMAT_VERSION + 1})
        patch.setattr(folder.Folder, "_opening", lambda *_: newer)
        with journalled(tmp_path):
            pass
    assert "upgrade zch" in refusal(tmp_path)


def test_a_second_worker_on_one_journal_ends_on_one_message(directory):
    with journalled(directory):
        before, process = files_of(directory), Worker(f"--journal={directory}").launch()
        _, errors = process.communicate(timeout=PATIENCE)
        assert (process.returncode, errors.count("\n")) == (1, 1)
        assert "another worker is using the journal" in errors
        assert files_of(directory) == before
