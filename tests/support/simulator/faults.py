"""What goes wrong, and when. The disk and the network ask here before all that they do."""

import collections
import math
from typing import NamedTuple

from simulator.scheduler import scheduler

TIMEOUT = 4.0  # Every client's.
LONGEST_OUTAGE = 2 * TIMEOUT

ROLES = ("worker", "replica", "trainer", "resize")
# By where they strike, each with its weight: a rare kind of place needs a higher chance.
OF_PROCESSES = {
    f"{verb} {role}": weight
    for verb in ("kill", "freeze")
    for role, weight in zip(ROLES, (0.4, 15, 1, 2), strict=True)
}
OF_MESSAGES = {
    f"{fate} {what}": 0.7 for fate in ("lost", "cut", "late") for what in ("request", "reply")
} | {"doubled request": 2}
OF_DISKS = {"full journal disk": 1, "full checkpoint disk": 1}
WEIGHTS = OF_PROCESSES | OF_MESSAGES | OF_DISKS

_MOST_FAULTS = 10


class Fault(NamedTuple):
    kind: str
    start: float
    seconds: float  # For which it may hold a call up.


class Faults:
    def __init__(self):
        self.met = collections.Counter()  # Faults, and whatever else a run should come across.
        self.history = []
        self._chances = {}

    def arm(self):
        """Each seed has only some kinds, since one kind can keep a run from meeting another."""
        random = scheduler.random
        kinds = random.sample(list(WEIGHTS), random.randint(1, len(WEIGHTS)))
        chance = random.uniform(0.03, 0.15) / len(kinds)
        self._chances = {kind: chance * WEIGHTS[kind] for kind in kinds}

    def calm(self):
        """Returns when the last fault is over."""
        self._chances = {}
        scheduler.wait_until(max((f.start + f.seconds for f in self.history), default=0) + 0.1)

    def strikes(self, kind, seconds=None):
        """The fault, if it strikes here and now."""
        chance = self._chances.get(kind)
        if not chance or scheduler.random.random() >= chance or len(self.history) >= _MOST_FAULTS:
            return None
        return self.record(kind, _outage() if seconds is None else seconds)

    def record(self, kind, seconds):
        self.history.append(fault := Fault(kind, scheduler.now, seconds))
        self.met[kind] += 1
        scheduler.log(f"FAULT: {kind}, for {seconds:.3f} s")
        return fault

    def may_stop_process(self):
        """The one that runs may be killed or frozen at this very point."""
        process = scheduler.process
        if fault := self.strikes(f"kill {process.role}"):
            process.back_at = fault.start + fault.seconds
            scheduler.kill(process)
        if fault := self.strikes(f"freeze {process.role}"):
            scheduler.at(fault.start + fault.seconds, self._thaw, process)
            process.changed.notify()
            scheduler.freeze(process)

    def _thaw(self, process):
        if process.role in ROLES:  # Else it has been given up for dead, and thaws later.
            scheduler.thaw(process)

    def outage_since(self, start, kinds=None):
        """The seconds for which faults have held since then, added up."""
        return sum(
            max(0, min(scheduler.now, fault.start + fault.seconds) - max(start, fault.start))
            for fault in self.history
            if kinds is None or fault.kind in kinds
        )


def _outage():
    """A third outlast the timeout, and the rest spread evenly over the orders of magnitude."""
    random = scheduler.random
    if random.random() < 1 / 3:
        return random.uniform(TIMEOUT, LONGEST_OUTAGE)
    return math.exp(random.uniform(math.log(0.002), math.log(TIMEOUT)))
