"""One round: starts the processes, restarts those that a fault has killed, and checks the end."""

import contextlib
import faulthandler
import functools
import gc
import json
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from multiprocessing import connection
from pathlib import Path

import chaos_points
from chaos_board import (
    COPY_AT,
    FULL_SAVES,
    PRELOADED,
    PROCESSES,
    SAVE_EVERY,
    STEPS,
    SWITCH_BY,
    SWITCH_FROM,
    Board,
)
from chaos_plan import Plan
from chaos_proxy import Proxy
from chaos_trainer import train
from tqdm import tqdm
from zch_server.main import main as serve

import zch
from zch.checkpoint.manifest import MANIFEST, read_manifest
from zch.cli.resize import resize


def check(plan, folder):
    """Raises unless all faults fire, and the store and its checkpoint end as without them."""
    reference = reference_digests(plan.workload, plan.trainers)
    with Round(plan, folder, reference) as round_:
        assert round_.run() == {STEPS: reference[STEPS]}, "the digest is not the reference's"
        assert round_.check_checkpoint() == STEPS
        deltas = read_manifest(round_.checkpoint).deltas
        assert len(deltas) >= (STEPS - FULL_SAVES[-1]) // SAVE_EVERY, "a delta was saved in full"
        unfired = [f for f, fired in zip(plan.faults, round_.board.fired, strict=True) if not fired]
        assert not unfired, f"these faults never fired: {unfired}"


@functools.cache
def reference_digests(workload, trainers):
    with (
        tempfile.TemporaryDirectory() as folder,
        Round(Plan(workload, trainers), Path(folder), {}) as round_,
    ):
        return round_.run()


