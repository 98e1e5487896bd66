"""Workers that can be killed and started again, and journalled shards in this process."""

import contextlib
import os
import shutil
import subprocess
import sys

from churn import SEED, TABLES, store_over, train
from processes import PATIENCE, free_ports, served_address, wait_until
from zch_server.journal.folder import Folder
from zch_server.journal.frames import read_entries
from zch_server.journal.journal import Journal
from zch_server.startup import fill

from zch.checkpoint.files import File
from zch.checkpoint.local import LOCAL
from zch.engine.placement import place
from zch.errors import Unavailable
from zch.shard.machine import StepMachine
from zch.shard.shard import Shard
from zch.transport.retry import attempts


class Worker:
    def __init__(self, *flags):
        port = free_ports(1)
        self.address = f"127.0.0.1:{port}"
        self._command = [sys.executable, "-m", "zch_server", f"--port={port}", *map(str, flags)]

    def launch(self):
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(self._command, text=True, **pipes)
        return self.process

    def __enter__(self):
        served_address(self.launch())
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def crash(self):
        """The new process is still starting on return, so the next call has to retry."""
        self.__exit__()
        self.launch()


class _PatientShard(Shard):
    """Sends a step again while it has to wait, as the client of a worker does."""

    patience = PATIENCE

    def prepare(self, header, step):
        return self._patiently(super().prepare, header, step)

    def prepare_load(self, *arguments):
        return self._patiently(super().prepare_load, *arguments)

    def _patiently(self, call, *arguments):
        for _ in attempts(self.patience):
            try:
                return call(*arguments)
            except Unavailable as error:
                refusal = error
        raise refusal


@contextlib.contextmanager
def journalled(
    directory, rank=0, world_size=1, compact_at=None, max_memory=None, checkpoint=None, files=LOCAL
):
    """What a worker holds when it begins to serve. Leaving adds nothing to the log."""
    shard = _PatientShard(StepMachine(rank, world_size, place("cpu", None), max_memory))
    journal = Journal(Folder(directory, rank, world_size, False, files), False, compact_at)
    with contextlib.closing(journal):
        fill(shard, checkpoint, journal, lambda: False)
        yield shard


@contextlib.contextmanager
def fleet(directory, world_size=2, **options):
    """The shards of all ranks."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(journalled(directory, rank, world_size, **options))
            for rank in range(world_size)
        ]


@contextlib.contextmanager
def written_over(directory):
    """A store that is two steps into a log which is written over an old one."""
    with journalled(directory, compact_at=30_000) as shard:
        store, journal = store_over([shard], TABLES, SEED), shard.machine.journal
        while journal.compactions < 2:
            train(store, store.step + 1)
            wait_until(lambda: not journal._compacting)
        yield train(store, store.step + 2)


def folder_of(directory, rank=0):
    (folder,) = directory.glob(f"rank-{rank:03}-of-*")
    return folder


def put_back(source, directory, rank):
    """Replaces one rank's folder with that of another journal."""
    shutil.rmtree(target := folder_of(directory, rank))
    shutil.copytree(folder_of(source, rank), target)


def move_away(directory):
    directory.rename(directory.with_name(f"{directory.name}-moved"))


def cut(directory, rank, step):
    """What a power loss may do: the newest log ends with the commit of that step."""
    log = max(folder_of(directory, rank).glob("log-*"))
    with File.open(log) as file:
        end = max(
            end
            for (head, _), end in read_entries(file, False)
            if head["kind"] == "log" or (head["kind"] == "committed" and head["version"][2] == step)
        )
    os.truncate(log, end)


def files_of(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def newest(directory, kind):
    return max(directory.glob(f"*/{kind}-{'[0-9]' * 10}"))


def entries_of(path):
    """Each entry's kind, and where it ends."""
    with File.open(path) as file:
        return [(entry.head["kind"], end) for entry, end in read_entries(file, False)]
