"""A worker's part of its machine: which device, and how much memory."""

import contextlib
import os
from pathlib import Path

from zch.engine import placement as devices

# The rest is for the interpreter, requests in flight and, on a GPU, its context and batches.
_HOST_SHARE = 0.7
_GPU_SHARE = 0.8


def place(device: str, local_rank: int, local_workers: int, spread: bool) -> tuple[str, int]:
    """This worker's device, and how many workers share it."""
    if device != "cuda":
        return device, local_workers
    if not spread:
        return f"cuda:{local_rank}", 1
    gpus = devices.cuda_count()
    return f"cuda:{local_rank % gpus}", len(range(local_rank % gpus, local_workers, gpus))


def default_max_memory(device: str, sharers: int) -> int:
    if device.startswith("cuda"):
        return int(devices.cuda_memory(device) * _GPU_SHARE / sharers)
    return int(host_memory() * _HOST_SHARE / sharers)


def host_memory(root: Path = Path("/")) -> int:
    """Physical memory, or the tightest limit on this process's cgroup and those above it."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            sizes.append(int(path.read_text()))
    return min(sizes)


def _limit_files(root: Path) -> list[Path]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    files = []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        # A container may see its own group as the mount's top, under the host's name for it.
        group = Path(name.lstrip("/"))
        files += [root / "sys/fs/cgroup" / mount / g / file for g in (group, *group.parents)]
    return files
