"""The training job. It meets each error as the manual says, and checks every row that it reads."""

import contextlib
import functools

from simulator.scheduler import scheduler
from simulator.workload import SEED, STEPS, TABLES
from simulator.world import CHECKPOINT, connected
from zch.client.saving import SaveOrder
from zch.errors import CheckpointError, OutOfStep, Unavailable, ZchError
from zch.transport.grpc.status import TrainersMissing


def train(world, addresses):
    """As torchrun does, it starts all trainers again when one has ended badly.

    Returns the error that ended the training for good, if one did.
    """
    job = _Job(world, addresses, previous=None)
    while ended := job.wait():
        if world.journal_lost and isinstance(ended.error, OutOfStep):
            return ended.error
        if ended.error and not isinstance(ended.error, _GaveUp):
            raise ended.error
        scheduler.sleep(scheduler.random.uniform(0, 0.02))
        job.stop()
        scheduler.wait_until(ended.back_at)
        job = _Job(world, addresses, previous=job)
    return None


def _saved_in_background(client, order):
    """False where a worker lost the pinned step, and the error says to save again."""
    try:
        client.save_async(order, lambda: b"the dense weights").result()
    except CheckpointError as error:
        if "in the middle of the save; save again" not in str(error):
            raise
        return False
    return True


class _GaveUp(Exception):
    """A trainer ends on an error that the faults explain."""


class _Job:
    """One start of all trainers."""

    def __init__(self, world, addresses, previous):
        self._world, self._addresses, self._is_first = world, addresses, previous is None
        self._trainers, random = world.plan.workload.trainers, scheduler.random
        # Earlier jobs' trainers that froze and were given up for dead, as on a machine that hangs.
        self._sleepers = previous._sleepers if previous else []
        self._has_written = self._is_over = False
        # The job rolls back to its checkpoint once, as it starts or at a step after a save.
        self._restores_at, saves = None, list(world.plan.saves)
        if previous and world.saved and random.random() < 0.3:
            self._restores_at = 0
        elif not previous and saves and random.random() < 0.2:
            self._restores_at = random.randint(saves[0], STEPS)
        self._number = number = previous._number + 1 if previous else 0
        self._processes = [
            scheduler.spawn(
                f"job{number}-rank{rank}", "trainer", functools.partial(self._main, rank)
            )
            for rank in range(self._trainers)
        ]
        self._changed = self._processes[0].changed
        for process in self._processes:
            process.changed = self._changed

    def wait(self):
        """The trainer for whose sake the job must start again, or None if all have finished."""
        processes, is_impatient = self._processes, scheduler.random.random() < 0.5

        def is_bad(process):
            # Else it could become the writer when it wakes, as any client may.
            is_harmless = self._has_written and self._restores_at is None
            is_given_up = process.alive and process.frozen and is_impatient and is_harmless
            return process.killed or process.error or is_given_up

        self._changed.wait_for(
            lambda: any(map(is_bad, processes)) or not any(p.alive for p in processes)
        )
        self._is_over, bad = True, next(filter(is_bad, processes), None)
        if bad is None:
            self._wake_sleepers()
        elif bad.alive:
            bad.role = "sleeper"
            self._sleepers.append(bad)
            self._world.faults.met["frozen trainer replaced"] += 1
        return bad

    def stop(self):
        for process in self._processes:
            if process not in self._sleepers:
                scheduler.kill(process)

    def _wake_sleepers(self):
        while self._sleepers:
            scheduler.thaw(self._sleepers.pop())

    def _main(self, rank):
        try:
            with contextlib.ExitStack() as stack:
                with self._judging_errors():
                    connection = connected(self._addresses, TABLES, SEED, rank, self._trainers)
                    client = stack.enter_context(connection)
                while not self._ran_to_end(client, rank):
                    scheduler.sleep(0.5)
        except AssertionError as error:  # No one waits for a sleeper.
            scheduler.fail(error)

    def _ran_to_end(self, client, rank):
        try:
            self._resume(client, rank)
        except _GaveUp as error:
            # A lone trainer may ask for the step and go on. A team must start again.
            may_go_on = isinstance(error.__cause__, Unavailable | CheckpointError)
            if may_go_on and self._trainers == 1 and scheduler.random.random() < 0.7:
                return False
            raise
        return True

    def _resume(self, client, rank):
        world, floor = self._world, self._world.acknowledged
        if self._restores_at == 0:
            step = self._restore(client)
        else:
            with self._judging_errors():
                step = client.current_step()
            assert step >= floor, f"step {floor} was acknowledged, but the store is at {step}"
        has_restored = self._restores_at == 0
        while True:
            if step in world.plan.saves:
                self._save(client, step)
            if step == self._restores_at and not has_restored:
                step, has_restored = self._restore(client), True
            if step == STEPS:
                return
            scheduler.sleep(scheduler.random.uniform(0, 0.1 if world.plan.replicas else 0.01))
            self._take_step(client, step, rank)
            step += 1

    def _take_step(self, client, step, rank):
        world, is_writer = self._world, client.session.position.epoch
        with self._judging_errors():
            seen = world.reference.check_lookup(client)
        assert seen == step or not is_writer, f"the writer is at step {step}, but read {seen}"
        with self._judging_errors():
            world.plan.workload.take_step(client, step, [rank])
        taken = client.session.position.version.step
        assert taken == step + 1, f"the batch of step {step + 1} was applied as step {taken}"
        if not self._is_over:
            self._has_written = True
            world.note(acknowledged=max(world.acknowledged, taken))
            self._wake_sleepers()

    def _save(self, client, step):
        order = SaveOrder(CHECKPOINT, self._world.plan.saves[step])
        with self._judging_errors():
            in_background = self._world.plan.workload.number % 2 and self._trainers == 1
            if not (in_background and _saved_in_background(client, order)):
                client.save(order, lambda: b"the dense weights")
        self._world.note(saved=max(step, self._world.saved or 0))

    def _restore(self, client):
        world = self._world
        world.note(restores=world.restores + 1, acknowledged=min(world.acknowledged, world.saved))
        with self._judging_errors():
            client.restore(CHECKPOINT, None, False)
        step = client.session.position.version.step
        assert step >= world.saved, f"step {world.saved} was saved, but {step} was restored"
        world.faults.met["restore"] += 1
        self._restores_at = None
        return step

    @contextlib.contextmanager
    def _judging_errors(self):
        world, began, had_sleepers = self._world, scheduler.now, bool(self._sleepers)
        try:
            yield
        except ZchError as error:
            if world.journal_lost and isinstance(error, OutOfStep):
                raise
            if self._is_over:  # A sleeper has woken, and been turned away.
                raise _GaveUp from None
            if isinstance(error, CheckpointError) and had_sleepers:  # One holds the directory.
                while self._sleepers:
                    scheduler.kill(self._sleepers.pop())
            elif not self._may_be_from_earlier_job(error):
                world.survive(error, began)
            raise _GaveUp from error

    def _may_be_from_earlier_job(self, error):
        """Its late request may take a step, or a trainer's place, until this job is the writer."""
        is_exposed = not (self._is_first or self._has_written)
        return is_exposed and isinstance(error, OutOfStep | TrainersMissing)
