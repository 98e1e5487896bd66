"""Whole runs with IDs on a GPU give the hashes that the first release computed on a CPU."""

import json
import math
import pickle
from pathlib import Path

import pytest
import torch
from golden_runs import RUNS, TABLES, hash_of
from gpu_support import GPU, NATIVE, bits, on_both

import zch

pytestmark = pytest.mark.cuda
GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "digests.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_on_the_native_engine(name):
    assert hash_of(name, zch.Store(TABLES, seed=11, world_size=2, **NATIVE), GPU) == GOLDEN[name]


@pytest.mark.parametrize("name", ["steps", "accumulated", "partly frozen"])
def test_with_rows_on_the_host(name):
    assert hash_of(name, zch.Store(TABLES, seed=11, world_size=3), GPU) == GOLDEN[name]


def test_the_torch_backend_agrees_to_rounding():
    exports = []
    for where, device in (({}, "cpu"), ({"device": "cuda:0", "backend": "torch"}, GPU)):
        store = zch.Store(TABLES, world_size=2, **where)
        hash_of("collection", store, device)
        exports.append(store.export("bias"))
    torch.testing.assert_close(*exports)


def nothing(module):
    pass


def zero_the_data(module):
    for anchor in module.parameters():
        anchor.grad.data.zero_()


@pytest.mark.parametrize("when", ["between passes", "before the dense step", "before the step"])
@pytest.mark.parametrize(
    "drop",
    [nothing, torch.nn.Module.zero_grad, lambda m: m.zero_grad(set_to_none=False), zero_the_data],
)
@pytest.mark.parametrize("anchors_on", ["cpu", "the device"])
def test_dropped_gradients_are_seen_as_on_a_cpu(drop, when, anchors_on, monkeypatch):
    # Anchors on the host miss `zero_the_data` while CUDA is in use, which the CPU's run must not.
    monkeypatch.setattr("zch.nn.anchors.cuda_in_use", lambda: anchors_on == "cpu")
    digests = set()
    for store, device in on_both([zch.Table("a", 4), zch.Table("b", 4)]):
        model = torch.nn.ModuleList(zch.Embedding(store, name) for name in "ab")
        model.to("cpu" if anchors_on == "cpu" else device)
        dense = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)
        sparse, ids = zch.StoreOptimizer(store), torch.arange(6, device=device)
        for step in range(3):
            actions = {
                "": lambda: sum(part(ids + step).sum() for part in model).backward(),  # noqa: B023
                "between passes": lambda: sum(part(ids).sum() for part in model).backward(),  # noqa: B023
                "before the dense step": lambda: (dense.step(), dense.zero_grad(False)),  # noqa: B023
                "before the step": sparse.step,
            }
            for moment, action in actions.items():
                if moment == when and step == 1:
                    drop(model[0])
                action()
        digests.add(store.digest())
    assert len(digests) == 1


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("anchors_on", ["cpu", GPU])
def test_a_grad_scaler_skips_just_the_steps_that_overflow(unscale_first, anchors_on):
    store = zch.Store(
        [zch.Table("t", 4, optimizer=zch.optim.SGD(1.0), init=zch.init.Zeros())], **NATIVE
    )
    module, sparse = zch.Embedding(store, "t").to(anchors_on), zch.StoreOptimizer(store)
    scaler, ids = torch.amp.GradScaler("cuda", 1024.0), torch.arange(8, device=GPU)
    for factor in (1, math.inf, 1, math.nan, 1):
        scaler.scale(module(ids).sum() * factor).backward()
        (anchor,) = module.parameters()
        assert bool(anchor.grad.isfinite()) == (factor == 1)
        if unscale_first:
            scaler.unscale_(sparse)
        scaler.step(sparse)
        scaler.update()
    assert (store.step, scaler.get_scale()) == (3, 256)
    assert store.export("t")[1].equal(torch.full((8, 4), -3.0))


def test_inference_mode_and_autocast_change_nothing():
    store, ids = zch.Store([zch.Table("t", 4)], **NATIVE), torch.arange(8, device=GPU)
    module = zch.Embedding(store, "t").to(GPU)
    with torch.inference_mode():
        store.update({"t": (ids, torch.ones(8, 4, device=GPU))})
        inferred = module(ids + 4)
    with torch.autocast("cuda", torch.float16):
        assert bits(module(ids + 4)) == bits(inferred)


def test_the_count_of_unknown_ids_survives_a_pickle_and_a_load():
    module, ids = zch.ManagedCollisionHash(100).eval(), torch.arange(5, device=GPU)
    module(ids)
    copy = pickle.loads(pickle.dumps(module))
    module(ids)
    module.load_state_dict(copy.state_dict())
    assert (module.unknown, copy.unknown) == (10, 5)
    module(ids)
    module.unknown = 0
    assert module.unknown == 0
