"""A round's timeline, and the memory that its processes share. It has no locks, as they die."""

import multiprocessing
import time

STEPS = 40
SAVE_EVERY = 4
FULL_SAVES = (4, 12)
# A resize copies at the first of these steps, and lets training reach the second before it tries
# to switch. Training waits at the third until it has.
COPY_AT, SWITCH_FROM, SWITCH_BY = 16, 20, 30

PATIENCE = 60
ACTIVITIES = ("step", "full save", "delta save", "restore")

# A process that is forked from these imports starts in milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PRELOADED = [
    "torch._dynamo",
    "zch.cli.main",
    "zch.cli.resize",
    "zch.nn.collection",
    "zch.nn.optimizer",
    "zch.store",
    "zch.transport.grpc.transport",
    "zch_server.main",
]


class Board:
    def __init__(self, plan):
        self.faults = plan.faults
        self.fired = PROCESSES.RawArray("b", len(plan.faults))
        self._passed = PROCESSES.RawArray("i", len(plan.faults))
        self.furthest = PROCESSES.RawValue("i", 0)
        # Only a restore may take the store back before this step.
        self.acknowledged = PROCESSES.RawValue("i", 0)
        self.step_limit = PROCESSES.RawValue("i", COPY_AT if plan.new_workers else STEPS)
        self.activity = PROCESSES.RawValue("i", 0)
        self.resizing = PROCESSES.RawValue("b", False)

    def faults_of(self, role, rank):
        return [(n, f) for n, f in enumerate(self.faults) if (f.role, f.rank) == (role, rank)]

    def is_due(self, number):
        """Asked each time that the fault's point is reached."""
        fault = self.faults[number]
        now = (None, ACTIVITIES[self.activity.value], "resize" if self.resizing.value else None)
        if self.fired[number] or self.furthest.value < fault.step or fault.during not in now:
            return False
        self._passed[number] += 1
        return self._passed[number] > fault.skips

    def wait_for(self, condition):
        """On a busy machine a round is slow. It has stalled only if no step or fault comes."""
        seen, deadline = None, 0.0
        while not condition():
            if (progress := (self.furthest.value, sum(self.fired))) != seen:
                seen, deadline = progress, time.monotonic() + PATIENCE
            assert time.monotonic() < deadline, "the round has stalled"
            time.sleep(0.01)
