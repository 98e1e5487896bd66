"""Reads and writes follow the bytes, and not the number of tables times shards or deltas."""

from pathlib import Path

import numpy as np
import pytest
from checkpoint_support import shard_paths, varied_store
from memory_files import MemoryFiles

import zch
from zch import limits
from zch.checkpoint.commit import drafting
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.reshard import reshard
from zch.checkpoint.writer import write_shard
from zch.core.records import Size
from zch.core.routing import ALL_BUCKETS, buckets_of_rank

PATH, TABLES = Path("/run"), 40


def fill(store, ids):
    store.update({name: (ids, np.ones((len(ids), 4), np.float32)) for name in store.tables})


def in_memory(directory):
    files = MemoryFiles()
    files.copy_in(directory, PATH)
    return files


@pytest.fixture
def many_tables(tmp_path):
    store = zch.Store([zch.Table(f"t{number}", 4) for number in range(TABLES)])
    fill(store, np.arange(500))
    store.save(tmp_path)
    return in_memory(tmp_path), shard_paths(tmp_path)[0].name


def test_a_reshard_writes_small_files_in_a_few_calls_and_several_to_a_pass(many_tables):
    files, source = many_tables
    manifest = reshard(PATH, 96, files=files)
    assert max(files.calls["write", entry.name] for entry in manifest.shards) <= 2
    assert files.calls["read", source] < TABLES * 96 / 4


def test_shards_that_share_a_file_read_its_head_once(many_tables):
    files, source = many_tables
    with open_checkpoint(PATH, files) as checkpoint:
        for rank in range(24):
            list(checkpoint.chunks(buckets_of_rank(rank, 24)))
    assert files.moved["read", source] < 2.1 * files.size(PATH / source)


def test_a_small_delta_is_read_once_however_many_chunks_the_base_takes(tmp_path, monkeypatch):
    store = zch.Store([zch.Table("t", 4)])
    fill(store, np.arange(50_000))
    for number in range(5):
        store.save(tmp_path, delta=True)
        fill(store, np.arange(number, 60_000, 2000))
    monkeypatch.setattr(limits, "CHUNK_BYTES", 2**17)
    files = in_memory(tmp_path)
    with open_checkpoint(PATH, files) as checkpoint:
        assert len(list(checkpoint.chunks())) > 25
    reads = [count for (_, name), count in files.calls.items() if name.startswith("delta")]
    assert len(reads) == 4 and max(reads) <= 8


@pytest.mark.parametrize(("before", "after"), [(1, 96), (96, 2), (3, 64), (48, 768)])
def test_files_written_together_equal_those_written_alone(tmp_path, before, after):
    varied_store(world_size=1).save(tmp_path / "a")
    files, expected = MemoryFiles(), []
    with open_checkpoint(tmp_path / "a") as source, drafting(PATH, files) as draft:
        for rank, path in enumerate(draft.shard_paths(after)):
            buckets = buckets_of_rank(rank, after)
            sizes, chunks = source.sizes(buckets), source.chunks(buckets)
            write_shard(path, source.state.tables, buckets, sizes, chunks, files=files)
            expected.append(files.contents[path])
    reshard(tmp_path / "a", before, PATH, out_files=files)
    manifest = reshard(PATH, after, files=files)
    assert [files.contents[PATH / entry.name] for entry in manifest.shards] == expected


@pytest.mark.parametrize("sizes", [{}, {"t": Size(99, 0)}, {"t": Size(101, 0)}])
def test_records_that_do_not_fit_their_announced_sizes_are_refused(tmp_path, sizes):
    store = zch.Store([zch.Table("t", 4)])
    fill(store, np.arange(100))
    store.save(tmp_path)
    with open_checkpoint(tmp_path) as source, drafting(tmp_path) as draft:
        (path,) = draft.shard_paths(1)
        with pytest.raises(zch.CheckpointError, match="whole"):
            write_shard(path, store.tables, ALL_BUCKETS, sizes, source.chunks())
