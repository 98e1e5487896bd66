"""The comparisons. Each first checks that both sides compute the same thing."""

import importlib.util
import itertools
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import zch
from zch.routing import BUCKETS, bucket_quota
from zch.workloads.bench.timing import Contender, Rate, Workload, race, require

_OPTIMIZER = zch.optim.RowwiseAdagrad(lr=0.01, eps=1e-8)


class Comparison(NamedTuple):
    work: str
    peer: str
    ours: Rate
    theirs: Rate


def _filled_store(
    workload: Workload, table: zch.Table, ids: torch.Tensor, **options: Any
) -> zch.Store:
    store, zeros = zch.Store([table], **options), torch.zeros(workload.batch, workload.dim)
    for batch in ids.split(workload.batch):
        store.update({table.name: (batch, zeros[: len(batch)])})
    return store


def _train(store: zch.Store, ids: torch.Tensor, gradients: torch.Tensor) -> None:
    store.lookup({"t": ids})
    store.update({"t": (ids, gradients)})


def hash_in_eval(workload: Workload) -> Iterator[Comparison]:
    from zch.workloads.bench import peers

    ids = workload.population()
    ours, theirs = zch.ManagedCollisionHash(len(ids)), peers.filled_hash_module(ids)
    ours(ids)
    ours.eval()
    for remap in (ours, theirs):
        require(len(remap(ids).unique()) == len(ids), "some IDs share a slot")
    for name, population in (("hits", ids), ("misses", workload.population(seed=2))):
        rates = race(
            workload,
            {
                "zch": (workload.batches(population), ours),
                "peer": (workload.batches(population), theirs),
            },
        )
        yield Comparison(f"ManagedCollisionHash, eval, {name}", "TorchRec hash module", *rates)


def lookup_and_update(workload: Workload) -> Iterator[Comparison]:
    from zch.workloads.bench import peers

    ids, gradients = workload.population(), torch.randn(workload.batch, workload.dim)
    store = _filled_store(workload, zch.Table("t", workload.dim, optimizer=_OPTIMIZER), ids)
    remap, slots = peers.filled_mch(workload, ids)
    table = peers.FusedTable(workload, slots, _OPTIMIZER.lr, _OPTIMIZER.eps)

    sample = workload.batches(ids)()
    rows = remap(sample)
    table.weights[rows] = store.lookup({"t": sample})["t"]
    table.step(rows, gradients)
    _train(store, sample, gradients)
    agree = torch.allclose(table.weights[rows], store.lookup({"t": sample})["t"], atol=1e-6)
    require(agree, "a step gives other rows than FBGEMM's")

    for name, zipf in (("uniform", False), ("Zipf", True)):
        draw_rows = workload.batches(torch.arange(len(ids)), zipf)
        ours, with_mch, alone = race(
            workload,
            {
                "zch": (workload.batches(ids, zipf), lambda batch: _train(store, batch, gradients)),
                "mch": (workload.batches(ids, zipf), lambda b: table.step(remap(b), gradients)),
                "op": (draw_rows, lambda batch: table.step(batch, gradients)),
            },
        )
        yield Comparison(f"Lookup + update, {name}", "TorchRec MCH, then FBGEMM", ours, with_mch)
        yield Comparison(f"Lookup + update, {name}", "FBGEMM on ready row numbers", ours, alone)


def full_table(workload: Workload) -> Iterator[Comparison]:
    """Half the rows are in steady use, and newcomers churn through the other half."""
    rows, new = workload.live_ids, workload.batch // 10
    ids, gradients = workload.population(), torch.randn(workload.batch, workload.dim)
    steady = ids[: rows // 2]
    roomy = _filled_store(workload, zch.Table("t", workload.dim), ids)
    draw_steady, draw_others = workload.batches(steady), workload.batches(ids[rows // 2 :])
    numbers = itertools.count(1)

    def unseen(count: int) -> torch.Tensor:
        return -(next(numbers) << 32) - torch.arange(count)  # The population is not negative.

    for eviction in ("lru", "lfu"):
        table = zch.Table("t", workload.dim, capacity=rows, eviction=eviction)
        filling = torch.cat([unseen(BUCKETS * bucket_quota(rows)), steady, steady])
        with _filled_store(workload, table, filling) as full:
            before, first_step = full.stats()["t"], full.step
            rates = race(
                workload,
                {
                    "full": (
                        lambda: torch.cat([unseen(new), draw_steady()[new:]]),
                        lambda batch: _train(full, batch, gradients),
                    ),
                    "roomy": (
                        lambda: torch.cat([draw_others()[:new], draw_steady()[new:]]),
                        lambda batch: _train(roomy, batch, gradients),
                    ),
                },
            )
            evicted = (full.stats()["t"].evicted - before.evicted) / (full.step - first_step)
        require(0.9 * new < evicted < 1.1 * new, f"{evicted:.0f} evictions a step, not {new}")
        work = f"Full table of {rows:,}, {eviction}, 10% new"
        yield Comparison(work, "zch, no eviction and no new IDs", *rates)


def backends(workload: Workload) -> Iterator[Comparison]:
    """IDs and gradients start on the workload's device, and looked-up rows end there."""
    device, table = workload.device, zch.Table("t", workload.dim, optimizer=_OPTIMIZER)
    ids, gradients = workload.population(), torch.randn(workload.batch, workload.dim, device=device)

    def contender(store: zch.Store) -> Contender:
        draw = workload.batches(ids)

        def work(batch: torch.Tensor) -> None:
            _train(store, batch, gradients)
            if batch.is_cuda:
                torch.cuda.synchronize(device)

        return lambda: draw().to(device), work

    for backend in ("torch", "fbgemm") if importlib.util.find_spec("fbgemm_gpu") else ("torch",):
        with (
            _filled_store(workload, table, ids, device=device, backend=backend) as ours,
            _filled_store(workload, table, ids) as native,
        ):
            rates = race(workload, {"ours": contender(ours), "native": contender(native)})
            rows = [store.lookup({"t": ids[: workload.batch]})["t"] for store in (ours, native)]
        require(torch.allclose(rows[0], rows[1], atol=1e-5), f"{backend} gives other rows")
        yield Comparison(f"Lookup + update, {backend} on {device}", "The native backend", *rates)


_MEMORY_PROBE = """
import resource, sys, torch, zch
live, batch, dim = map(int, sys.argv[1:])
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
zeros = torch.zeros(batch, dim)
def fill(count):
    store = zch.Store([zch.Table("t", dim)])
    for start in range(0, count, batch):
        store.update({"t": (torch.arange(start, start + batch) % count, zeros)})
    return store
fill(2 * batch).close()
before, store = resident(), fill(live)
print((resident() - before) / live - 4 * (dim + 1))
"""


def overhead_bytes(workload: Workload) -> float:
    """Resident bytes per ID beyond weights and optimizer state, in a fresh Linux process.

    A first, small store warms the buffers that follow the batch size rather than the table's.
    """
    sizes = map(str, (workload.live_ids, workload.batch, workload.dim))
    return float(subprocess.check_output([sys.executable, "-P", "-c", _MEMORY_PROBE, *sizes]))


CASES = {
    "hash": hash_in_eval,
    "train": lookup_and_update,
    "evict": full_table,
    "backends": backends,
}
NEED_TORCHREC = {"hash", "train"}
