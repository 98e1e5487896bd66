"""`Files` on a local or mounted file system."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from zch.checkpoint.storage import Files, Handle, Mode

_FLAGS = {
    Mode.READ: os.O_RDONLY,
    Mode.UPDATE: os.O_RDWR,
    Mode.CREATE: os.O_RDWR | os.O_CREAT | os.O_EXCL,
    Mode.OVERWRITE: os.O_RDWR | os.O_CREAT | os.O_TRUNC,
}


class _Descriptor:
    def __init__(self, path: Path, flags: int) -> None:
        self.number = os.open(path, flags, 0o666)
        self._locked = False

    def read_into(self, buffer: memoryview, offset: int) -> int:
        done = 0
        while done < buffer.nbytes:
            if not (count := os.preadv(self.number, [buffer[done:]], offset + done)):
                break
            done += count
        return done

    def write(self, data: memoryview, offset: int) -> None:
        done = 0
        while done < data.nbytes:
            done += os.pwrite(self.number, data[done:], offset + done)

    def size(self) -> int:
        return os.fstat(self.number).st_size

    def resize(self, size: int) -> None:
        os.ftruncate(self.number, size)

    def sync(self) -> None:
        os.fsync(self.number)

    def lock(self, operation: int) -> None:
        fcntl.flock(self.number, operation)
        self._locked = True

    def close(self) -> None:
        if self._locked:  # Closing is not enough: a child that was forked meanwhile shares it.
            with contextlib.suppress(OSError):
                fcntl.flock(self.number, fcntl.LOCK_UN)
        os.close(self.number)


class LocalFiles:
    def open(self, path: Path, mode: Mode) -> Handle:
        return _Descriptor(path, _FLAGS[mode])

    def size(self, path: Path) -> int | None:
        return path.stat().st_size if path.is_file() else None

    def stamp(self, path: Path) -> object:
        found = path.stat()
        return found.st_dev, found.st_ino, found.st_mtime_ns, found.st_ctime_ns, found.st_size

    def has_one_name(self, path: Path) -> bool:
        found = path.lstat()
        return stat.S_ISREG(found.st_mode) and found.st_nlink == 1

    def exists(self, path: Path) -> bool:
        return os.path.lexists(path)

    def rename(self, source: Path, target: Path) -> None:
        os.replace(source, target)

    def delete(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def is_directory(self, path: Path) -> bool:
        return path.is_dir()

    def is_same_directory(self, a: Path, b: Path) -> bool:
        return a.samefile(b)

    def make_directory(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)

    def remove_directory(self, path: Path) -> None:
        path.rmdir()

    def names(self, directory: Path) -> list[str]:
        return os.listdir(directory)

    def sync_directory(self, directory: Path) -> None:
        with contextlib.closing(_Descriptor(directory, os.O_RDONLY)) as descriptor:
            descriptor.sync()

    def lock(self, path: Path) -> Handle | None:
        with contextlib.ExitStack() as unless_held:
            descriptor = _Descriptor(path, os.O_RDWR | os.O_CREAT)
            unless_held.callback(descriptor.close)
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                descriptor.lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder may have deleted the file after we opened it.
                if os.path.samestat(os.fstat(descriptor.number), path.stat()):
                    unless_held.pop_all()
                    return descriptor
        return None

    @contextlib.contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        with contextlib.closing(_Descriptor(path, os.O_RDONLY)) as descriptor:
            # Some network file systems lock no directories. A reader there may have to try again.
            with contextlib.suppress(OSError):
                descriptor.lock(fcntl.LOCK_SH)
            yield

    def has_readers(self, path: Path) -> bool:
        with contextlib.closing(_Descriptor(path, os.O_RDONLY)) as descriptor:
            try:
                descriptor.lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                return isinstance(error, BlockingIOError)
        return False


LOCAL: Files = LocalFiles()