class Round(contextlib.ExitStack):
    def __init__(self, plan, folder, reference):
        super().__init__()
        PROCESSES.set_forkserver_preload(PRELOADED)
        self.plan, self.folder, self.reference, self.board = plan, folder, reference, Board(plan)
        self.checkpoint = folder / "root" / "checkpoint"
        self.checkpoint.parent.mkdir(parents=True)
        self._running, self._commands, self._proxies, self._answered = {}, {}, {}, set()
        self._disturbances_at_resize = 0
        self.callback(lambda: self._stop(list(self._running)))

    def __exit__(self, kind, error, traceback):
        if error is not None:
            for process in self._running.values():
                if process.is_alive():
                    os.kill(process.pid, signal.SIGUSR1)  # It logs its stacks.
            time.sleep(0.5)
            faults = zip(self.board.fired, self.plan.faults, strict=True)
            state = [f"{'fired' if fired else 'ARMED'} {fault}" for fired, fault in faults]
            error.add_note("\n".join([f"at step {self.board.furthest.value}", *state]))
        return super().__exit__(kind, error, traceback)

    def run(self):
        self._old = self._start_workers("worker", "proxy", self.plan.workers)
        self._new = self._start_workers("new worker", "new proxy", self.plan.new_workers)
        self._start_trainers(restore=False)
        self.board.wait_for(self._supervise)
        digests = json.loads((self.folder / "digests.json").read_text())
        return {int(step): digest for step, digest in digests.items()}

    def check_checkpoint(self):
        with zch.Store.load(self.checkpoint, world_size=6) as store:
            assert store.digest() == self.reference[store.step], f"checkpoint {store.step} differs"
            assert zch.load_extra(self.checkpoint) == {"step": store.step}
            return store.step

    def _supervise(self):
        """True once training has ended."""
        resize_awaited = self._new and ("resize", 0) not in self._commands
        if resize_awaited and self.board.furthest.value >= COPY_AT:
            self._start_resize()
        ended = connection.wait([process.sentinel for process in self._running.values()], 0.05)
        for who, process in list(self._running.items()):
            if self._running.get(who) is process and process.sentinel in ended:
                del self._running[who]
                self._after_exit(who, process.exitcode)
        return not any(role == "trainer" for role, _ in self._running)

    def _after_exit(self, who, code):
        board, role = self.board, who[0]
        if code == 0 and role in ("trainer", "resize"):
            if role == "resize":
                board.resizing.value, board.step_limit.value = False, STEPS
            return
        # The command may give up when a worker dies. No one else may.
        if role == "resize" and code == 1 and self._disturbances > self._disturbances_at_resize:
            assert "Traceback" not in self._log(who).read_text()
            return self._start_resize()
        assert code == -signal.SIGKILL, f"{who} exited with {code}:\n{self._log(who).read_text()}"
        if role == "resize":
            self._start_resize()
        elif role == "trainer":
            self._restart_trainers()
        else:
            if who in self._proxies:
                self._proxies[who].worker_died()
            self._start(who, *self._commands[who])

    @property
    def _disturbances(self):
        faults = zip(self.plan.faults, self.board.fired, strict=True)
        return sum(fired for fault, fired in faults if fault.role.endswith("worker"))

    def _start_resize(self):
        self._disturbances_at_resize, self.board.resizing.value = self._disturbances, True
        flags = ["--from", ",".join(self._old), "--to", ",".join(self._new)]
        self._start(("resize", 0), _resize, self.board, flags)

    def _restart_trainers(self):
        """As torchrun does: all of them, when one has died."""
        self._stop([who for who in self._running if who[0] == "trainer"])
        faults = {n: f for n, f in enumerate(self.plan.faults) if f.role == "trainer"}
        kills = {number for number in faults if self.board.fired[number]} - self._answered
        self._answered |= kills
        if (self.checkpoint / MANIFEST).exists():
            self.check_checkpoint()
        self._start_trainers(any(faults[number].then_restore for number in kills))

    def _start_trainers(self, restore):
        for rank in range(self.plan.trainers):
            arguments = self.board, self.plan, rank, self._old, self.folder, restore
            self._start(("trainer", rank), train, *arguments)

    def _start_workers(self, role, proxy_role, count):
        plan, addresses = self.plan, []
        for rank in range(count):
            port = self._reserve_port()
            flags = [f"--rank={rank}", f"--world-size={count}", f"--port={port}"]
            flags += [f"--journal={self.folder / role}"] * bool(plan.faults)
            flags += ["--journal-fsync"] * plan.fsync
            flags += [f"--journal-compact-at={plan.compact_at}"] * bool(plan.compact_at)
            flags += [f"--checkpoint-root={self.checkpoint.parent}"] * plan.root
            self._start((role, rank), _serve, ["--host=127.0.0.1", *flags])
            address = f"127.0.0.1:{port}"
            if faults := self.board.faults_of(proxy_role, rank):
                proxy = self._proxies[role, rank] = Proxy(address, self.board, faults)
                address = self.enter_context(contextlib.closing(proxy)).address
            addresses.append(address)
        return addresses

    def _reserve_port(self):
        """On Linux it stays bound, or someone could take it while its worker is down."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        return port

    def _start(self, who, main, *arguments):
        log = self._log(who)
        self._commands[who] = main, *arguments
        process = PROCESSES.Process(target=_launch, args=(self.board, who, log, main, arguments))
        process.start()
        self._running[who] = process

    def _log(self, who):
        return self.folder / "{}-{}.log".format(*who)

    def _stop(self, some):
        processes = [self._running.pop(who) for who in some]
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _launch(board, who, log, main, arguments):
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    gc.freeze()  # Or a collection would copy every page that the fork shares.
    faulthandler.register(signal.SIGUSR1, 2)
    chaos_points.arm(board, *who)
    main(*arguments)


def _serve(flags):
    serve(flags)


def _resize(board, flags):
    def catch_up(original, *args):
        """So that there are steps to catch up with, and others race the switch."""
        original(*args)
        board.step_limit.value = SWITCH_BY
        board.wait_for(lambda: board.furthest.value >= SWITCH_FROM)

    chaos_points.wrap("zch.client.resize:_Move._catch_up", catch_up)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a kill would leave behind.
    resize(flags)
