"""Checkpoints do everything through `Files`, so they work with no disk."""

import pytest
from checkpoint_support import EXTRA, delta_paths, shard_paths, train, varied_store
from memory_files import MemoryFiles

import zch
from zch.checkpoint import commit
from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import MANIFEST, Layer, Manifest
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.reshard import reshard, verify
from zch.checkpoint.writer import write_shard
from zch.core.digest import digest_chunks, store_digest
from zch.core.records import Size
from zch.core.routing import ALL_BUCKETS, buckets_of_rank


@pytest.fixture
def path(tmp_path):
    """A name that a call which went past `Files` would fail to find, or would create."""
    yield tmp_path / "nowhere" / "run"
    assert not (tmp_path / "nowhere").exists()


def save(source, path, files):
    """Writes the newest layer of a local checkpoint again."""
    with open_checkpoint(source) as local, commit.drafting(path, files) as draft:
        deltas, size, entries = local.manifest.deltas[-1:], local.manifest.world_size, []
        parent = draft.current() if deltas else None
        checksum = deltas[0].parent if deltas else None
        for rank, file in enumerate(draft.shard_paths(size, delta=bool(deltas))):
            buckets, sizes = buckets_of_rank(rank, size), {}
            chunks = list(local.changes(deltas, buckets) if deltas else local.chunks(buckets))
            for chunk in chunks:
                rows, pending = sizes.get(chunk.table, (0, 0))
                sizes[chunk.table] = Size(rows + len(chunk.ids), pending + len(chunk.pending))
            tables = local.state.tables
            entries.append(write_shard(file, tables, buckets, sizes, chunks, checksum, files))
        if parent:
            layers = *parent.deltas, Layer(tuple(entries), checksum)
            draft.publish(Manifest(local.state, parent.shards, None, layers))
        else:
            draft.publish(Manifest(local.state, tuple(entries)))
    return [files.contents[path / entry.name] for entry in entries]


def loaded_digest(path, files):
    with open_checkpoint(path, files) as checkpoint:
        verify(checkpoint)
        parts = digest_chunks(checkpoint.chunks(), checkpoint.state, ALL_BUCKETS)
        return store_digest(checkpoint.state, parts)


def bytes_in(paths):
    return [path.read_bytes() for path in paths]


def test_save_delta_load_and_reshard(tmp_path, path):
    store, files, local = varied_store(world_size=1), MemoryFiles(), tmp_path / "local"
    store.save(local)
    assert save(local, path, files) == bytes_in(shard_paths(local))
    assert loaded_digest(path, files) == store.digest()

    train(store, 2).save(local, delta=True)
    assert save(local, path, files) == bytes_in(delta_paths(local)[0])
    assert loaded_digest(path, files) == store.digest()

    manifest = reshard(path, 6, files=files)
    reshard(local, 6)
    assert [files.contents[path / e.name] for e in manifest.shards] == bytes_in(shard_paths(local))
    assert set(files.names(path)) == {MANIFEST, *manifest.file_names}


def test_a_reshard_from_one_storage_to_another_and_back(tmp_path):
    store, files = varied_store(), MemoryFiles()
    store.save(tmp_path, extra=EXTRA)
    reshard(tmp_path, 3, tmp_path, out_files=files)  # The same name is another directory there.
    reshard(tmp_path, 2, tmp_path / "back", files=files, out_files=LOCAL)
    assert zch.Store.load(tmp_path / "back").digest() == store.digest()
    assert zch.load_extra(tmp_path / "back") == EXTRA


def test_readers_and_writers_exclude_each_other(tmp_path, path, monkeypatch):
    monkeypatch.setattr(commit, "_LOCK_WAIT_SECONDS", 0.1)
    files = MemoryFiles()
    varied_store().save(tmp_path / "local")
    files.copy_in(tmp_path / "local", path)
    with commit.drafting(path, files), pytest.raises(zch.CheckpointError, match="another save"):
        reshard(path, 2, files=files)
    with open_checkpoint(path, files) as opened:
        reshard(path, 2, files=files)
        verify(opened)
