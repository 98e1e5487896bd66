"""What a seed has chosen, and what the programs of its run share."""

import contextlib
from typing import NamedTuple

from simulator.disk import SHARED, Disk
from simulator.faults import OF_DISKS, TIMEOUT, Faults
from simulator.network import Network
from simulator.scheduler import Signal, scheduler
from simulator.workload import STEPS, WORKLOADS, Workload, reference_of
from zch.client.client import Client
from zch.errors import CheckpointError, Unavailable
from zch.shard.interface import TrainerRank
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.transport import GrpcTransport

CHECKPOINT = SHARED / "checkpoint"


class Plan(NamedTuple):
    workload: Workload
    workers: int
    journal_flags: list[str]
    shares_checkpoints: bool
    saves: dict[int, bool]  # By step: whether it is a delta.
    resize: tuple[int, int] | None  # From which step on, and to how many workers.
    replicas: int
    reader: bool
    loses_journal_at: int | None
    shares_memory: bool
    seems_large: bool  # Its few rows go in pieces, and to threads, as many would.

    @property
    def spills(self):
        return self.workload.number == 1 and self.shares_checkpoints

    @classmethod
    def choose(cls):
        random = scheduler.random

        def sometimes(chance, value, otherwise=None):
            return value if random.random() < chance else otherwise

        replicas = sometimes(0.2, random.choice([1, 2, 2]), 0)
        saved = sorted(
            random.sample(range(1, STEPS + 1), random.randint(0, 2) + 2 * bool(replicas))
        )
        return cls(
            Workload(random.randrange(WORKLOADS), sometimes(0.25, 2, 1)),
            workers=random.choice([1, 2, 2, 2, 3]),
            journal_flags=sometimes(0.3, ["--journal-fsync"], [])
            + sometimes(0.4, [f"--journal-compact-at={random.randint(4000, 16000)}"], []),
            shares_checkpoints=random.random() < 0.5,
            saves={step: random.random() < 0.7 for step in saved},
            resize=sometimes(0.25, (random.randint(1, STEPS - 1), random.choice([1, 2, 3]))),
            replicas=replicas,
            reader=random.random() < 0.3,
            loses_journal_at=sometimes(0.03, random.randint(1, STEPS - 1)),
            shares_memory=random.random() < 0.4,
            seems_large=random.random() < 0.4,
        )


class World:
    def __init__(self, plan):
        self.plan, self.faults = plan, Faults()
        self.network, self.disk = Network(self.faults), Disk(self.faults)
        self.reference = reference_of(plan.workload)
        self.changed = Signal()  # Of all below.
        self.acknowledged = 0  # The last step that a trainer has seen happen.
        self.saved = None  # The step of the last save that has returned.
        self.restores = 0  # Those begun. One may still land after its trainer has died.
        self.trained = False
        self.journal_lost = False

    def note(self, **changes):
        vars(self).update(changes)
        self.changed.notify()

    def wait_for_step(self, step):
        self.changed.wait_for(lambda: self.acknowledged >= step or self.trained)

    def excuses(self, error, began):
        """Whether the faults since a call began explain its error. A short outage does not."""
        if isinstance(error, Unavailable):
            return self.faults.outage_since(began) > TIMEOUT / 2
        if isinstance(error, CheckpointError):
            return self.faults.outage_since(began, OF_DISKS) > 0
        return False

    def survive(self, error, began):
        """Raises the error, unless it has an excuse."""
        if not self.excuses(error, began):
            raise AssertionError(f"no fault explains {error!r}") from error
        self.faults.met[f"{type(error).__name__}, and went on"] += 1
        scheduler.log(f"survives {error!r}")


def transport_to(addresses):
    return contextlib.closing(GrpcTransport(addresses, TIMEOUT, Credentials()))


@contextlib.contextmanager
def connected(addresses, tables=None, seed=None, rank=0, trainers=1):
    """As `zch.connect`, less the tensors."""
    with transport_to(addresses) as transport:
        client = Client(transport, TrainerRank(rank, trainers))
        client.session.open(tables or {}, seed)
        yield client
