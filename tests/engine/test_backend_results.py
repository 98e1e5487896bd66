"""Every backend trains, evicts, checkpoints and reshards like the native one."""

import copy

import pytest
import torch
from backend_runs import FUSED, counts, run, tables_for

import zch
from zch.checkpoint.reshard import reshard
from zch.engine.tensor import sizes


def test_it_agrees_with_the_native_backend(where):
    store, native = zch.Store(tables_for(where), **where), zch.Store(tables_for(where))
    torch.testing.assert_close(run(store, range(5), where["device"]), run(native, range(5)))
    assert counts(store) == counts(native)
    stats = store.stats()
    assert min(stats["lru"].evicted, stats["ttl"].expired, stats["full"].rejected) > 0
    assert {table.backend for table in stats.values()} == {where["backend"]}
    unknown = {"rowwise": [0, 10**9]}
    assert [row.any() for row in store.lookup(unknown, missing="zeros")["rowwise"]] == [True, False]


def test_the_bits_follow_neither_world_size_nor_segments_nor_slices(where, monkeypatch):
    outcomes = []
    for world_size, segment_bytes in ((1, 2**31), (3, 2**31), (16, 2**31), (1, 100_000)):
        monkeypatch.setattr(sizes, "SEGMENT_BYTES", segment_bytes)
        monkeypatch.setattr(sizes, "SLICE_BYTES", segment_bytes // 2)
        store = zch.Store(tables_for(where), world_size=world_size, **where)
        rows = run(store, range(4), where["device"])
        outcomes.append((store.digest(), [part.numpy().tobytes() for part in rows.values()]))
    assert all(outcome == outcomes[0] for outcome in outcomes)


def test_a_resharded_run_equals_an_unbroken_one(where, tmp_path):
    store = zch.Store(tables_for(where), world_size=2, **where)
    run(store, range(2))
    store.save(tmp_path)
    reshard(tmp_path, 3)
    resumed, twin = zch.Store.load(tmp_path, **where), copy.deepcopy(store)
    run(store, [7])
    store.restore(tmp_path)
    for each in (store, resumed, twin):
        run(each, range(2, 4))
    assert store.digest() == resumed.digest() == twin.digest()


@pytest.mark.parametrize("other", ["native", "torch", "fbgemm"])
def test_its_checkpoint_opens_in_another_backend(where, other, tmp_path):
    if other == "fbgemm":
        pytest.importorskip("fbgemm_gpu")
    store = zch.Store(FUSED, **where)
    run(store, range(2))
    store.assign("rowwise", [5], [[-0.0, 1e-45, *range(6)]])
    store.save(tmp_path)
    opened = zch.Store.load(tmp_path, world_size=2, backend=other)
    assert opened.digest() == store.digest()
    torch.testing.assert_close(run(opened, [2]), run(store, [2]))


def test_workers_give_the_bits_of_an_embedded_store(where, start_workers, request):
    if "unpooled" in request.node.name:
        pytest.skip("the mode is set in this process only")
    flags = [f"--{name}={value}" for name, value in where.items()]
    embedded = zch.Store(tables_for(where), **where)
    with zch.connect(start_workers(2, flags=flags).addresses, tables_for(where)) as store:
        rows = [run(each, range(3), where["device"]) for each in (store, embedded)]
        torch.testing.assert_close(*rows, rtol=0, atol=0)
        assert store.digest() == embedded.digest()
        assert store.stats()["lru"].backend == where["backend"]


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone),
    ],
)
def test_the_callers_mode_changes_nothing(where, mode):
    plain, moded = zch.Store(FUSED, **where), zch.Store(FUSED, **where)
    run(plain, range(2))
    with mode():
        run(moded, [0])
    run(moded, [1])
    assert moded.digest() == plain.digest()


def test_flushed_denormals_change_nothing(where, request):
    if request.config.getoption("emulate_gpu") and where["backend"] == "torch":
        pytest.skip("the emulator's tensor operations run on the CPU, which then flushes")
    plain, flushed = zch.Store(FUSED, **where), zch.Store(FUSED, **where)
    step = {"rowwise": ([1], torch.full((1, 8), 1e-20))}
    plain.update(step)
    torch.set_flush_denormal(True)
    try:
        flushed.update(step)
        assert (torch.tensor(1e-20) ** 2).item() == 0  # The caller's mode is back.
    finally:
        torch.set_flush_denormal(False)
    assert flushed.digest() == plain.digest()


def test_empty_calls(where):
    store = zch.Store(FUSED, world_size=2, **where)
    store.update({"rowwise": ([], torch.empty(0, 8))})
    assert store.lookup({"rowwise": []})["rowwise"].shape == (0, 8)
    assert store.export("rowwise")[1].shape == (0, 8)
