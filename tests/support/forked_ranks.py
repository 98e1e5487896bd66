"""Forks the ranks of a process group, from a parent that has started no threads."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist


def run_ranks(world_size, function, args, lost=()):
    """What each rank returned, but for those that are to be `lost`: they die or freeze."""
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=_rank, args=(rank, world_size, folder, function, args, lost))
            for rank in range(world_size)
        ]
        for process in ranks:
            process.start()
        survivors = [rank for rank in range(world_size) if rank not in lost]
        for rank in survivors:
            ranks[rank].join(120)
        for process in ranks:
            process.kill()
            process.join()
        failures = [path.read_text() for path in sorted(folder.glob("*.failed"))]
        assert not failures, "\n".join(failures)
        return [torch.load(folder / f"{rank}.pt") for rank in survivors]


def _rank(rank, world_size, folder, function, args, lost):
    try:
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group(
            "gloo",
            init_method=f"file://{folder}/group",
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=60),
        )
        torch.save(function(*args), folder / f"{rank}.pt")
        if not lost:
            dist.barrier()
    except BaseException:
        (folder / f"{rank}.failed").write_text(traceback.format_exc())
