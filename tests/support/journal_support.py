"""Workers that can be killed and started again, and journalled shards in this process."""

import contextlib
import subprocess
import sys

from processes import free_ports, served_address
from zch_server.journal.folder import Folder
from zch_server.journal.frames import read_entries
from zch_server.journal.journal import Journal
from zch_server.startup import fill

from zch.checkpoint.files import File
from zch.engine.placement import place
from zch.shard.machine import StepMachine
from zch.shard.shard import Shard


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


@contextlib.contextmanager
def journalled(directory, rank=0, world_size=1, compact_at=None, max_memory=None):
    """What a worker holds when it begins to serve. Leaving adds nothing to the log."""
    shard = Shard(StepMachine(rank, world_size, place("cpu", None), max_memory))
    journal = Journal(Folder(directory, rank, world_size, False), False, compact_at)
    with contextlib.closing(journal):
        fill(shard, None, journal, lambda: False)
        yield shard


def files_of(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def newest(directory, kind):
    return max(directory.glob(f"*/{kind}-{'[0-9]' * 10}"))


def entries_of(path):
    """Each entry's kind, and where it ends."""
    with File.open(path) as file:
        return [(entry.head["kind"], end) for entry, end in read_entries(file, False)]
