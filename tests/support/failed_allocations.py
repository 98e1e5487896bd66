"""Fails each allocation of the core in turn, once and for good, and checks what is left.

    python failed_allocations.py LIBRARY SCRATCH STRIDE SCENARIO...

LIBRARY is tests/native/failing_allocations.cpp, and must be preloaded. With a STRIDE above 1, only
some allocations fail. It prints how many calls of each scenario were refused.
"""

import ctypes
import faulthandler
import functools
import itertools
import json
import shutil
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
from churn import store_over
from journal_support import journalled

import zch
from zch.core.native import core
from zch.core.records import CHUNK_ARRAYS
from zch.core.routing import buckets_of
from zch.shard.interface import Selection
from zch.store import client_of

TABLES = [
    # Wide, so that a removal frees enough to compact it.
    zch.Table("wide", 512, optimizer=zch.optim.Adam()),
    zch.Table("lru", 2, capacity=500),
    zch.Table("lfu", 2, capacity=500, eviction="lfu", min_count=2),
    zch.Table("ttl", 3, ttl=3, min_count=2),
]
_CANDIDATES = np.arange(20_000)
IDS = _CANDIDATES[np.isin(buckets_of(_CANDIDATES), [0, 767])]
LAST_STEP = 8
# The first step, one that evicts, a removal, an assignment, and one that expires an idle table.
FAILING_STEPS = 1, 3, 4, 5, 6


def take_step(store, step):
    random = np.random.default_rng(step)

    def rows(ids, table):
        return ids, random.standard_normal((ids.size, table.dim), np.float32)

    if step == 4:
        store.remove("wide", IDS[::2])
    elif step == 5:
        store.assign("wide", *rows(IDS[:9], TABLES[0]))
    else:
        named = TABLES[:3] if step == 6 else TABLES
        batches = {table.name: rows(random.choice(IDS, 40), table) for table in named}
        store.lookup({name: ids for name, (ids, _) in batches.items()})
        store.update(batches, clock=step + 2 * (step > 5), count=step != 7)


def train(store, until):
    for step in range(store.step + 1, until + 1):
        take_step(store, step)
    return store


def embedded(step, backend="native"):
    return train(zch.Store(TABLES, world_size=2, backend=backend), step)


@functools.cache
def digest_at(step, backend="native"):
    return embedded(step, backend).digest()


class Fault:
    def __init__(self, nth, for_good):
        self.nth, self.for_good, self.reached, self.error = nth, for_good, False, None

    def refuses(self, call, errors=zch.OutOfMemory):
        """Any other exception ends the run."""
        LIBRARY.fail_allocations(ctypes.c_long(self.nth), self.for_good)
        try:
            call()
        except errors as error:
            self.error = error
        finally:
            self.reached = LIBRARY.stop_failing_allocations() >= self.nth
        assert self.reached or self.error is None
        return self.error is not None


