"""What goes on beside the training: a reader of the workers, replicas with theirs, a resize."""

from simulator.faults import TIMEOUT
from simulator.fleet import Fleet
from simulator.scheduler import scheduler
from simulator.world import connected, transport_to
from zch.client.resize import resize
from zch.errors import CheckpointError, OutOfStep, Unavailable, ZchError


def read_workers(world, addresses):
    """A lookup sees one step, and no earlier one than a trainer has seen happen."""

    def read(client):
        floor, restores = world.acknowledged, world.restores
        step = world.reference.check_lookup(client)
        assert step >= floor or world.restores > restores, f"read step {step} after step {floor}"
        if scheduler.random.random() < 0.3:
            client.current_step()  # It commits a step that is prepared everywhere.
        world.faults.met["read beside training"] += 1
        world.wait_for_step(floor + 1)
        scheduler.sleep(scheduler.random.uniform(0, 0.02))
        return world.trained

    world.wait_for_step(1)
    _run_reader(world, "reader", addresses, read)


def read_replicas(world):
    """A lookup sees one save, and at last the final one."""
    seen = []

    def read(client):
        was_trained, saved = world.trained, world.saved
        step = world.reference.check_lookup(client)
        assert step >= max(seen, default=0), f"read the save of step {step} after {seen}"
        seen.append(step)
        world.faults.met["read from replicas"] += 1
        if step >= saved:
            if was_trained:
                return True
            world.changed.wait_for(lambda: world.saved > step or world.trained)
        scheduler.sleep(scheduler.random.uniform(0, 0.2) * len(seen))
        return False

    world.changed.wait_for(lambda: world.saved or world.trained)
    if world.saved:
        (replicas := Fleet(world, "replica", world.plan.replicas, 300, "replica")).start()
        _run_reader(world, "replica-reader", replicas.addresses, read, lambda: seen.clear())


def _run_reader(world, name, addresses, read, on_connect=lambda: None):
    """Until `read` returns True."""

    def main():
        while True:
            began = scheduler.now
            try:
                with connected(addresses) as client:
                    on_connect()
                    while True:
                        began = scheduler.now
                        if read(client):
                            return
            except ZchError as error:
                if world.journal_lost and isinstance(error, OutOfStep):
                    return
                world.survive(error, began)

    (process := scheduler.spawn(name, "reader", main)).wait()
    if process.error:
        raise process.error


def resize_store(world, old, new):
    """The operator runs the command again until it succeeds."""

    def main():
        with transport_to(old.addresses) as source, transport_to(new.addresses) as target:
            resize(source, target, TIMEOUT / 4, lambda sent, total: None)

    world.wait_for_step(world.plan.resize[0])
    new.start()
    while True:
        began, faults = scheduler.now, len(world.faults.history)
        (process := scheduler.spawn("resize", "resize", main)).wait()
        if not (process.killed or process.error):
            world.faults.met["resize"] += 1
            return
        # The command may give up at any fault, however short. No one else may.
        disturbed = len(world.faults.history) > faults or world.faults.outage_since(began)
        named = isinstance(process.error, Unavailable | OutOfStep | CheckpointError)
        if process.error and not (named and disturbed):
            raise process.error
        scheduler.wait_until(max(process.back_at, scheduler.now + 0.5))
