"""The cases at tiny sizes. Each raises unless its sides agree."""

import math
import sys
import threading
from dataclasses import replace

import pytest
import torch
from bench_support import measure

import zch
from zch.tools.bench.results import Comparison
from zch.tools.bench.sides import Probe, require_agreement

ONE_WORKER = {"world_size": 1, "distributions": ("zipf",)}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

IN_CPU_TIME = ("collection", "dlrm", "many-tables", "shards", "reshard-tables", "trainers")
IN_CPU_TIME += ("torchrec", "frozen")

SPILLING = {"rows": 20_000, "dim": 64, "batch_sizes": (500,)}

# The case, its options, and the number of its results.
CASES = [
    ("hash", {}, 2),
    ("hash-train", {"batch_sizes": (50, 400)}, 4),
    ("train", {}, 4),
    ("train", {"tables": 3, "optimizer": "sgd", "lr": 0.3, "world_size": 2}, 4),
    ("bag", {}, 2),
    ("bag", {"optimizer": "adam", "momentum": 0.5, "backend": "torch"}, 2),
    ("bag", {"tables": 3, "pooling_factors": (4, 1), "poolings": (("sum", "mean"), ("mean",))}, 2),
    ("model", {"tables": 2, "pooling_factors": (1, 3), "distributions": ("zipf",)}, 4),
    ("threads", {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.01}, 2),
    ("scale", {"optimizer": "adamw"}, 2),
    ("tables", {"tables": 7, "optimizer": "adam"}, 2),
    ("evict", {"rows": 40_000, "batch_sizes": (1000,)}, 2),
    ("backends", {"backend": "torch"}, 1),
    ("grpc", {"world_size": 2, "batch_sizes": (33, 200)}, 2),
    ("fleet", ONE_WORKER | {"tables": 2}, 1),
    ("wire", ONE_WORKER, 1),
    ("prefetch", ONE_WORKER, 1),
    ("start", {"world_size": 1, "tables": 3}, 1),
    ("reshard", {"world_size": 1}, 1),
    ("journal", ONE_WORKER, 2),
    ("tiny-step", {"batch_sizes": (1,)}, 1),
    ("gateway", {"tables": 3}, 2),
    ("readers", {}, 2),
    pytest.param("shared-memory", {"dim": 64}, 1, marks=on_linux),
    pytest.param("trainers", {"tables": 2, "trainers": 4}, 1, marks=on_linux),
    ("delta", {"world_size": 1}, 3),
    ("resize", ONE_WORKER, 1),
    ("save-async", {}, 2),
    ("collection", {}, 2),
    ("collection", {"tables": 1, "optimizer": "sgd"}, 2),
    ("collection-bags", {"tables": 3, "pooling_factors": (20, 3)}, 2),
    ("dlrm", {}, 2),
    ("dlrm", {"tables": 2, "pooling_factors": (1, 3), "optimizer": "adagrad"}, 2),
    ("dlrm", {"tables": 2, "optimizer": "sgd"}, 2),
    ("torchrec", {"tables": 3, "pooling_factors": (1, 3)}, 2),
    ("frozen", {"tables": 2, "distributions": ("zipf",)}, 1),
    pytest.param("open", {"tables": 2, "world_size": 3}, 5, marks=on_linux),
    ("many-tables", {}, 1),
    ("shards", {"tables": 3}, 1),
    ("reshard-tables", {"tables": 3, "world_size": 12}, 1),
    pytest.param("many-tables-grpc", {"tables": 5, "world_size": 2}, 1, marks=on_linux),
    pytest.param("memory", {"tables": 2}, 1, marks=on_linux),
    pytest.param("growth", {}, 3, marks=on_linux),
    ("bfloat16", {"tables": 2}, 3),
    ("spill-fits", {"tables": 2}, 2),
    pytest.param("spill", SPILLING, 1, marks=on_linux),
    pytest.param("spill-misses", SPILLING, 2, marks=on_linux),
    pytest.param("spill-memory", SPILLING, 1, marks=on_linux),
    pytest.param("soak", {}, 1, marks=on_linux),
]


@pytest.mark.parametrize(("name", "given", "count"), CASES)
def test_a_case_gives_its_results(in_one_process, name, given, count):
    results = measure(name, **given)
    assert len(results) == count
    for result in results:
        if isinstance(result, Comparison):
            assert len(result.ours.rounds) == len(result.theirs.rounds) == 1
            assert result.ratio > 0
            assert result.ours.cpu_time == result.theirs.cpu_time == name.startswith(IN_CPU_TIME)
        else:
            assert math.isfinite(result.value)


