"""Resharding moves bytes between files, changes none, and streams."""

import subprocess
import sys

import pytest
import torch
from checkpoint_support import (
    COMMANDS,
    EXTRA,
    contents,
    digest_at,
    litter,
    output_of,
    refusal_of,
    shard_paths,
    small_store,
    varied_store,
)

import zch

# A child's peak starts at its parent's, so the parent must be a small process.
PEAK_OF = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def shard_bytes(path):
    return [file.read_bytes() for file in shard_paths(path)]


def test_there_and_back_gives_the_bytes_of_a_direct_save(tmp_path):
    path = tmp_path / "ckpt"
    varied_store(4).save(path, extra=EXTRA)
    varied_store(16).save(tmp_path / "direct")
    expected = {4: shard_bytes(path), 16: shard_bytes(tmp_path / "direct")}
    for world_size in (16, 768, 4):
        printed = output_of("zch-reshard", path, "--to-world-size", world_size)
        assert printed == f"{path}: world size {world_size}, step 5\n"
        assert len(shard_paths(path)) == world_size
        assert not litter(path)
        if world_size in expected:
            assert shard_bytes(path) == expected[world_size]
    assert zch.load_extra(path) == EXTRA


def test_out_leaves_the_source_alone(tmp_path):
    source, out = tmp_path / "source", tmp_path / "new" / "out"
    varied_store(4).save(source, extra=EXTRA)
    varied_store(3).save(tmp_path / "direct")
    before = contents(source)
    output_of("zch-reshard", source, "--to-world-size", 3, "--out", out)
    assert contents(source) == before
    assert shard_bytes(out) == shard_bytes(tmp_path / "direct")
    assert zch.load_extra(out) == EXTRA


def test_out_may_be_another_name_for_the_source(tmp_path):
    store, path = small_store(), tmp_path / "ckpt"
    store.save(path, extra=EXTRA)
    (tmp_path / "link").symlink_to(path)
    output_of("zch-reshard", path, "--to-world-size", 3, "--out", tmp_path / "link")
    assert (len(shard_paths(path)), litter(path)) == (3, set())
    assert (digest_at(path), zch.load_extra(path)) == (store.digest(), EXTRA)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([".", "--to-world-size", 10], "use 8 or 12"),
        (["absent", "--to-world-size", 4, "--out", "out"], "there is no directory absent"),
        ([".", "--to-world-size", 4, "--out", ""], "must name a directory"),
        ([".", "--to-world-size", 4, "--out", "hdfs://bucket/ckpt"], "URL"),
        ([".", "--to-world-size", 4, "--out", "manifest.json"], "cannot write manifest.json"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, arguments, advice):
    small_store().save(tmp_path)
    before = contents(tmp_path)
    assert advice in refusal_of("zch-reshard", *arguments, cwd=tmp_path)
    assert contents(tmp_path) == before


def test_memory_stays_under_300_mb_for_a_larger_file(tmp_path):
    with zch.Store([zch.Table("wide", 4096)]) as store:
        for ids in torch.arange(20_000).chunk(10):
            store.assign("wide", ids, torch.ones(len(ids), 4096))
        store.save(tmp_path)
    try:
        assert shard_paths(tmp_path)[0].stat().st_size > 300 * 2**20
        command = [COMMANDS / "zch-reshard", tmp_path, "--to-world-size", "2"]
        peak = int(subprocess.check_output([sys.executable, "-c", PEAK_OF, *command]))
        assert peak * (1 if sys.platform == "darwin" else 1024) < 300e6
        assert len(shard_paths(tmp_path)) == 2
    finally:
        for file in tmp_path.iterdir():  # pytest keeps the directories of its last runs.
            file.unlink()
