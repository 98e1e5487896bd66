"""`Files` in memory whose calls can fail, and which knows what a power loss may leave.

It promises no more than POSIX does. A file's bytes are safe once the file is synced, and a name
once its directory is. Of the other changes, a power loss keeps any selection: a later one without
an earlier one, some sectors of a write, or a file's new size without the bytes. Only a rename
stays atomic.
"""

import collections
import errno
import os
from pathlib import Path
from typing import NamedTuple

from memory_files import MemoryFiles

from zch.checkpoint.storage import Mode

_SECTOR = 512
_ROOT = Path("/")
_DIRECTORY = "directory"


class _Write(NamedTuple):
    offset: int
    data: bytes

    def apply(self, content):
        self.grow(content)
        content[self.offset : self.offset + len(self.data)] = self.data

    def grow(self, content):
        content += bytes(max(0, self.offset + len(self.data) - len(content)))

    def without_bytes(self):
        return _Write(self.offset + len(self.data), b"")

    def tear(self, content, random):
        """Any of its sectors, and perhaps the new size."""
        start, stop = self.offset, self.offset + len(self.data)
        if random.random() < 0.7:
            self.grow(content)
        for sector in range(start - start % _SECTOR, stop, _SECTOR):
            if random.random() < 0.5:
                first = max(sector, start)
                _Write(first, self.data[first - start : sector + _SECTOR - start]).apply(content)


class _Resize(NamedTuple):
    size: int

    def apply(self, content):
        content[self.size :] = bytes(max(0, self.size - len(content)))

    grow = apply

    def without_bytes(self):
        return self

    def tear(self, content, random):
        self.apply(content)


class _Inode:
    def __init__(self, synced=b"", unsynced=()):
        self.synced, self.unsynced = bytes(synced), list(unsynced)


