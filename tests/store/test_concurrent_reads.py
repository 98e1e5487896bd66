"""Reads on other threads see one step, whole."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import zch


@pytest.mark.parametrize("world_size", [1, 4])
def test_lookups_during_updates_see_one_step(world_size):
    options = dict(optimizer=zch.optim.SGD(1.0), init=zch.init.Zeros())
    store = zch.Store([zch.Table(name, 8, **options) for name in "ab"], world_size=world_size)
    ids, done, has_read = torch.arange(2000), threading.Event(), threading.Event()

    def read():
        seen = []
        while not done.is_set():
            least = store.step
            rows = torch.cat(list(store.lookup({"a": ids, "b": ids}).values()))
            seen.append((least, rows.min().item(), rows.max().item()))
            has_read.set()
        return seen

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            for step in range(1, 21):
                # New IDs make the index and the rows move under the readers.
                batch = torch.arange(2000 + 400 * step)
                store.update(dict.fromkeys("ab", (batch, -torch.ones(len(batch), 8))))
                has_read.clear()
                if not has_read.wait(60):
                    break
        finally:
            done.set()
        seen = [each for reader in readers for each in reader.result()]
    assert all(least <= low == high for least, low, high in seen)
    assert len({low for _, low, _ in seen}) > 5


def test_managed_hash_counts_every_unknown_id_across_threads():
    module, ids = zch.ManagedCollisionHash(100).eval(), torch.arange(50_000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(module, [ids] * 100))
    assert module.unknown == 100 * len(ids)
