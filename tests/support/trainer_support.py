"""Threads that play trainers, and a launcher for real ones."""

import concurrent.futures
import contextlib
import os
import socket
import subprocess
import sys
import tempfile

import torch

import zch

DIM = 4
TABLES = [
    zch.Table("plain", DIM, optimizer=zch.optim.SGD(lr=0.1, momentum=0.9)),
    zch.Table("adam", DIM, optimizer=zch.optim.Adam(lr=0.01, eps=1e-3)),
    zch.Table("lru", DIM, capacity=1, ttl=3),
    zch.Table("lfu", DIM, capacity=1, eviction="lfu", min_count=2),
]


def outcomes(stores, call):
    """What `call(rank, store)` returns or raises, on all trainers at once."""
    with concurrent.futures.ThreadPoolExecutor(len(stores)) as pool:
        futures = [pool.submit(call, *pair) for pair in enumerate(stores)]
    return [future.exception() or future.result() for future in futures]


def together(stores, call):
    results = outcomes(stores, call)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def push(store, ids, value=1.0, **options):
    store.update({"plain": (ids, torch.full((len(ids), DIM), value))}, **options)


@contextlib.contextmanager
def launched(*arguments):
    """torchrun, by default with two ranks. It must end well."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *arguments]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback},
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        try:
            yield process
            process.wait(60)
        finally:
            process.terminate()  # Unlike a kill, this lets it stop its ranks.
        log.seek(0)
        assert process.returncode == 0, log.read()


def torchrun(*arguments):
    """Its output."""
    with launched(*arguments) as process:
        return process.communicate(timeout=240)[0]
