"""Forks the ranks of a process group, from a parent that has started no threads."""

import datetime
import multiprocessing
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist


def run_ranks(world_size, function, args):
    """What each rank returned."""
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=_rank, args=(rank, world_size, folder, function, args), daemon=True)
            for rank in range(world_size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
        failures = [path.read_text() for path in sorted(folder.glob("*.failed"))]
        assert not failures, "\n".join(failures)
        return [torch.load(folder / f"{rank}.pt") for rank in range(world_size)]


def _rank(rank, world_size, folder, function, args):
    try:
        torch.set_num_threads(1)
        dist.init_process_group(
            "gloo",
            init_method=f"file://{folder}/group",
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=60),
        )
        torch.save(function(*args), folder / f"{rank}.pt")
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.failed").write_text(traceback.format_exc())
