"""One seed's run, from the first worker's start to the check of what is left."""

import collections
import contextlib
import gc
import hashlib
import io
import traceback
from typing import NamedTuple

from zch_server import scheduler as work

from simulator import bystanders, memory, patches
from simulator.faults import WEIGHTS
from simulator.fleet import Fleet, in_background
from simulator.scheduler import scheduler
from simulator.training import train
from simulator.workload import STEPS, embedded, reference_of
from simulator.world import CHECKPOINT, Plan, World, connected
from zch import limits
from zch.client import background_save
from zch.errors import OutOfStep

EVENTS = [*WEIGHTS, "region given"]
_MOST_SECONDS = 300


class Outcome(NamedTuple):
    seed: int
    ending: str  # "the reference digest", the name of an error, or "failure".
    failure: str
    met: collections.Counter
    trace: list[str]

    @property
    def fingerprint(self):
        return hashlib.sha256("\n".join(self.trace).encode()).hexdigest()[:16]


def simulate(seed):
    # A collection runs finalizers, so it must not come at a point that earlier runs decide.
    gc.disable()
    outcome = _outcome_of(seed)
    scheduler.begin(0)
    background_save._unsettled.clear()  # Those of killed trainers, which share this process.
    gc.collect()
    return outcome


def _outcome_of(seed):
    scheduler.begin(seed)
    plan = Plan.choose()
    reference_of(plan.workload)
    scheduler.begin(f"{seed} after the plan")  # The same, whether or not the reference was cached.
    world, endings = World(plan), []
    patches.connect(world.network, world.disk)
    memory.install(plan.shares_memory, world.faults.met)
    _set_sizes(plan)
    with contextlib.redirect_stdout(io.StringIO()):
        scheduler.run(lambda: endings.append(_run(world)), _MOST_SECONDS)
    failure = "".join(traceback.format_exception(scheduler.failure)) if scheduler.failure else ""
    trace = [str(plan), *(f"{now:10.6f} {who:14} {text}" for now, who, text in scheduler.trace)]
    return Outcome(seed, "failure" if failure else endings[0], failure, world.faults.met, trace)


def _set_sizes(plan):
    limits.LEAST_SHARED_BYTES = 1
    limits.PIECE_BYTES = limits.SHARED_PIECE_BYTES = 48 if plan.seems_large else 2**20
    work._SMALL_FLOATS = -1 if plan.seems_large else 2**16


def _run(world):
    plan, beside = world.plan, []
    world.faults.arm()
    (first := Fleet(world, "worker", plan.workers, 100)).start()
    last = first
    if plan.resize:
        last = Fleet(world, "new-worker", plan.resize[1], 200)
        beside.append(in_background(bystanders.resize_store, world, first, last))
    elif plan.loses_journal_at and plan.workers > 1:  # Alone, it would be a new, empty store.
        beside.append(in_background(_lose_journal, world, first))
    if plan.reader:
        beside.append(in_background(bystanders.read_workers, world, first.addresses))
    if plan.replicas:
        beside.append(in_background(bystanders.read_replicas, world))

    error = train(world, first.addresses)
    world.note(trained=True)
    for thread in beside:
        thread.join()
    world.faults.calm()
    _check_checkpoint(world)
    return type(error).__name__ if error else _check_store(world, last)


def _lose_journal(world, fleet):
    world.wait_for_step(world.plan.loses_journal_at)
    fleet.lose_journal()


def _check_checkpoint(world):
    if world.saved:
        client = embedded()
        client.session.open({}, None)
        client.restore(CHECKPOINT, None, False)
        step = client.current_step()
        assert step >= world.saved, f"step {world.saved} was saved, but the checkpoint has {step}"
        assert client.digest() == world.reference.digests[step], "the checkpoint has wrong rows"
        world.faults.met["checkpoint checked"] += 1


def _check_store(world, fleet):
    if scheduler.random.random() < 0.2:  # Then it is the journals that are checked.
        fleet.restart()
    try:
        with connected(fleet.addresses) as client:
            assert client.digest() == world.reference.digests[STEPS], "the store has wrong rows"
    except OutOfStep:
        if not world.journal_lost:
            raise
        return "OutOfStep"
    return "the reference digest"
