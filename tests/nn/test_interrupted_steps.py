"""Signals and failures in the middle of a step neither hang, lose it nor double it."""

import signal
import warnings

import pytest
import torch

import zch
from zch.core.locks import ReadWriteLock
from zch.shard.tables import ShardTables

TABLES = [zch.Table("t", 2, optimizer=zch.optim.SGD(lr=1.0), init=zch.init.Zeros())]
IDS = torch.arange(20)


@pytest.fixture
def signal_within_prepare(monkeypatch):
    """Sends one real signal while a shard holds its write lock."""
    prepare, numbers = ShardTables.prepare, []

    def interrupted(*arguments):
        while numbers:
            signal.raise_signal(numbers.pop())
        return prepare(*arguments)

    monkeypatch.setattr(ShardTables, "prepare", interrupted)
    return numbers.append


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_handler_that_saves_sees_the_whole_step(number, signal_within_prepare, tmp_path):
    store = zch.Store(TABLES, world_size=2)
    before = signal.signal(number, lambda *_: store.save(tmp_path))
    try:
        signal_within_prepare(number)
        store.update({"t": (IDS, torch.ones(20, 2))})
    finally:
        signal.signal(number, before)
    assert zch.Store.load(tmp_path).digest() == store.digest()
    assert store.step == 1


@pytest.mark.parametrize(
    ("outer", "inner"), [("writing", "reading"), ("writing", "writing"), ("reading", "writing")]
)
def test_a_lock_refuses_to_wait_for_its_own_thread(outer, inner):
    lock = ReadWriteLock()
    with (
        getattr(lock, outer)(),
        pytest.raises(zch.ZchError, match="signal"),
        getattr(lock, inner)(),
    ):
        pass


@pytest.mark.parametrize("goes_on", [False, True])
def test_ctrl_c_does_not_double_a_step(goes_on, signal_within_prepare):
    store = zch.Store(TABLES)
    rows, sparse = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
    rows(IDS).sum().backward()
    signal_within_prepare(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        sparse.step()
    if goes_on:
        rows(IDS).sum().backward()
    sparse.step()
    assert store.step == 1 + goes_on
    assert (rows(IDS) == -store.step).all()


@pytest.mark.parametrize("frozen", ["one worker", "all workers"])
def test_a_step_is_repeated_once_after_unavailable(frozen, start_workers):
    workers = start_workers(2)
    with zch.connect(workers.addresses, TABLES, timeout=2) as store:
        rows, sparse = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
        sparse.step()
        rows(IDS).sum().backward()
        processes = workers.processes[: 1 if frozen == "one worker" else 2]
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(zch.Unavailable):
                sparse.step()
        finally:
            for process in processes:
                process.send_signal(signal.SIGCONT)
        sparse.step()
        assert store.step == 2
        assert (rows(IDS) == -1).all()


def test_uncollected_evictions_survive_a_state_dict():
    remap, copy = zch.ManagedCollisionHash(10), zch.ManagedCollisionHash(10)
    with warnings.catch_warnings(action="ignore"):
        remap(torch.arange(20_000))
    slots = remap(torch.arange(20_000, 20_100))
    copy.load_state_dict(remap.state_dict())
    assert copy.evicted().tolist() == sorted(slots.tolist())
