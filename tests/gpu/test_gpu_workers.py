"""Workers with the native GPU engine, and trainers on a GPU, give the CPU's digests."""

import json
from pathlib import Path

import pytest
import torch
from golden_runs import TABLES, InOrder, Run, hash_of, take_steps
from gpu_support import GPU, WORKER_FLAGS, counting
from journal_support import Worker
from resize_support import move

import zch
from zch.core.change import share_of
from zch.core.rows import reader_of
from zch.core.schema import Schema
from zch.engine.cuda import rows as gpu_rows
from zch.engine.cuda.startup import checked_gpu

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:.*is full")]
GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "digests.json").read_text())


@pytest.mark.parametrize(
    ("name", "wire", "shared_memory"),
    [
        ("large batches", "float32", "0"),
        ("large batches", "float32", "1"),
        ("saves", "float32", "1"),
        ("clipped", "bfloat16", "0"),
        ("steps", "bfloat16", "1"),
    ],
)
def test_both_sides_on_a_gpu(name, wire, shared_memory, start_workers, monkeypatch):
    monkeypatch.setenv("ZCH_SHARED_MEMORY", shared_memory)
    monkeypatch.setattr(gpu_rows, "COPY_BYTES", 70_000)
    addresses = start_workers(1 + (name == "saves"), flags=WORKER_FLAGS).addresses
    with zch.connect(addresses, TABLES, seed=11, wire_dtype=wire) as store:
        expected = GOLDEN[name if wire == "float32" else f"bfloat16 wire: {name}"]
        assert hash_of(name, store, GPU) == expected


def steps_on(store, numbers, device="cpu"):
    for number in numbers:
        take_steps(Run(number, device), InOrder(store), [number])
    return store


def test_a_killed_worker_recovers_from_its_journal(tmp_path):
    worker = Worker(*WORKER_FLAGS, f"--journal={tmp_path}")
    with worker, zch.connect(worker.address, TABLES, timeout=200) as store:
        steps_on(store, range(3), GPU)
        worker.crash()
        expected = steps_on(zch.Store(TABLES), range(6)).digest()
        assert steps_on(store, range(3, 6), GPU).digest() == expected


def test_a_resize_between_gpus_and_cpus_while_training_goes_on(start_workers):
    fleets = [start_workers(n, flags=f) for n, f in ((1, WORKER_FLAGS), (3, []), (2, WORKER_FLAGS))]
    first, second, third = (fleet.addresses for fleet in fleets)
    with zch.connect(first, TABLES) as store:
        steps_on(store, range(2), GPU)
        move(first, second, lambda: steps_on(store, range(2, 5), GPU))
        move(second, third, lambda: steps_on(store, range(5, 7), GPU))
        expected = steps_on(zch.Store(TABLES), range(9)).digest()
        assert steps_on(store, range(7, 9), GPU).digest() == expected
        assert store.world_size == 2


@pytest.mark.emulated
def test_copies_run_ahead_of_the_wire_by_a_bounded_amount(monkeypatch):
    monkeypatch.setattr(gpu_rows, "COPY_BYTES", 400)
    share = share_of({"t": torch.arange(100).numpy()}, Schema({"t": zch.Table("t", 10)}, 0))
    rows = gpu_rows.GpuRows(checked_gpu(GPU), torch.arange(1000.0, device=GPU))
    with counting() as before_the_first:
        reader = reader_of(rows, share, False)
    with counting() as each_piece:
        first = reader.read_between(b"", 4 * reader.fitting(105), b"")
    assert (before_the_first, each_piece["copies"], len(first)) == ({"copies": 4}, 1, 400)
    assert first + reader.read_between(b"", 3600, b"") == torch.arange(1000.0).numpy().tobytes()

    collector = gpu_rows.collector_for(rows.gpu, 1000, False)
    with counting() as on_arrival:
        collector.add(first)
    assert on_arrival == {"copies": 1}
    assert collector.tensor[:100].tolist() == collector.flat().tolist() == list(range(100))
