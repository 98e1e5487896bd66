"""Starts and stops worker processes on this machine."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from zch import checks
from zch.core.native import usable_cpus
from zch.core.routing import check_world_size
from zch.errors import Unavailable

_STOP_SECONDS = 10.0
# These would override, or add to, what the launcher decides.
_NOT_INHERITED = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "ZCH_CHECKPOINT",
    "ZCH_METRICS_PORT",
    "ZCH_HEALTH_PORT",
)


@dataclass(frozen=True)
class Workers:
    addresses: list[str]
    processes: list["subprocess.Popen[str]"]


@contextlib.contextmanager
def local_workers(
    world_size: int,
    *,
    port: int = 0,
    metrics_port: int | None = None,
    health_port: int | None = None,
    checkpoint: Path | str | None = None,
    flags: Sequence[str] = (),
    variables: Mapping[str, str] = {},
) -> Iterator[Workers]:
    """Workers that are serving, on ports from `port` up, or on free ones. None outlives us."""
    check_world_size(world_size)
    checks.integer(f"the first of {world_size} ports", port, 0, 65536 - world_size)
    wanted = {"metrics": metrics_port, "health": health_port}
    first_ports = {kind: first for kind, first in wanted.items() if first is not None}
    for kind, first in first_ports.items():
        checks.integer(f"the first of {world_size} {kind} ports", first, 1, 65536 - world_size)
    environment = {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
    environment |= variables
    environment.setdefault("ZCH_THREADS", str(min(8, max(1, usable_cpus() // world_size))))
    environment.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's pool is of no use to a worker.
    shared = [f"--world-size={world_size}", "--launched", *flags]
    if checkpoint is not None:
        shared.append(f"--checkpoint={checkpoint}")

    processes: list[subprocess.Popen[str]] = []
    try:
        for rank in range(world_size):
            own = [f"--rank={rank}", f"--port={port and port + rank}"]
            own += [f"--{kind}-port={first + rank}" for kind, first in first_ports.items()]
            processes.append(
                subprocess.Popen(
                    # -P keeps the working directory, which may hold any module, off the path.
                    [sys.executable, "-P", "-m", "zch_server", *own, *shared],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=environment,
                    text=True,
                    process_group=0,  # Ctrl-C comes to us alone, and we stop them in order.
                )
            )
        yield Workers([_await_address(*pair) for pair in enumerate(processes)], processes)
    finally:
        _stop(processes)


def _await_address(rank: int, process: "subprocess.Popen[str]") -> str:
    """A worker that we started reports its failure on the same pipe, so that we show just one."""
    assert process.stdout is not None
    line: str = process.stdout.readline().strip()
    if " is serving on " not in line or not line.startswith("worker "):
        raise Unavailable(f"worker {rank} did not start: {line or f'exit status {process.wait()}'}")
    return line.rpartition(" ")[2]


def _stop(processes: list["subprocess.Popen[str]"]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    for process in processes:
        try:
            process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        for pipe in (process.stdin, process.stdout):
            assert pipe is not None
            pipe.close()
