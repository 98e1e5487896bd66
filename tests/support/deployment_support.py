"""What the deployment tests share. Every worker listens on loopback, and keeps rows on the CPU."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

import zch

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
TABLES = [zch.Table("item", dim=8)]


def clean_environment():
    own = ("ZCH_", "RANK", "LOCAL_RANK", "WORLD_SIZE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    return {**kept, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}


def free_ports(count):
    """Consecutive ones, below the range from which the kernel serves other tests' `--port 0`."""
    for first in range(20000 + os.getpid() % 500 * 20, 32000, count):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return list(range(first, first + count))
    raise AssertionError(f"no {count} consecutive ports are free")


@contextlib.contextmanager
def running(command, environment):
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def train(store, steps):
    for _ in range(steps):
        ids = torch.arange(-200, 200) * (store.step + 1)
        store.update({"item": (ids, store.lookup({"item": ids})["item"] + 1)})
    return store.digest()


def embedded_digest(steps):
    with zch.Store(TABLES) as store:
        return train(store, steps)
