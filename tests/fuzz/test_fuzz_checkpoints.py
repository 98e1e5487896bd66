"""Every reader of a checkpoint, with damaged files: a clear refusal, or a store that works."""

import collections
import math
import random
import shutil

import checkpoint_damage
import numpy as np
import pytest
import torch
from checkpoint_damage import BLIND, SEALED
from fuzz_support import IDS, MOST_BYTES, refusal_of, run_rounds, trained_store

import zch
from zch import limits
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.reshard import reshard, verify

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Full tables reject IDs.

EXTRA = {
    "model": torch.nn.Linear(2, 2).state_dict(),
    "arrays": (np.arange(3), torch.empty(0, 2), torch.ones(2, dtype=torch.bfloat16)),
    "plain": [None, 1, 2**2000, math.inf, b"x", {1}, collections.Counter("ab")],
    "torch": [torch.Size([2]), torch.float32, torch.device("cpu")],
}


@pytest.fixture(scope="module", params=["full", "chain"])
def original(request, tmp_path_factory):
    path, delta = tmp_path_factory.mktemp("fuzz"), request.param == "chain"
    store = trained_store(path if delta else None)
    store.remove("adam", IDS[:1])
    store.save(path, extra=EXTRA, delta=delta)
    return path, store.digest()


def fresh_copy(source, parent):
    shutil.rmtree(parent)
    return shutil.copytree(source, parent / "damaged")


def verified_digest(path):
    with open_checkpoint(path) as checkpoint:
        verify(checkpoint)
        return checkpoint.digest()


def read_mapped(path):
    with zch.open(path) as mapped:
        for name in mapped.tables:
            mapped.lookup({name: IDS})
            mapped.export(name)


def check_works(store):
    if store.step < limits.MAX_CLOCK - 1:
        step = store.step
        tables = store.tables.values()
        store.update({t.name: (IDS, np.ones((IDS.size, t.dim), np.float32)) for t in tables})
        assert store.step == step + 1
    for stats in store.stats().values():
        assert stats.bytes < MOST_BYTES
        assert min(stats.evicted, stats.expired, stats.rejected) >= 0


@pytest.mark.parametrize(
    ("original", "damage"),
    [("full", damage) for damage in BLIND + SEALED]
    + [("chain", damage) for damage in BLIND + SEALED if "extra" not in damage.__name__],
    indirect=["original"],
)
def test_damaged_checkpoints(original, tmp_path, damage):
    source, digest = original

    def play(random):
        path, out, stores = fresh_copy(source, tmp_path), tmp_path / "out", []
        damage(random, path)
        size = random.choice([1, 2, 3])
        corrupt = refusal_of(verified_digest, path)
        resharding = refusal_of(reshard, path, size, out)
        loading = refusal_of(lambda: stores.append(zch.Store.load(path, world_size=size)))
        extra = refusal_of(zch.load_extra, path)
        mapping = refusal_of(read_mapped, path)
        for error in filter(None, (corrupt, resharding, extra, mapping)):
            assert isinstance(error, zch.CheckpointError)
            assert str(path) in str(error)
        if corrupt:
            assert loading and resharding
            assert not (out / "manifest.json").exists()
            return
        assert not mapping
        assert verified_digest(out) == verified_digest(path)
        if damage in BLIND:  # Only a change that means nothing, as to whitespace, may pass.
            assert (verified_digest(path), loading, extra) == (digest, None, None)
        for store in stores:
            with store:
                assert store.digest() == verified_digest(path)
                check_works(store)

    run_rounds(damage.__name__, play)


@pytest.mark.parametrize("damage", SEALED)
def test_repaired_checksums_hold(original, tmp_path, monkeypatch, damage):
    """With damage that changes no value, all must pass. Or no inner check would be reached."""
    monkeypatch.setattr(checkpoint_damage, "mutate_json", lambda _, value: value)
    monkeypatch.setattr(checkpoint_damage, "mutate_bytes", lambda _, data: data)
    monkeypatch.setattr(checkpoint_damage, "mutate_elements", lambda _, data, dtype: data)
    path = fresh_copy(original[0], tmp_path)
    damage(random.Random(0), path)
    assert verified_digest(path) == original[1]
