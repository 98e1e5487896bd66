"""`zch.open` reads what a store that loaded the checkpoint would."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from checkpoint_support import delta_paths, shard_paths, small_store, train, varied_store
from random_steps import CHURNING, IDS, random_step

import zch
from zch.checkpoint.reader import open_checkpoint


def assert_reads_as(store, opened, ids=IDS):
    assert (opened.step, dict(opened.tables)) == (store.step, dict(store.tables))
    for missing in ("initial", "zeros"):
        batch = dict.fromkeys(store.tables, ids)
        ours, theirs = (each.lookup(batch, missing=missing) for each in (opened, store))
        assert all(ours[name].tobytes() == theirs[name].numpy().tobytes() for name in batch)
    for name in store.tables:
        assert np.array_equal(opened.contains(name, ids), store.contains(name, ids))
        for buckets in (None, range(1, 401), range(7, 7)):
            ours, theirs = (each.export(name, buckets=buckets) for each in (opened, store))
            assert all(map(np.array_equal, ours, theirs))


@pytest.mark.parametrize("seed", range(3))
def test_a_chain_of_deltas_at_changing_world_sizes(seed, tmp_path):
    random, store = np.random.default_rng(seed), zch.Store(CHURNING, world_size=4, seed=seed)
    for save in range(8):
        for _ in range(random.integers(1, 6)):
            random_step(store, random)
        store.save(tmp_path, delta=True)
        assert_reads_as(store, zch.open(tmp_path))
        if save % 3 == 2:  # The next delta has whole buckets, or files of another world size.
            store = zch.Store.load(tmp_path, world_size=int(random.choice([1, 3, 16])))
    assert len(delta_paths(tmp_path)) == 7


def test_the_released_fixtures():
    fixtures = list((Path(__file__).parent / "fixtures").rglob("manifest.json"))
    assert fixtures
    for manifest in fixtures:
        assert_reads_as(zch.Store.load(manifest.parent), zch.open(manifest.parent))


def test_large_buckets_on_many_threads(tmp_path):
    store, ids = zch.Store([zch.Table("t", 3)]), np.arange(-150_000, 150_000) * 3**20
    store.update({"t": (ids[::2], np.ones((150_000, 3), "f4"))})
    store.save(tmp_path)
    opened, expected = zch.open(tmp_path), store.lookup({"t": ids})["t"]
    with ThreadPoolExecutor(4) as pool:
        for rows in pool.map(opened.lookup, [{"t": ids}] * 4):
            assert np.array_equal(rows["t"], expected)


def test_ids_keep_their_shape(tmp_path):
    small_store().save(tmp_path)
    opened = zch.open(tmp_path)
    for ids, shape in ((7, ()), ([], (0,)), ([[1, 2**64 - 1]], (1, 2))):
        assert opened.lookup({"user": ids})["user"].shape == (*shape, 3)
        assert opened.contains("user", ids).shape == shape
    assert opened.lookup({}) == {}


def test_later_saves_leave_it_as_it_was(tmp_path):
    store = varied_store()
    store.save(tmp_path, keep=1)
    before, opened = zch.Store.load(tmp_path), zch.open(tmp_path)
    train(store, 1).save(tmp_path, keep=1)
    assert [folder.name for folder in tmp_path.iterdir()] == ["000002"]
    assert_reads_as(before, opened)
    assert_reads_as(store, zch.open(tmp_path))


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize(("column", "tensor"), [("ids", 0), ("weights", 2), ("pending", 4)])
def test_damage_is_named_when_its_bucket_is_read(column, tensor, layer, tmp_path):
    (store := small_store(world_size=1)).save(tmp_path)
    train(store, 1).save(tmp_path, delta=True)
    path = [*shard_paths(tmp_path), *delta_paths(tmp_path)[0]][layer]
    with open_checkpoint(tmp_path) as checkpoint:
        last = checkpoint.layout_of(checkpoint.manifest.layers[layer], 0).stops[0, tensor] - 1
    data = bytearray(path.read_bytes())
    data[last] ^= 1
    path.write_bytes(data)

    opened, ids = zch.open(tmp_path), np.arange(-3000, 3000)
    sound = ids[zch.bucket_of(ids, numpy=True) < 700]
    assert np.array_equal(
        opened.lookup({"user": sound})["user"], store.lookup({"user": sound})["user"]
    )
    reads = [lambda: opened.lookup({"user": ids}), lambda: opened.export("user")] * 2
    reads += [lambda: opened.contains("user", ids)] * (column != "weights")
    for read in reads:
        with pytest.raises(zch.CheckpointError, match=f"{path.name} .* 'user' fails .* bucket 7"):
            read()


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"x" + data[1:]])
def test_a_damaged_head_or_size_is_named_at_once(damage, tmp_path):
    small_store().save(tmp_path)
    path = shard_paths(tmp_path)[1]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(zch.CheckpointError, match=f"{path.name} is damaged"):
        zch.open(tmp_path)


def test_bad_calls(tmp_path):
    small_store().save(tmp_path)
    with zch.open(tmp_path) as opened:
        for call, message in [
            (lambda: opened.lookup({"usr": [1]}), "did you mean 'user'"),
            (lambda: opened.lookup({"user": [1.5]}), "Pass integers"),
            (lambda: opened.lookup([1]), "must be a dict"),
            (lambda: opened.lookup({}, missing="none"), "missing"),
            (lambda: opened.export("user", buckets=range(769)), "within 768"),
            (lambda: pickle.dumps(opened), "zch.open in each process"),
            (lambda: zch.open("s3://bucket/run"), "zch-reshard --out"),
        ]:
            with pytest.raises(zch.InvalidInput, match=message):
                call()
    with pytest.raises(zch.InvalidInput, match="is closed"):
        opened.contains("user", [1])
    assert sys.platform != "linux" or str(tmp_path) not in Path("/proc/self/maps").read_text()


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["grpc"] = None
import zch
ids = zch.ids_of(["85123A", 1], numpy=True)
rows = zch.open(sys.argv[1]).lookup({"user": ids})["user"]
print(*ids, zch.bucket_of(ids, numpy=True)[1], rows.shape)
"""


def test_it_needs_no_torch(tmp_path):
    small_store().save(tmp_path)
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, tmp_path], text=True)
    assert printed == "553642613844011859 1 229 (2, 3)\n"


def test_a_star_import_leaves_pythons_open():
    exec("from zch import *", names := {})
    assert "open" not in names and "open" in dir(zch)
