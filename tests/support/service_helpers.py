"""Tables, a training run and process helpers for the tests of the service."""

import contextlib
import os
import signal
import subprocess
import sys
import types
import unittest.mock
from pathlib import Path

import torch
from processes import PATIENCE

import zch
from zch.transport.grpc.batch_calls import BatchCalls

SEED = 7
TABLES = [
    # From zeros at this rate, a row is minus the sum of its gradients, so it counts the steps.
    zch.Table("tally", dim=2, optimizer=zch.optim.SGD(lr=1.0), init=zch.init.Zeros()),
    zch.Table("one", dim=1, optimizer=zch.optim.Adagrad(lr=0.1)),
    zch.Table("three", dim=3, optimizer=zch.optim.Adam(lr=0.01), capacity=100, ttl=4),
    zch.Table("wide", dim=2049, min_count=2),
]
IDS = torch.tensor([0, -1, -(2**63), 2**63 - 1, *range(768, 768 * 200, 768)])


def train(store, steps):
    for step in steps:
        random = torch.Generator().manual_seed(step)
        gradients = {}
        for table in TABLES:
            ids = IDS[torch.randint(len(IDS), (150,), generator=random)]
            gradients[table.name] = (ids, torch.randn(150, table.dim, generator=random))
        store.update(gradients)


def count_up(store):
    store.update({"tally": (IDS, -torch.ones(len(IDS), 2))})


def tallies(store):
    """The distinct values in the rows of IDS: just one, if all workers are at one step."""
    return store.lookup({"tally": IDS})["tally"].unique().tolist()


def same_bits(a, b):
    return a.shape == b.shape and a.numpy().tobytes() == b.numpy().tobytes()


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def losing(method, delivered=False):
    """The last worker's answer to a "prepare" or a "commit" is lost, or even the request."""
    begin = getattr(BatchCalls, method)

    def lose(pending):
        if pending is not None:
            pending.result()
        raise zch.Unavailable("lost")

    def lossy(calls, header, *arguments, **options):
        is_last = header.buckets.stop == 768
        pending = begin(calls, header, *arguments, **options) if delivered or not is_last else None
        return types.SimpleNamespace(result=lambda: lose(pending)) if is_last else pending

    with unittest.mock.patch.object(BatchCalls, method, lossy):
        yield


def port_of(address):
    return int(address.rpartition(":")[2])


@contextlib.contextmanager
def running(command, *flags, **variables):
    """One of our commands, with no settings from the environment but `variables`."""
    settings = ("ZCH_", "RANK", "LOCAL_RANK", "WORLD_SIZE")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(settings)}
    process = subprocess.Popen(
        [Path(sys.executable).with_name(command), *map(str, flags)],
        env=environment | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def failure_of(process):
    """The one message of a command that fails."""
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode > 0
    assert not output
    # click puts the usage before a complaint about flags.
    lines = [line for line in errors.splitlines() if line and not line.startswith(("Usage", "Try"))]
    assert len(lines) == 1, errors
    assert lines[0].startswith("Error: ")
    return lines[0]
