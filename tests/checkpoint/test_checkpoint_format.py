"""The files are what docs/formats.md says, and those of version 1 stay readable."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from checkpoint_support import manifest_of, shard_paths, varied_store

import zch

# Users hold checkpoints like this one: never write it again.
V1 = Path(__file__).parent / "fixtures" / "v1"
V1_DIGEST = "b6617e1956dd5e18d6203c2a1cb689fc77a28f5d8c3ad05419dc3c451e49d009"
V1_DELTAS = V1.with_name("v1-deltas")
V1_DELTAS_DIGEST = "6003a807ad69c13fd509da60be76912875cff5e0e9e47b7fcb8fb1530a1a0135"


@pytest.mark.parametrize("world_size", [1, 16])
def test_the_stock_library_slices_out_any_bucket(tmp_path, world_size):
    store = varied_store(world_size)
    store.save(tmp_path)
    share = 768 // world_size
    for rank, path in enumerate(shard_paths(tmp_path)):
        with safetensors.safe_open(path, "np") as file:
            assert file.metadata() == {"buckets": f"{rank * share}:{(rank + 1) * share}"}
            for key, whole in safetensors.numpy.load_file(path).items():
                assert np.array_equal(file.get_slice(key)[:1], whole[:1])
            ends = file.get_tensor("rowwise/buckets")[:, 0]
            line = 1 + np.diff(ends).argmax()
            rows, bucket = slice(int(ends[line - 1]), int(ends[line])), rank * share + int(line)
            ids, weights = store.export("rowwise", buckets=range(bucket, bucket + 1))
            assert np.array_equal(file.get_slice("rowwise/ids")[rows], ids)
            assert np.array_equal(file.get_slice("rowwise/weights")[rows], weights)


def test_tensors_without_elements_are_left_out(tmp_path):
    varied_store(1).save(tmp_path, extra={"w": torch.ones(2)})
    tensors = safetensors.numpy.load_file(shard_paths(tmp_path)[0])

    def columns(table):
        return {k.split("/")[1]: v.shape[1:] for k, v in tensors.items() if k.startswith(table)}

    record = {"buckets": (10,), "ids": (), "usage": (3,)}
    assert columns("adam/") == {**record, "weights": (3,), "state": (6,), "pending": (4,)}
    assert columns("sgd/") == {**record, "weights": (1,)}
    assert columns("only pending/") == {"buckets": (10,), "pending": (4,)}
    assert columns("empty/") == {}
    extra = safetensors.numpy.load_file(tmp_path / manifest_of(tmp_path)["extra"]["name"])
    assert set(extra) == {"0", "structure"}


@pytest.mark.parametrize("world_size", [None, 3])
def test_version_2_loads(world_size):
    store = zch.Store.load(V1.with_name("v2"), world_size=world_size)
    assert store.digest() == "67ea300b9ed6a1afefbbdee84a1e14b0ab45de88a72d3cd0a8510a67fe81028d"
    assert store.lookup({"narrow": [0]})["narrow"].tolist() == [[0.5, -2, 0.10009765625]]


@pytest.mark.parametrize("world_size", [None, 3])
def test_version_1_loads(world_size):
    store = zch.Store.load(V1, world_size=world_size)
    assert (store.step, store.seed, store.digest()) == (3, 11, V1_DIGEST)
    ids, weights = store.export("item")
    assert ids.tolist() == [-(2**63), -1, 0, 2**63 - 1]
    assert weights.tolist() == [[0.5, 1.0], [1.5, 2.0], [2.5, 3.0], [3.5, 4.0]]
    assert store.stats()["item"].max_rows == 9984
    assert store.lookup({"user": [7]})["user"].tolist() == [
        [-0.1544378101825714, 0.12356362491846085]
    ]
    assert (store.stats()["user"].rows, store.stats()["user"].pending) == (1, 1)
    extra = zch.load_extra(V1)
    assert extra.pop("bias").tolist() == [1.5, -2.0]
    assert extra == {"best": float("inf"), 0: (0.9, "adam", None)}


def test_version_1_trains_on_with_its_optimizer_state_and_pending_counts():
    store = zch.Store.load(V1, world_size=4)
    row = torch.nn.Parameter(torch.zeros(1, 2))
    reference = torch.optim.Adam([row], lr=0.1)
    # The fixture's first step set "item", and its other two gave ID 7 these gradients.
    reference.state[row] = {"step": torch.tensor(1.0)}
    reference.state[row].update(exp_avg=torch.zeros(1, 2), exp_avg_sq=torch.zeros(1, 2))
    for gradient in ([2.0, -4.0], [1.0, 0.5], [-3.0, 1.0]):
        row.grad = torch.tensor([gradient])
        reference.step()
    store.update({"user": ([7, 8], torch.tensor([[-3.0, 1.0], [1.0, 1.0]]))})
    torch.testing.assert_close(store.lookup({"user": [7]})["user"], row.detach())
    assert store.contains("user", [8]).item()


@pytest.mark.parametrize("world_size", [None, 3])
def test_version_1_with_deltas_loads_and_takes_another(tmp_path, world_size):
    """Its deltas hold a removal, a new value, a pending count and a whole bucket."""
    store = zch.Store.load(shutil.copytree(V1_DELTAS, tmp_path / "c"), world_size=world_size)
    assert (store.step, store.world_size, store.digest()) == (5, world_size or 2, V1_DELTAS_DIGEST)
    ids, weights = store.export("item")
    assert (ids.tolist(), weights.tolist()) == ([-3, -2, 0], [[1, 1], [2, 3], [1, 1]])
    assert store.stats()["item"].pending == 1
    store.save(tmp_path / "c", delta=True)
    assert len(manifest_of(tmp_path / "c")["deltas"]) == 3


def test_version_1_is_written_as_before(tmp_path):
    zch.Store.load(V1).save(tmp_path)
    for ours, theirs in zip(shard_paths(tmp_path), shard_paths(V1), strict=True):
        assert ours.read_bytes() == theirs.read_bytes()