def test_the_parameter_servers_agree_from_processes_of_their_own():
    if not torch.distributed.rpc.is_available():
        pytest.skip("this torch has no RPC")
    (result,) = measure("rpc")
    assert (result.ours.ids, result.theirs.ids) == (200, 200)


@on_linux
def test_a_group_agrees_with_torchrecs_sharding_and_counts_its_bytes():
    *beside, sent = measure("group-bags", tables=2, pooling_factors=(3,), batch_sizes=(600,))
    assert [(result.ours.ids, result.theirs.ids) for result in beside] == [(600, 600)] * 3
    assert 0.002 < sent.value < 0.1


@on_linux
def test_the_link_is_as_slow_as_it_is_told_to_be():
    try:
        halves, error, ahead = measure("network", gbits=0.01, round_trip_ms=20, dim=64)
    except zch.InvalidInput as obstacle:
        pytest.skip(str(obstacle))
    # No machine is faster than two round trips, and the rows' way there and back.
    assert halves.theirs.median > 2 * 0.020 + 2 * 180 * 256 * 8 / 0.01e9
    assert math.isfinite(error.value) and ahead.ratio > 0


def test_a_bag_case_counts_the_ids_of_whole_bags(in_one_process):
    results = measure("bag", tables=2, pooling_factors=(7, 2), poolings=(("sum",), ("sum", "sum")))
    assert {r.ours.ids for r in results} == {r.theirs.ids for r in results} == {200 // 11 * 11}


@pytest.mark.parametrize(
    "name",
    [
        *("train", "bag", "model", "threads", "scale", "tables", "evict"),
        *("collection", "dlrm", "many-tables", "shards"),
    ],
)
def test_a_store_with_the_wrong_rate_is_caught(in_one_process, monkeypatch, name):
    make, made = zch.Store.__init__, []

    def spoil_the_first(store, tables, **options):
        if not made and threading.current_thread() is threading.main_thread():
            made.append(store)
            tables = [replace(t, optimizer=replace(t.optimizer, lr=0.06)) for t in tables]
        make(store, tables, **options)

    monkeypatch.setattr(zch.Store, "__init__", spoil_the_first)
    with pytest.raises(zch.ZchError, match="not valid: zch's changes differ"):
        measure(name)


@pytest.mark.parametrize("name", ["train", "grpc"])
def test_a_store_that_reads_the_wrong_rows_is_caught(in_one_process, monkeypatch, name):
    lookup = zch.Store.lookup
    monkeypatch.setattr(
        zch.Store, "lookup", lambda s, ids: lookup(s, {n: i.flip(0) for n, i in ids.items()})
    )
    with pytest.raises(zch.ZchError, match="not valid: zch's outputs differ"):
        measure(name)


@pytest.mark.parametrize("name", ["hash", "hash-train"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda slots: slots // 2, "IDs share a slot in ManagedHash"),
        (lambda slots: slots.roll(1), "zch's outputs differ"),
    ],
)
def test_wrong_slots_are_caught(in_one_process, monkeypatch, name, spoil, message):
    forward = zch.ManagedCollisionHash.forward
    monkeypatch.setattr(zch.ManagedCollisionHash, "forward", lambda m, i: spoil(forward(m, i)))
    with pytest.raises(zch.ZchError, match=message):
        measure(name)


@pytest.mark.parametrize("name", ["reshard", "reshard-tables"])
def test_a_copy_of_another_checkpoint_is_caught(monkeypatch, name):
    save = zch.Store.save
    monkeypatch.setattr(zch.Store, "save", lambda s, path: (s.update({}), save(s, path)))
    with pytest.raises(zch.ZchError, match="zch-reshard wrote another checkpoint"):
        measure(name, world_size=1, tables=2)


@pytest.mark.parametrize(
    ("other", "tolerance", "agrees"),
    [
        ([3.0, 4.0], 0, True),
        ([3.0, 4.000001], 0, False),
        ([3.0, 4.04], 0.01, True),
        ([3.0, 4.06], 0.01, False),
        ([3.0, math.nan], 0.01, False),
        ([3.0], 0.01, False),
    ],
)
def test_agreement_is_relative_to_the_norm(other, tolerance, agrees):
    ours, theirs = (Probe([], [torch.tensor(values)]) for values in ([3.0, 4.0], other))
    if agrees:
        require_agreement(ours, theirs, "a peer", tolerance)
    else:
        with pytest.raises(zch.ZchError, match="changes differ from those of: a peer"):
            require_agreement(ours, theirs, "a peer", tolerance)
