"""A shard's limit, on every backend. tests/server/operation has the same through real workers."""

import subprocess
import sys

import pytest
import torch

import zch
from zch.engine.tensor import row_pool

LIMIT = 3_000_000
TABLES = [zch.Table("t", 32)]


def grow(store, start):
    store.update({"t": (torch.arange(start, start + 1000), torch.ones(1000, 32))})


def test_the_limit_is_neither_passed_nor_wasted(where, tmp_path):
    store = zch.Store(TABLES, max_memory=LIMIT, **where)
    with pytest.raises(zch.OutOfMemory, match="3,000,000 that --max-memory"):
        for start in range(0, 100_000, 1000):
            grow(store, start)
    stats = store.stats()["t"]
    counted = stats.bytes if where["device"] == "cpu" else stats.rows * 4 * 33
    if where == {"backend": "native", "device": "cuda:0"}:
        counted += stats.rows * 17  # Its map, and the slots' IDs.
    assert 0.9 * LIMIT < counted <= LIMIT
    assert stats.rows == start

    grow(store, 0)
    store.remove("t", range(1000))
    grow(store, start)
    store.save(tmp_path)
    digest = store.digest()
    with pytest.raises(zch.OutOfMemory, match="old rows too"):
        store.restore(tmp_path)
    assert store.digest() == digest


def test_a_failed_allocation_loses_nothing(where, monkeypatch):
    if where["backend"] == "native":
        pytest.skip("it has no pool")
    store, twin = zch.Store(TABLES, **where), zch.Store(TABLES, **where)
    grow(store, 0)
    with monkeypatch.context() as patch:
        patch.setattr(
            row_pool.RowPool, "_grow", lambda pool, _: torch.empty(2**60, device=pool.device)
        )
        with pytest.raises(zch.OutOfMemory):
            grow(store, 1000)
    grow(store, 1000)
    grow(twin, 0)
    grow(twin, 1000)
    assert store.digest() == twin.digest()


SQUEEZED = """
import resource, sys, torch, zch
torch.set_num_threads(1)
optimizer = zch.optim.Adam() if sys.argv[1] == "torch" else zch.optim.Adagrad()
store = zch.Store([zch.Table("t", 512, optimizer=optimizer)], backend=sys.argv[1])
step = {"t": (torch.arange(4000), torch.ones(4000, 512))}
store.update(step)
for spare in range(4, 400, 8):
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare * 2**20, resource.RLIM_INFINITY))
    try:
        store.update(step)
        break
    except zch.OutOfMemory:
        print("refused")
print(store.step)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("backend", ["torch", "fbgemm"])
def test_a_step_is_refused_or_whole_however_little_memory_is_left(backend):
    if backend == "fbgemm":
        pytest.importorskip("fbgemm_gpu")
    command = [sys.executable, "-P", "-c", SQUEEZED, backend]
    *refusals, step = subprocess.check_output(command, text=True).split()
    assert (set(refusals), step) == ({"refused"}, "2")
