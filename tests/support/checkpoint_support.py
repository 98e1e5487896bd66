"""Stores, commands and child processes for the checkpoint tests."""

import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np

import zch

COMMANDS = Path(sys.executable).parent
EXTRA = {"epoch": 3, "note": "warm"}
TABLES = [
    zch.Table("rowwise", 5),
    zch.Table("sgd", 1, optimizer=zch.optim.SGD()),
    zch.Table("momentum", 3, optimizer=zch.optim.SGD(momentum=0.9), init=zch.init.Normal()),
    zch.Table("adagrad", 2, optimizer=zch.optim.Adagrad(), ttl=2),
    zch.Table("adam", 3, optimizer=zch.optim.Adam(), min_count=2),
    zch.Table("lfu", 2, optimizer=zch.optim.AdamW(), capacity=2, eviction="lfu"),
    zch.Table("rejecting", 2, capacity=2, eviction=None),
    zch.Table("only pending", 2, min_count=1000),
    zch.Table("empty", 4),
]


def train(store, steps, ids_per_step=1500):
    """Each batch depends on the store's step alone, so a resumed run sees the same ones."""
    for _ in range(steps):
        random = np.random.default_rng(store.step)
        ids = np.append(random.integers(-2000, 2000, ids_per_step), [0, -1, -(2**63), 2**63 - 1])
        gradients = {
            name: (ids, random.standard_normal((len(ids), table.dim), np.float32))
            for name, table in sorted(store.tables.items())
            if name != "empty"
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # Some tables overflow on purpose.
            store.update(gradients)
    return store


def varied_store(world_size=4):
    return train(zch.Store(TABLES, world_size=world_size, seed=7), 5)


def small_store(steps=2, world_size=2):
    table = zch.Table("user", 3, optimizer=zch.optim.Adam(), min_count=2)
    return train(zch.Store([table], world_size=world_size), steps, 800)


def digest_at(path):
    with zch.Store.load(path) as store:
        return store.digest()


def manifest_of(path):
    return json.loads((path / "manifest.json").read_bytes())


def shard_paths(path):
    return [path / entry["name"] for entry in manifest_of(path)["shards"]]


def delta_paths(path):
    """By delta, oldest first, then by rank."""
    deltas = manifest_of(path).get("deltas", [])
    return [[path / entry["name"] for entry in delta["shards"]] for delta in deltas]


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def litter(path):
    """The names in a checkpoint's directory that are no part of the checkpoint."""
    manifest = manifest_of(path)
    used = {entry["name"] for entry in [*manifest["shards"], manifest["extra"]] if entry}
    used |= {file.name for delta in delta_paths(path) for file in delta}
    return {file.name for file in path.iterdir()} - used - {"manifest.json"}


def ids_in_bucket(bucket, count):
    ids = np.arange(count * 1000)
    return ids[np.asarray(zch.bucket_of(ids)) == bucket][:count]


def run(command, *arguments, **options):
    line = [COMMANDS / command, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=240, **options)


def output_of(command, *arguments, **options):
    result = run(command, *arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def refusal_of(command, *arguments, **options):
    result = run(command, *arguments, **options)
    assert (result.returncode, result.stdout) == (1, "")
    (message,) = result.stderr.splitlines()
    return message


def exit_code_of(function, *arguments):
    """Runs it in a child, forked from a server so that torch is imported only once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "zch.store"])
    child = context.Process(target=function, args=arguments, daemon=True)
    child.start()
    child.join()
    return child.exitcode


def before_each_write(hook):
    """From now on, calls `hook(number)` before each system call that changes the disk."""
    numbers = itertools.count()

    def hooked(call):
        def wrapper(*arguments, **options):
            hook(next(numbers))
            return call(*arguments, **options)

        return wrapper

    for name in ("pwrite", "ftruncate", "fsync", "replace", "unlink"):
        setattr(os, name, hooked(getattr(os, name)))
