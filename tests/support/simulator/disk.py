"""`Files` for all processes: one tree in memory, where work takes time and a disk can fill up."""

import contextlib
import errno
import os
from pathlib import Path

from memory_files import MemoryFiles

from simulator.scheduler import scheduler
from zch.checkpoint.storage import Mode

# Each directory in it is a disk of its own.
ROOT = Path("/simulated")
SHARED = ROOT / "shared"

_MOST_SECONDS = 0.001  # For a change.


class Disk:
    def __init__(self, faults):
        self._faults, self._files = faults, MemoryFiles()
        self._full_until = {}
        self._files.make_directory(SHARED)

    def __getattr__(self, name):
        """The methods that only look."""
        return getattr(self._files, name)

    def open(self, path, mode):
        if mode is not Mode.READ:
            self.before_change()
        if mode in (Mode.CREATE, Mode.OVERWRITE) and self.is_full(path):
            raise _no_space(path)
        return _Handle(self, path, self._files.open(path, mode))

    def lock(self, path):
        self.before_change()
        handle = self._files.lock(path)
        return handle and _Handle(self, path, handle)

    def rename(self, source, target):
        self.before_change()
        self._files.rename(source, target)

    def delete(self, path):
        self.before_change()
        self._files.delete(path)

    def make_directory(self, path):
        self.before_change()
        self._files.make_directory(path)

    def sync_directory(self, directory):
        self.before_change()
        self._files.sync_directory(directory)

    def names(self, directory):
        return sorted(self._files.names(directory))

    @contextlib.contextmanager
    def reading(self, *arguments):
        with contextlib.ExitStack() as stack:
            held = stack.enter_context(self._files.reading(*arguments))
            scheduler.process.at_exit[stack.close] = None
            yield held

    def before_change(self):
        scheduler.sleep(scheduler.random.random() * _MOST_SECONDS)
        self._faults.may_stop_process()

    def is_full(self, path):
        disk = path.parts[2]
        if scheduler.now >= self._full_until.get(disk, 0):
            kind = "checkpoint" if disk == SHARED.name else "journal"
            if not (fault := self._faults.strikes(f"full {kind} disk")):
                return False
            self._full_until[disk] = fault.start + fault.seconds
        return True


class _Handle:
    def __init__(self, disk, path, handle):
        self._disk, self._path, self._handle = disk, path, handle
        self._process = scheduler.process
        self._process.at_exit[self.close] = None

    def __getattr__(self, name):
        """The methods that only look."""
        return getattr(self._handle, name)

    def write(self, data, offset):
        """It goes in two parts, so that a kill or a full disk can tear it."""
        cut = scheduler.random.randint(0, len(data)) if scheduler.process else 0
        self._handle.write(data[:cut], offset)
        self._disk.before_change()
        if self._disk.is_full(self._path):
            raise _no_space(self._path)
        self._handle.write(data[cut:], offset + cut)

    def resize(self, size):
        self._disk.before_change()
        self._handle.resize(size)

    def sync(self):
        self._disk.before_change()
        self._handle.sync()

    def close(self):
        if self.close in self._process.at_exit:
            del self._process.at_exit[self.close]
            self._handle.close()


def _no_space(path):
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
