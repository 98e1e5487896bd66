"""A worker or a thread that outlives its save leaves no file that later saves would not know."""

import contextlib
from pathlib import Path

import pytest
from checkpoint_support import litter, small_store
from faulty_files import FaultyFiles

import zch
from zch.checkpoint.commit import drafting
from zch.checkpoint.listing import LOCK, create_announced
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.writer import write_shard
from zch.core.routing import ALL_BUCKETS


@pytest.mark.parametrize("next_save_under_way", [False, True])
def test_a_file_that_is_begun_after_its_save_was_interrupted(tmp_path, next_save_under_way):
    small_store().save(tmp_path)
    with contextlib.suppress(KeyboardInterrupt), drafting(tmp_path) as draft:
        (path,) = draft.shard_paths(1)
        raise KeyboardInterrupt
    with contextlib.ExitStack() as stack:
        if next_save_under_way:
            stack.enter_context(drafting(tmp_path)).shard_paths(1)
        with pytest.raises(zch.CheckpointError, match="given up"):
            write_shard(path, {}, ALL_BUCKETS, {}, [])
        with pytest.raises(zch.CheckpointError, match="given up"):
            draft.shard_paths(1)
    assert not litter(tmp_path)


def test_a_file_that_is_begun_at_any_point_of_the_tidying():
    def begun_before(number):
        """Whether the tidying has so many calls."""
        files, calls = FaultyFiles(), []

        def before(call, _):
            calls.append(call)
            if len(calls) == number:
                with contextlib.suppress(zch.CheckpointError):
                    create_announced(path, files).close()

        with drafting(Path("/run"), files) as draft:
            (path,) = draft.shard_paths(1)
            files.before = before
        assert not files.contents
        return len(calls) >= number

    assert next(number for number in range(1, 100) if not begun_before(number)) > 5


def test_a_reader_keeps_nothing_of_a_save_that_failed(tmp_path):
    small_store().save(tmp_path)
    with open_checkpoint(tmp_path), drafting(tmp_path) as draft:
        write_shard(draft.shard_paths(1)[0], {}, ALL_BUCKETS, {}, [])
    assert not litter(tmp_path)


def test_a_list_can_make_a_save_delete_only_files_that_are_named_as_ours(tmp_path):
    names = ["notes.txt", "../shard-000-of-001-0123456789abcdef.safetensors"]
    small_store().save(path := tmp_path / "run")
    for name in names:
        (path / name).write_text("mine")
    (path / LOCK).write_text("".join(f"{mark} {' '.join(names)}\n" for mark in ("new", "old", "")))
    small_store().save(path)
    assert [(path / name).read_text() for name in names] == ["mine", "mine"]
