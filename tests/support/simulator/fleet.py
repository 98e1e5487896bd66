"""Workers and replicas, each started by its real command, and again whenever it dies."""

import itertools
import threading

import click
from zch_server.main import main as zch_server

from simulator.disk import ROOT, SHARED
from simulator.faults import OF_DISKS
from simulator.scheduler import scheduler
from simulator.world import CHECKPOINT


def in_background(main, *arguments):
    (thread := threading.Thread(target=main, args=arguments)).start()
    return thread


class Fleet:
    def __init__(self, world, name, size, port, role="worker"):
        self._world, self._name, self._port, self._role = world, name, port, role
        self.addresses = [f"127.0.0.1:{port + rank}" for rank in range(size)]
        self._processes, self._journals = {}, {}
        self._disks = (ROOT / f"{name}-disk-{number}" for number in itertools.count())

    def start(self):
        for rank in range(len(self.addresses)):
            self._journals[rank] = next(self._disks)
            in_background(self._supervise, rank)
        scheduler.sleep(0.05)

    def restart(self):
        for process in list(self._processes.values()):
            scheduler.kill(process)

    def lose_journal(self):
        rank = scheduler.random.randrange(len(self.addresses))
        self._world.faults.record("lost journal", 0)
        self._world.note(journal_lost=True)
        self._journals[rank] = next(self._disks)
        scheduler.kill(self._processes[rank])

    def _supervise(self, rank):
        faults = self._world.faults
        while True:
            began, flags = scheduler.now, self._flags(rank)
            process = self._processes[rank] = scheduler.spawn(
                f"{self._name}-{rank}",
                self._role,
                lambda flags=flags: zch_server.main(flags, "zch-server", standalone_mode=False),
            )
            process.wait()
            if not process.killed:  # Only a full disk may keep a worker from starting.
                refused = isinstance(process.error, click.ClickException)
                if not (refused and faults.outage_since(began, OF_DISKS)):
                    raise AssertionError(f"{process.name} ended by itself") from process.error
                process.back_at = scheduler.now + 0.5
            scheduler.wait_until(process.back_at)

    def _flags(self, rank):
        plan = self._world.plan
        flags = [f"--rank={rank}", f"--world-size={len(self.addresses)}", "--max-memory=1GiB"]
        flags += ["--host=127.0.0.1", f"--port={self._port + rank}"]
        flags += ["--spill=/simulated"] * plan.spills
        if self._role == "replica":
            return [*flags, f"--follow={CHECKPOINT}"]
        flags += [f"--checkpoint-root={SHARED}"] * plan.shares_checkpoints
        return [*flags, f"--journal={self._journals[rank]}", *plan.journal_flags]
