"""Damage to any file of a chain is an error that names the file."""

import shutil

import numpy as np
import pytest
from checkpoint_support import contents, delta_paths, refusal_of, shard_paths

import zch


@pytest.fixture
def store(tmp_path):
    """Every layer has the same IDs, so the files have one size, and the last hides the others."""
    store = zch.Store([zch.Table("t", 4, optimizer=zch.optim.SGD())], world_size=2)
    for value in range(3):
        store.assign("t", np.arange(100), np.full((100, 4), value, np.float32))
        store.save(tmp_path, delta=True)
    return store


def missing(path):
    (file := delta_paths(path)[0][1]).unlink()
    return file


def cut_short(path):
    (file := delta_paths(path)[1][0]).write_bytes(file.read_bytes()[:-4])
    return file


def flipped(file):
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    return file


def flipped_in_a_delta(path):
    return flipped(delta_paths(path)[0][0])


def flipped_in_the_base(path):
    return flipped(shard_paths(path)[1])


def swapped(path):
    (first, _), (second, _) = delta_paths(path)
    data = first.read_bytes()
    shutil.copyfile(second, first)
    second.write_bytes(data)
    return first


@pytest.mark.parametrize(
    "damage", [missing, cut_short, flipped_in_a_delta, flipped_in_the_base, swapped]
)
def test_every_reader_names_the_file(tmp_path, store, damage):
    name, digest = damage(tmp_path).name, store.digest()
    before = contents(tmp_path)
    for read in (zch.Store.load, store.restore):
        with pytest.raises(zch.CheckpointError, match=name):
            read(tmp_path)
    assert name in refusal_of("zch", "verify", tmp_path)
    assert name in refusal_of("zch", "inspect", tmp_path)
    assert name in refusal_of("zch-reshard", tmp_path, "--to-world-size=3")
    assert (store.digest(), contents(tmp_path)) == (digest, before)


@pytest.mark.parametrize("damage", [missing, cut_short])
def test_no_delta_is_added_to_a_chain_that_is_seen_to_be_broken(tmp_path, store, damage):
    name = damage(tmp_path).name
    with pytest.raises(zch.CheckpointError, match=f"{name}.*save without delta=True"):
        store.save(tmp_path, delta=True)
    store.save(tmp_path)
    assert zch.Store.load(tmp_path).digest() == store.digest()
