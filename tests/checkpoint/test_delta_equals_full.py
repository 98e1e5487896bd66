"""A base and its deltas are what a full save would have been."""

import numpy as np
import pytest
import safetensors.numpy
from checkpoint_support import delta_paths, digest_at, litter, manifest_of, output_of
from random_steps import CHURNING, CROWDED, assert_folds_to_a_full_save, random_step

import zch
from zch import limits
from zch.checkpoint.reader import open_checkpoint

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # A full save in a delta's place.


def tensors_of_last_delta(path):
    (file,) = delta_paths(path)[-1]
    return safetensors.numpy.load_file(file)


@pytest.mark.parametrize("seed", range(4))
def test_through_reloads_at_other_world_sizes_and_added_tables(tmp_path, monkeypatch, seed):
    if seed == 0:  # So that a crowded bucket takes several chunks.
        monkeypatch.setattr(limits, "CHUNK_BYTES", 2**15)
    random, path = np.random.default_rng(seed), tmp_path / "chain"
    store = zch.Store(CHURNING, world_size=2, seed=seed)
    for number in range(6):
        for _ in range(random.choice([0, 1, 3, 8])):
            random_step(store, random, own_clock=seed % 2)
        store.save(path, delta=True)
        assert len(delta_paths(path)) == number
        with open_checkpoint(path) as checkpoint:
            assert checkpoint.digest() == store.digest()
        if random.random() < 0.5:
            added = [zch.Table(f"added {number}", 2, ttl=3)]
            store = zch.Store.load(path, world_size=int(random.choice([1, 3, 4])), tables=added)
    store.save(path, delta=True)
    assert_folds_to_a_full_save(store, path, tmp_path)
    assert not litter(path)


def test_served_with_the_commands(tmp_path, start_workers):
    random, path = np.random.default_rng(0), tmp_path / "chain"
    zch.Store(CHURNING, world_size=3).save(path)
    with zch.connect(start_workers(2, checkpoint=path).addresses) as store:
        for number in range(4):
            for _ in range(4):
                random_step(store, random)
            store.save(path, delta=True)
            if number == 1:
                store.restore(path, tables=[zch.Table("added", 1)])
        assert [len(delta) for delta in delta_paths(path)] == [2] * 4
        assert_folds_to_a_full_save(store, path, tmp_path)
        assert store.digest() in output_of("zch", "verify", path)
        assert store.digest() in output_of("zch", "inspect", path, "--json")
        output_of("zch-reshard", path, "--to-world-size=4")
        assert (delta_paths(path), litter(path)) == ([], set())
        random_step(store, random)
        store.save(path, delta=True)  # Folding keeps the history.
        assert (len(delta_paths(path)), digest_at(path)) == (1, store.digest())


def test_a_delta_holds_just_the_changes_and_names_its_parent(tmp_path):
    store = zch.Store([zch.Table("t", 2), zch.Table("idle", 2)])
    for name in store.tables:
        store.assign(name, np.arange(1000), np.ones((1000, 2), np.float32))
    store.save(tmp_path)
    parent = manifest_of(tmp_path)["checksum"]
    store.remove("t", [5, 6, 5000])
    store.assign("t", [6], np.zeros((1, 2), np.float32))
    store.save(tmp_path, delta=True)
    tensors = tensors_of_last_delta(tmp_path)
    assert {key.partition("/")[0] for key in tensors} == {"t"}
    assert (tensors["t/ids"].tolist(), tensors["t/pending"].tolist()) == ([6], [[5, 0, 0, 0]])
    assert manifest_of(tmp_path)["deltas"][0]["parent"] == parent
    with safetensors.safe_open(delta_paths(tmp_path)[0][0], "np") as file:
        assert file.metadata() == {"buckets": "0:768", "parent": parent}


@pytest.mark.parametrize("left", [0, 10])
def test_a_bucket_with_too_many_removals_comes_whole(tmp_path, left):
    store, path = zch.Store([zch.Table("t", 2)]), tmp_path / "chain"
    store.assign("t", CROWDED, np.ones((CROWDED.size, 2), np.float32))
    store.save(path)
    crowd = CROWDED[np.asarray(zch.bucket_of(CROWDED)) == 400]
    store.remove("t", crowd[left:])
    store.save(path, delta=True)
    tensors = tensors_of_last_delta(path)
    assert np.flatnonzero(tensors["t/buckets"][:, 10]).tolist() == [400]
    assert list(tensors.get("t/ids", [])) == crowd[:left].tolist()
    assert "t/pending" not in tensors
    assert_folds_to_a_full_save(store, path, tmp_path)
