"""DataLoader workers fork beside an open channel and a thread pool that has run."""

import pytest
import torch
from torch.utils.data import DataLoader

import zch
from zch.core.native import core

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")

IDS = torch.arange(100_000) * 7919  # Enough to be spread over threads.
TABLES = [zch.Table("t", 4)]


def in_children(work):
    return DataLoader(
        range(2), num_workers=2, collate_fn=work, multiprocessing_context="fork", timeout=120
    )


@pytest.fixture
def threads():
    zch.core.native.configure()
    before = core.thread_count()
    core.set_thread_count(4)
    yield
    core.set_thread_count(before)


def test_children_read_while_the_parent_trains_over_grpc(start_workers, threads):
    local, slots = zch.Store(TABLES), zch.ManagedCollisionHash(len(IDS))
    local.update({"t": (IDS, torch.ones(len(IDS), 4))})
    expected = [slots(IDS), local.lookup({"t": IDS})["t"]]
    slots.eval()
    with zch.connect(start_workers(2).addresses, TABLES) as store:
        rows, sparse = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
        rows(IDS[:10])
        for _ in range(2):
            for got in in_children(lambda _: [slots(IDS), local.lookup({"t": IDS})["t"]]):
                assert all(map(torch.equal, got, expected))
                rows(IDS[:10]).sum().backward()
                sparse.step()

        batches = iter(in_children(lambda _: rows(IDS[:10]).detach()))
        for _ in range(2):
            with pytest.raises(zch.ZchError, match="forked process"):
                next(batches)
        assert not list(batches)  # Reaching the end stops the children.
        sparse.step()
        assert (store.step, store.stats()["t"].rows) == (5, 10)
