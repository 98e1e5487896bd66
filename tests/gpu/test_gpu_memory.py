"""What the native engine takes of a GPU's memory, and what a full one leaves."""

import contextlib
import gc
import itertools

import numpy as np
import pytest
import torch
from gpu_support import GPU, NATIVE, bits

import zch
from zch.core.records import Size
from zch.engine.memory import ExpectedTable
from zch.engine.placement import Placement
from zch.store import client_of

pytestmark = pytest.mark.emulated


@pytest.fixture
def memory():
    from emulator.device import memory

    zch.Store([], **NATIVE)
    gc.collect()
    return memory


def engine_of(store):
    return client_of(store).transport.local_shards[0].machine.tables.engine


@pytest.mark.parametrize("dim", [1, 64])
def test_growth_copies_no_row_and_the_count_has_the_map(dim, memory):
    table, start = zch.Table("t", dim, optimizer=zch.optim.SGD()), memory.used
    store = zch.Store([table], **NATIVE)
    for first in range(0, 60_000, 1000):
        memory.peak = memory.used
        store.update({"t": (np.arange(first, first + 1000), np.ones((1000, dim), "f4"))})
        held, rows = engine_of(store).memory, first + 1000
        assert 0 <= memory.used - start - held < 4096  # The extents' addresses.
        assert held <= (rows * 17 / 16 + 64) * (4 * dim + 17)
        # Beside the step's own arrays, only the old map is there twice.
        assert memory.peak - memory.used <= 8 * rows + 1000 * (4 * dim + 64)
    expected = ExpectedTable(table, Size(60_000, 0), False, False)
    assert Placement(**NATIVE).estimate_memory([expected], 768, 0, 2**30).rows == held

    store.remove("t", np.arange(55_000))
    assert memory.used - start < 0.1 * held
    store.close()
    gc.collect()
    assert memory.used == start


@pytest.mark.parametrize("ids_on", ["cpu", GPU])
def test_whichever_allocation_fails_nothing_is_lost(ids_on, memory, monkeypatch):
    tables = [zch.Table("a", 300, ttl=2), zch.Table("b", 2, capacity=10)]
    store, twin, refusals = zch.Store(tables, world_size=2, **NATIVE), zch.Store(tables), 0
    asked, take = torch.arange(0, 3000, 3), memory.take

    def calls(number):
        ids = torch.arange(150) * (number % 5 + 1) + 37 * number
        given = ids.to(ids_on)
        gradients = {t.name: (given, torch.ones(150, t.dim).to(ids_on)) for t in tables}
        return [
            lambda each: each.update(gradients),
            lambda each: each.assign("a", ids[:70], torch.zeros(70, 300)),
            lambda each: each.remove("a", torch.arange(10_000)),
        ][0 if number % 8 < 6 else number % 8 - 5]

    for number in range(130):
        call, allocations = calls(number), itertools.count()

        def failing(tensor, first=number // 2, all_later=number % 2, allocations=allocations):
            if (at := next(allocations)) == first or (at > first and all_later):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            take(tensor)

        step = store.step
        with (
            monkeypatch.context() as patch,
            contextlib.suppress(torch.OutOfMemoryError, zch.OutOfMemory),
        ):
            patch.setattr(memory, "take", failing)
            call(store)
        if store.step == step:
            refusals += 1
            call(store)
        call(twin)
        found = (each.lookup({"a": asked, "b": asked}).values() for each in (store, twin))
        assert [*map(bits, next(found))] == [*map(bits, next(found))], number
    assert store.digest() == twin.digest() and 20 < refusals < 125


def test_a_full_device_is_an_error_that_torchs_users_catch_too(memory, monkeypatch):
    store, ids = zch.Store([zch.Table("t", 512)], **NATIVE), torch.arange(1000, device=GPU)
    monkeypatch.setattr(memory, "limit", memory.used + 100_000)
    with pytest.raises(
        zch.OutOfMemory, match=r"CUDA out of memory\. Use a smaller batch"
    ) as caught:
        store.lookup({"t": ids})
    assert isinstance(caught.value, torch.OutOfMemoryError)


def test_managed_slots_do_without_a_map_that_does_not_fit(memory, monkeypatch):
    on_gpu, on_cpu = zch.ManagedCollisionHash(100_000), zch.ManagedCollisionHash(100_000)
    monkeypatch.setattr(memory, "limit", memory.used + 100_000)
    assert on_gpu(torch.arange(50, device=GPU)).cpu().equal(on_cpu(torch.arange(50)))
