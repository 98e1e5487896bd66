"""The steps of a training run, and what an undisturbed embedded store holds after each."""

import functools
from typing import NamedTuple

import numpy as np
from plugin_optimizers import Lion

import zch
from zch.client.client import Client
from zch.client.writer import StepOptions
from zch.core.batch import Bags
from zch.core.gradients import Gradients
from zch.core.pooling import DeferredSums, pool
from zch.engine.placement import place
from zch.shard.interface import TablesChange
from zch.transport.local import LocalTransport

STEPS, WORKLOADS, SEED = 6, 4, 7
_ALTER = 7
TABLES = {
    "lru": zch.Table("lru", 2, capacity=3000, optimizer=zch.optim.Adam(lr=0.01)),
    "ttl": zch.Table("ttl", 3, ttl=2, min_count=2, optimizer=zch.optim.SGD(lr=0.1, momentum=0.9)),
    "own": zch.Table("own", 2, ttl=3, optimizer=Lion(), dtype="bfloat16"),
}
# Few buckets, so that their quotas overflow; and some for each of up to four workers.
_CANDIDATES = np.arange(-3000, 3000)
IDS = _CANDIDATES[np.asarray(zch.bucket_of(_CANDIDATES)) % 192 == 0]


def look_up(client):
    """The step that the rows are of, and the rows of all IDs."""
    batch = client.batch(TABLES, Bags.unpooled([IDS] * len(TABLES)))
    with client.lookup(batch, placing=True) as found:
        floats = found.placed or pool(found.batch, found.rows()).floats
        return found.version.step, np.concatenate(floats).tobytes()


class Workload(NamedTuple):
    """A step follows from its number, so a trainer can resume anywhere."""

    number: int
    trainers: int

    def take_step(self, client, step, ranks):
        """A trainer takes the part of its rank. The reference takes all, and so their average."""
        kind = (self.number + step) % 8
        if kind == 4:
            client.remove(TABLES["lru"], IDS[step::3], purge=self.number % 2 == 1)
        elif kind == _ALTER:  # To what it is, so that a trainer can declare it at any step.
            client.change_tables(TablesChange({"ttl": TABLES["ttl"]}))
        elif kind == 6:
            ids = IDS[step:][:2]
            rows = np.full((len(ids), 2), step, np.float32)
            client.assign(TABLES["lru"], ids, rows, None, StepOptions())
        else:
            parts = [_gradients(self.number, step, rank) for rank in ranks]
            ids, rows = [], []
            for name in TABLES:
                ids.append(np.concatenate([part[name][0] for part in parts]))
                rows.append(np.concatenate([part[name][1] for part in parts]) / len(parts))
            batch = client.batch(TABLES, Bags.unpooled(ids))
            counted = np.array([kind != 3 or name == "own" for name in TABLES])
            gradients = Gradients(batch, batch.counts_in(counted), DeferredSums(batch, rows))
            if kind == 1:
                client.gradient_norm(gradients)
            client.update(gradients, StepOptions())


@functools.cache
def _gradients(number, step, rank):
    """They are small whole numbers, so their sums are exact in any order."""
    random = np.random.default_rng([number, step, rank])
    return {
        name: (random.choice(IDS, 24), random.integers(1, 9, (24, table.dim)).astype(np.float32))
        for name, table in TABLES.items()
    }


def embedded():
    return Client(LocalTransport(1, place("cpu", None)))


class Reference:
    def __init__(self, workload):
        client = embedded()
        client.session.open(TABLES, SEED)
        self.rows, self.digests = [], []  # By step.
        for step in range(STEPS + 1):
            self.rows.append(look_up(client)[1])
            self.digests.append(client.digest())
            workload.take_step(client, step, range(workload.trainers))
        alters = sum((workload.number + step) % 8 == _ALTER for step in range(STEPS))
        assert len(set(self.rows)) >= len(self.rows) - alters, (
            "a step that changes no row could be lost"
        )

    def check_lookup(self, client):
        """Returns the step that it saw."""
        step, rows = look_up(client)
        assert step <= STEPS and rows == self.rows[step], f"wrong rows at step {step}"
        return step


reference_of = functools.cache(Reference)