class _Handle:
    def __init__(self, files, path, handle):
        self._files, self._path, self._handle = files, path, handle
        self._inode = files._inodes[path]

    def read_into(self, buffer, offset):
        self._files.before("read", self._path)
        return self._handle.read_into(buffer, offset)

    def size(self):
        self._files.before("size", self._path)
        return self._handle.size()

    def write(self, data, offset):
        try:
            self._files.before("write", self._path)
        except OSError:
            self._write(data[: len(data) // 2], offset)
            raise
        self._write(data, offset)

    def _write(self, data, offset):
        if len(data):
            self._handle.write(data, offset)
            self._inode.unsynced.append(_Write(offset, bytes(data)))

    def resize(self, size):
        self._files.before("resize", self._path)
        if size != self._handle.size():
            self._handle.resize(size)
            self._inode.unsynced.append(_Resize(size))

    def sync(self):
        inode = self._inode
        try:
            self._files.before("sync", self._path)
        except OSError:
            # As Linux does: the bytes can still be read, but no later sync writes them.
            inode.unsynced = [change.without_bytes() for change in inode.unsynced]
            raise
        content = bytearray(inode.synced)
        for change in inode.unsynced:
            change.apply(content)
        inode.synced, inode.unsynced = bytes(content), []

    def close(self):
        self._handle.close()  # A descriptor is gone even if closing it fails.
        self._files.before("close", self._path)


class FaultyFiles(MemoryFiles):
    """`before(call, path)` runs ahead of each call, and may raise OSError to fail it."""

    def __init__(self):
        super().__init__()
        self.before = lambda call, path: None
        self._inodes = {}
        # The names that are safe, and by directory the changes that are not. A change maps paths
        # to what they name from then on: an inode, _DIRECTORY or None.
        self._synced, self._unsynced = {}, collections.defaultdict(list)

    def fail(self, number, for_good=False, code=errno.EIO):
        """Fails that call from now, counted from 0. Returns a list that gains each failed call."""
        failed, seen = [], []

        def before(call, path):
            seen.append(call)
            if len(seen) == number + 1 or (failed and for_good):
                failed.append(f"{call} {path.name}")
                raise OSError(code, os.strerror(code), str(path))

        self.before = before
        return failed

    def heal(self):
        self.before = lambda call, path: None

    def after_kill(self):
        """A copy with no locks or open files. What was not synced is still at risk in it."""
        twins = collections.defaultdict(_Inode)

        def twinned(names):
            return {p: twins[to] if isinstance(to, _Inode) else to for p, to in names.items()}

        copy = FaultyFiles()
        copy.contents = {path: bytearray(data) for path, data in self.contents.items()}
        copy.directories = set(self.directories)
        copy._inodes, copy._synced = twinned(self._inodes), twinned(self._synced)
        for directory, changes in self._unsynced.items():
            copy._unsynced[directory] = [twinned(change) for change in changes]
        for inode, twin in twins.items():
            twin.synced, twin.unsynced = inode.synced, list(inode.unsynced)
        return copy

    def after_power_loss(self, random):
        """A copy in which chance has kept, dropped or torn each change that was not synced."""
        keeps = random.choice((0.2, 0.5, 0.8))

        def fate(_):
            return "keep" if random.random() < keeps else random.choice(("drop", "grow", "tear"))

        return self._survivor(fate, random)

    def after_power_losses(self, random, by_chance=3):
        """Distinct outcomes: all changes kept or dropped, all but each one, and some by chance."""
        count = sum(map(len, self._unsynced.values()))
        count += sum(len(inode.unsynced) for inode in self._all_inodes())
        plans = [("keep", None, None), ("drop", None, None)]
        for number in range(count):
            plans += [("keep", number, odd) for odd in ("drop", "grow", "tear")]
            plans += [("drop", number, "keep")]
        outcomes = [
            self._survivor(lambda n, plan=plan: plan[2] if n == plan[1] else plan[0], random)
            for plan in plans
        ]
        outcomes += [self.after_power_loss(random) for _ in range(by_chance if count > 1 else 0)]
        return list({outcome.image(): outcome for outcome in outcomes}.values())

    def image(self):
        """Equal for equal contents."""
        files = frozenset((path, bytes(data)) for path, data in self.contents.items())
        return files, frozenset(self.directories)

    def _all_inodes(self):
        """In an order that repeats from run to run."""
        changes = [change for changes in self._unsynced.values() for change in changes]
        named = (to for names in (self._synced, *changes) for to in names.values())
        return list(dict.fromkeys(to for to in named if isinstance(to, _Inode)))

    def _survivor(self, fate, random):
        """`fate(number)` says what becomes of each change that was not synced."""
        number, names, contents = 0, dict(self._synced), {}
        for changes in self._unsynced.values():
            for change in changes:
                if fate(number) == "keep":
                    names |= change
                number += 1
        for inode in self._all_inodes():
            contents[inode] = content = bytearray(inode.synced)
            for change in inode.unsynced:
                match fate(number):
                    case "keep":
                        change.apply(content)
                    case "grow":
                        change.grow(content)
                    case "tear":
                        change.tear(content, random)
                number += 1
        survivor = FaultyFiles()
        for path in sorted(names, key=lambda path: len(path.parts)):
            if names[path] is None or path.parent not in survivor.directories:
                continue
            if names[path] is _DIRECTORY:
                survivor.directories.add(path)
                survivor._synced[path] = _DIRECTORY
            else:
                survivor._place(path, contents[names[path]])
        return survivor

    def _place(self, path, data):
        self.contents[path] = bytearray(data)
        self._inodes[path] = self._synced[path] = _Inode(data)

    def copy_in(self, source, target):
        """From a local directory, and synced."""
        MemoryFiles.make_directory(self, target)
        self._synced |= dict.fromkeys({target, *target.parents} - {_ROOT}, _DIRECTORY)
        for file in source.iterdir():
            self._place(target / file.name, file.read_bytes())

    def _opened(self, path, handle):
        if path not in self._inodes:
            self._inodes[path] = _Inode()
            self._unsynced[path.parent].append({path: self._inodes[path]})
        return _Handle(self, path, handle)

    def open(self, path, mode):
        self.before("open", path)
        handle = super().open(path, mode)
        if mode is Mode.OVERWRITE and path in self._inodes:
            self._inodes[path].unsynced.append(_Resize(0))
        return self._opened(path, handle)

    def lock(self, path):
        self.before("lock", path)
        handle = super().lock(path)
        return handle and self._opened(path, handle)

    def rename(self, source, target):
        self.before("rename", target)
        super().rename(source, target)
        inode = self._inodes[target] = self._inodes.pop(source)
        self._unsynced[target.parent].append({source: None, target: inode})

    def delete(self, path):
        self.before("delete", path)
        super().delete(path)
        if self._inodes.pop(path, None):
            self._unsynced[path.parent].append({path: None})

    def make_directory(self, path):
        for step in (*reversed(path.parents), path):
            if step not in self.directories:
                self.before("make_directory", step)
                self.directories.add(step)
                self._unsynced[step.parent].append({step: _DIRECTORY})

    def sync_directory(self, directory):
        self.before("sync_directory", directory)
        super().sync_directory(directory)
        for change in self._unsynced.pop(directory, ()):
            self._synced |= change

    def size(self, path):
        self.before("size", path)
        return super().size(path)

    def stamp(self, path):
        self.before("stamp", path)
        return super().stamp(path)

    def exists(self, path):
        self.before("exists", path)
        return super().exists(path)

    def is_directory(self, path):
        self.before("is_directory", path)
        return super().is_directory(path)

    def names(self, directory):
        self.before("names", directory)
        return super().names(directory)

    def reading(self, path):
        self.before("reading", path)
        return super().reading(path)

    def has_readers(self, path):
        self.before("has_readers", path)
        return super().has_readers(path)
