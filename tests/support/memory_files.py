"""`Files` in memory. It counts what is done to it."""

import collections
import contextlib
import errno
import os
import threading
from pathlib import Path

from zch.checkpoint.storage import Mode


def _error(code, path):
    return OSError(code, os.strerror(code), str(path))


class _Handle:
    def __init__(self, files, path, on_close=lambda: None):
        self._files, self._path, self._data = files, path, files.contents[path]
        self.close = on_close

    def read_into(self, buffer, offset):
        part = self._data[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        self._files.count("read", self._path, len(part))
        return len(part)

    def write(self, data, offset):
        self.resize(max(offset, len(self._data)))
        self._data[offset : offset + len(data)] = data
        self._files.count("write", self._path, len(data))

    def size(self):
        return len(self._data)

    def resize(self, size):
        self._data[size:] = bytes(max(0, size - len(self._data)))

    def sync(self):
        pass


class MemoryFiles:
    def __init__(self):
        self.contents, self.directories = {}, {Path("/")}
        # Both by ("read" or "write", the file's name).
        self.calls, self.moved = collections.Counter(), collections.Counter()
        self._locked, self._readers = set(), []
        self._mutex = threading.Lock()

    def count(self, action, path, size):
        with self._mutex:
            self.calls[action, path.name] += 1
            self.moved[action, path.name] += size

    def copy_in(self, source, target):
        """From a local directory."""
        self.make_directory(target)
        for file in source.iterdir():
            self.contents[target / file.name] = bytearray(file.read_bytes())

    def open(self, path, mode):
        with self._mutex:
            exists = path in self.contents
            if path.parent not in self.directories or (
                mode in (Mode.READ, Mode.UPDATE) and not exists
            ):
                raise _error(errno.ENOENT, path)
            if mode is Mode.CREATE and exists:
                raise _error(errno.EEXIST, path)
            if mode in (Mode.CREATE, Mode.OVERWRITE):
                self.contents.setdefault(path, bytearray()).clear()
            return _Handle(self, path)

    def size(self, path):
        return len(self.contents[path]) if path in self.contents else None

    def stamp(self, path):
        if path not in self.contents:
            raise _error(errno.ENOENT, path)
        return bytes(self.contents[path])

    def has_one_name(self, path):
        return self.stamp(path) is not None

    def exists(self, path):
        return path in self.contents or path in self.directories

    def rename(self, source, target):
        with self._mutex:
            if source not in self.contents:
                raise _error(errno.ENOENT, source)
            self.contents[target] = self.contents.pop(source)

    def delete(self, path):
        self.contents.pop(path, None)

    def is_directory(self, path):
        return path in self.directories

    def is_same_directory(self, a, b):
        return a == b

    def make_directory(self, path):
        self.directories |= {path, *path.parents}

    def remove_directory(self, path):
        if self.names(path):
            raise OSError(errno.ENOTEMPTY, "Directory not empty", str(path))
        self.directories.discard(path)

    def names(self, directory):
        paths = [*self.contents, *self.directories]
        return [path.name for path in paths if path.name and path.parent == directory]

    def sync_directory(self, directory):
        if directory not in self.directories:
            raise _error(errno.ENOENT, directory)

    def lock(self, path):
        with self._mutex:
            if path in self._locked:
                return None
            self._locked.add(path)
            self.contents.setdefault(path, bytearray())
            return _Handle(self, path, lambda: self._locked.remove(path))

    @contextlib.contextmanager
    def reading(self, path):
        self._readers.append(path)
        try:
            yield
        finally:
            self._readers.remove(path)

    def has_readers(self, path):
        return path in self._readers