def for_each_fault(trial, *arguments):
    """A trial starts afresh. Returns how many were refused."""
    refused = 0
    for for_good in (False, True):
        for nth in itertools.count(1 + for_good * STRIDE // 2, STRIDE):
            print(trial.__name__, *arguments, nth, for_good, file=sys.stderr)
            trial(fault := Fault(nth, for_good), *arguments)
            refused += fault.error is not None
            if not fault.reached:
                break
    return refused


def check_step(fault, store, step, backend="native"):
    refused = fault.refuses(lambda: take_step(store, step))
    assert (store.step, store.digest()) == (step - refused, digest_at(step - refused, backend))


def a_step(fault, step, backend):
    store = embedded(step - 1, backend)
    check_step(fault, store, step, backend)
    assert train(store, LAST_STEP).digest() == digest_at(LAST_STEP, backend)


def opened(store, since):
    def dump(shard, header):
        return shard.dump(header, Selection(since=since))

    return client_of(store).transport.read(dump)


def contents(stream):
    return [[getattr(chunk, name).tobytes() for name in CHUNK_ARRAYS] for chunk in stream.items]


@functools.cache
def contents_at(step, since):
    return [contents(stream) for stream in opened(embedded(step), since)]


def a_step_beside_snapshots(fault, step):
    """A reader gets its own step's records or an error, and never costs the step."""
    store = embedded(step - 1)
    streams = {since: opened(store, since) for since in (None, 1)}
    check_step(fault, store, step)
    assert train(store, LAST_STEP).digest() == digest_at(LAST_STEP)
    for since, of_shards in streams.items():
        for stream, expected in zip(of_shards, contents_at(step - 1, since), strict=True):
            try:
                assert contents(stream) == expected
            except zch.OutOfStep as error:
                assert fault.reached and "for want of memory" in str(error)


def a_read_of_an_overtaken_snapshot(fault):
    store = embedded(3)
    stream, read = opened(store, 1)[0], []
    train(store, 6)
    if not fault.refuses(lambda: read.extend(contents(stream))):
        assert read == contents_at(3, 1)[0]
    assert train(store, LAST_STEP).digest() == digest_at(LAST_STEP)


def fresh(name):
    shutil.rmtree(SCRATCH / name, ignore_errors=True)
    return SCRATCH / name


def a_delta_after_a_step(fault, step):
    """If the log of removals got no memory, the delta has whole buckets."""
    store, path = embedded(step - 1), fresh("checkpoint")
    store.save(path)
    check_step(fault, store, step)
    train(store, step).save(path, delta=True)
    assert zch.Store.load(path).digest() == digest_at(step)


def a_save(fault, delta):
    store, path = embedded(2), fresh("checkpoint")
    store.save(path)
    train(store, 6)
    refused = fault.refuses(lambda: store.save(path, delta=delta))
    assert zch.Store.load(path).digest() == digest_at(2 if refused else 6)
    train(store, LAST_STEP).save(path, delta=delta)
    assert zch.Store.load(path).digest() == digest_at(LAST_STEP)


@functools.cache
def saved_with_a_delta():
    store, path = embedded(3), fresh("saved")
    store.save(path)
    train(store, 5).save(path, delta=True)
    return path


def a_load(fault):
    path, loaded = saved_with_a_delta(), []
    if fault.refuses(lambda: loaded.append(zch.Store.load(path))):
        loaded.append(zch.Store.load(path))
    assert train(loaded[0], LAST_STEP).digest() == digest_at(LAST_STEP)


def a_restore(fault):
    path, store = saved_with_a_delta(), embedded(2)
    refused = fault.refuses(lambda: store.restore(path))
    assert store.digest() == digest_at(2 if refused else 5)
    assert train(store, LAST_STEP).digest() == digest_at(LAST_STEP)


def recovers(directory, step):
    with journalled(directory) as shard:
        store = store_over([shard], TABLES)
        assert store.digest() == digest_at(step)
        assert train(store, LAST_STEP).digest() == digest_at(LAST_STEP)


def a_journalled_step(fault, step):
    """The journal is due for a compaction at every commit."""

    def step_and_compaction(number):
        take_step(store, number)
        for thread in set(threading.enumerate()) - threads:
            thread.join()

    with journalled(directory := fresh("journal"), compact_at=1) as shard:
        store, threads = store_over([shard], TABLES), set(threading.enumerate())
        for number in range(1, step):
            step_and_compaction(number)
        reached = step - fault.refuses(lambda: step_and_compaction(step))
        assert store.digest() == digest_at(reached)
    recovers(directory, reached)


@functools.cache
def written_journal():
    """A restore's records, and then steps of every kind."""
    embedded(2).save(checkpoint := fresh("early"))
    with journalled(directory := fresh("written")) as shard:
        store = store_over([shard], TABLES)
        store.restore(checkpoint)
        train(store, 6)
    return directory


def a_replay(fault):
    directory = shutil.copytree(written_journal(), fresh("journal"))

    def start():
        with journalled(directory):
            pass

    fault.refuses(start)
    recovers(directory, 6)


SCENARIOS = {
    "steps": [(a_step, step, "native") for step in FAILING_STEPS],
    "tensor steps": [(a_step, step, "torch") for step in FAILING_STEPS],
    "snapshots": [
        *((a_step_beside_snapshots, step) for step in FAILING_STEPS[1:]),
        (a_read_of_an_overtaken_snapshot,),
    ],
    "saves": [(a_delta_after_a_step, 4), (a_save, False), (a_save, True)],
    "loads": [(a_load,), (a_restore,)],
    "journal": [(a_journalled_step, 3), (a_replay,)],
}


def aim_at_the_core():
    lines = Path("/proc/self/maps").read_text().splitlines()
    own = [line.split()[0].split("-") for line in lines if line.endswith(core.__file__)]
    LIBRARY.fail_only_within(*(ctypes.c_size_t(int(end, 16)) for end in (own[0][0], own[-1][1])))
    # nanobind aborts if its own lists of objects cannot grow, so they grow now. They never shrink.
    return [core.HostEngine(0, 1, core.RowFormat.training).index for _ in range(20_000)]


if __name__ == "__main__":
    LIBRARY, SCRATCH, STRIDE = ctypes.CDLL(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    faulthandler.enable()
    warnings.simplefilter("ignore", RuntimeWarning)  # Some tables overflow on purpose.
    aim_at_the_core()
    refusals = {
        name: [for_each_fault(*trial) for trial in SCENARIOS[name]] for name in sys.argv[4:]
    }
    print(json.dumps(refusals))
