"""With spill="host" the GPU caches rows of pinned memory, and gives the CPU's bits."""

import dataclasses

import numpy as np
import pytest
import torch
from gpu_support import GPU, NATIVE
from spill_support import LIMIT, ROWS, TABLES, WITH_CUSTOM, fill, train

import zch

pytestmark = pytest.mark.cuda

SPILLING = {**NATIVE, "max_memory": LIMIT, "spill": "host"}


def test_a_run_through_saves_compaction_and_an_alter(tmp_path):
    ours, plain = stores = fill(zch.Store(WITH_CUSTOM, **SPILLING)), fill(zch.Store(WITH_CUSTOM))
    assert train(ours, range(10)) == train(plain, range(10))
    stats = ours.stats()
    assert 0 < stats["large"].hit_rate < 0.9 and stats["large"].spilled_bytes > 9 * LIMIT
    ours.save(tmp_path)
    loaded = zch.Store.load(tmp_path, world_size=2, **SPILLING)
    assert loaded.digest() == plain.digest()
    for store in stores:
        store.remove("large", np.arange(100, 7000))
        train(store, [10])
        store.alter(dataclasses.replace(TABLES[0], dtype="bfloat16"))
    assert train(ours, range(11, 14)) == train(plain, range(11, 14))
    ids = torch.arange(-5, ROWS, 11)
    assert (
        ours.lookup({"large": ids.to(GPU)})["large"]
        .cpu()
        .equal(plain.lookup({"large": ids})["large"])
    )
    assert ours.digest() == plain.digest()


def test_hot_rows_win_their_frames():
    store, hot = fill(zch.Store(TABLES, **SPILLING)), np.arange(5000, 5100)
    for _ in range(4):
        before = store.stats()["large"]
        store.update({"large": (hot, np.ones((100, 200), np.float32))})
    assert store.stats()["large"].cache_hits - before.cache_hits >= 90


@pytest.mark.emulated
def test_the_gpu_holds_no_more_than_the_limit_and_lookups_do_not_wait():
    from emulator.device import counts, memory

    zch.Store(TABLES, **SPILLING)  # The checks at first use have their own memory.
    before = memory.used
    store = fill(zch.Store(TABLES, **SPILLING))
    train(store, range(3))
    assert LIMIT / 3 < memory.used - before <= LIMIT
    ids = torch.arange(0, ROWS, 50).to(GPU)
    waits = counts["waits"]
    store.lookup({"large": ids})
    assert counts["waits"] == waits


@pytest.mark.emulated
def test_a_host_that_cannot_pin_more_refuses_the_step(monkeypatch):
    from zch.engine.cuda import driver

    store, full = zch.Store(TABLES, **SPILLING), driver._driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with monkeypatch.context() as patch:
        patch.setattr(driver._driver(), "cuMemHostAlloc", lambda *_: (full, 0))
        with pytest.raises(zch.OutOfMemory):
            fill(store)
    assert fill(store).digest() == fill(zch.Store(TABLES)).digest()


def test_a_worker(start_workers):
    flags = ["--device=cuda:0", "--backend=native", f"--max-memory={LIMIT}", "--spill=host"]
    plain = fill(zch.Store(TABLES))
    with zch.connect(start_workers(1, flags).addresses, TABLES) as store:
        assert train(fill(store), range(4)) == train(plain, range(4))
        assert store.digest() == plain.digest() and store.stats()["large"].cache_misses


def test_a_gpu_does_not_spill_to_a_directory(tmp_path):
    with pytest.raises(zch.InvalidInput, match='spill to "host"'):
        zch.Store(TABLES, **NATIVE, max_memory=LIMIT, spill=tmp_path)
