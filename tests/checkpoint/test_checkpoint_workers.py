"""A worker reads its own buckets and no others."""

import subprocess

import pytest
import safetensors.numpy
from checkpoint_support import COMMANDS, EXTRA, digest_at, shard_paths, train, varied_store

import zch


def first_line_of_worker(rank, world_size, path):
    flags = [f"--rank={rank}", f"--world-size={world_size}", "--port=0", f"--checkpoint={path}"]
    with subprocess.Popen(
        [COMMANDS / "zch-server", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as worker:
        try:
            return worker.stdout.readline()
        finally:
            worker.kill()


def test_workers_of_another_world_size_resume_save_and_restore(tmp_path, start_workers):
    store = varied_store(4)
    store.save(tmp_path / "first")
    with zch.connect(start_workers(3, checkpoint=tmp_path / "first").addresses) as remote:
        train(remote, 2).save(tmp_path / "second")
        remote.restore(tmp_path / "first")
        assert remote.digest() == store.digest()
    assert digest_at(tmp_path / "second") == train(store, 2).digest()


def test_other_files_may_be_absent(tmp_path):
    varied_store(4).save(tmp_path, extra=EXTRA)
    first, second, *others = shard_paths(tmp_path)
    for file in (first, *others, *tmp_path.glob("extra-*")):
        file.unlink()
    assert second.exists()
    assert "is serving" in first_line_of_worker(2, 8, tmp_path)
    assert f"{first} is missing" in first_line_of_worker(1, 8, tmp_path)


def test_other_buckets_of_its_file_may_be_damaged(tmp_path, start_workers):
    varied_store(1).save(tmp_path)
    (path,) = shard_paths(tmp_path)
    last_row = safetensors.numpy.load_file(path)["rowwise/weights"][-1].tobytes()
    path.write_bytes(path.read_bytes().replace(last_row, bytes(len(last_row))))
    assert "is serving" in first_line_of_worker(0, 2, tmp_path)
    with pytest.raises(zch.Unavailable, match=rf"worker 1 .*{path.name}.* 'rowwise' .* bucket 76"):
        start_workers(2, checkpoint=tmp_path)
