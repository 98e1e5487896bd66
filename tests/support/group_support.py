"""What the tests of a store on a process group share. All of it runs on the ranks."""

import contextlib
import warnings

import torch
import torch.distributed as dist
from golden_runs import TABLES, InOrder, Run, collection, prefetching, take_steps

import zch
from zch.transport.collective.channel import Channel


def group_store(tables=TABLES, **options):
    return zch.Store(tables, **{"group": dist.group.WORLD, "timeout": 30, **options})


def team_run(store, rank, device="cpu"):
    """One trainer's part of a run with every kind of call, and the hash of all that it saw."""
    run = Run(rank, device)
    with warnings.catch_warnings(action="ignore"):  # Table "full" rejects IDs.
        take_steps(run, InOrder(store), range(3), clock=lambda step: 2 * step)
        collection(run, store, passes=2, clip=1.0)
        prefetching(run, store)
        store.assign("item", [rank, 99], torch.ones(2, 64), state=torch.ones(2, 128))
        store.remove("user", run.ids(100))
        store.update({"user": ([1], torch.ones(1, 16))} if rank == 1 else {})
        drawn, log_q = zch.Negatives(store, "lfu")(40)
        run.note(drawn, log_q)
        ones = torch.ones(40, store.tables["lfu"].dim)
        store.update({"lfu": (drawn + rank, ones)}, count=rank == 1)
        run.note(store.lookup({} if rank else {"user": [1]}), store.contains("user", run.ids(50)))
        run.note(*store.export("lfu"), *store.export("item", buckets=range(300, 500)))
        run.note_store(store)
    return run.result()


@contextlib.contextmanager
def counting_collectives():
    """The bytes that each of zch's collectives sent."""
    sent, all_to_all = [], Channel.all_to_all
    Channel.all_to_all = lambda *a: sent.append(a[3].nbytes) or all_to_all(*a)
    try:
        yield sent
    finally:
        Channel.all_to_all = all_to_all
