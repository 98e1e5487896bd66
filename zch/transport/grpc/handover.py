"""How a worker gives shared memory to a client on its machine.

The memory is a memfd, not a file in /dev/shm. So it has no name by which another user could open
it or that a kill could leave behind, the size of /dev/shm does not limit it, and a seal keeps
anyone from shrinking it under a reader. Only a Unix socket is in /dev/shm, for the length of one
call. Its connection stays open, and tells the worker when the client has gone.
"""

import contextlib
import fcntl
import hmac
import mmap
import os
import re
import secrets
import socket
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from zch import checks

DIRECTORY = Path("/dev/shm")
SOCKET_NAME = re.compile(r"zch-[0-9a-f]{32}")

_BACKLOG = 16
_STALE_SECONDS = 60


class Shared(NamedTuple):
    memory: memoryview
    connection: socket.socket


def is_enabled() -> bool:
    setting = os.environ.get("ZCH_SHARED_MEMORY", "").strip() or "1"
    is_wanted = checks.one_of("ZCH_SHARED_MEMORY", setting, ("0", "1")) == "1"
    return is_wanted and hasattr(os, "memfd_create")


def give(name: str, size: int, key: bytes) -> Shared:
    """The worker's part. It never waits. Raises OSError if no one listens under that name."""
    path = DIRECTORY / name
    if not stat.S_ISSOCK(path.lstat().st_mode):  # A link could lead to another service.
        raise ConnectionRefusedError
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_error:
        connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        connection.connect(str(path))
        file = os.memfd_create("zch", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        always.callback(os.close, file)
        os.fchmod(file, 0o600)
        os.ftruncate(file, size)
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        memory = memoryview(mmap.mmap(file, size))
        socket.send_fds(connection, [key], [file])
        on_error.pop_all()
    return Shared(memory, connection)


class Listener:
    """The client's part. Its methods raise OSError."""

    def __init__(self, name: str, listening: socket.socket) -> None:
        self.name, self._socket = name, listening

    def take(self, size: int, key: bytes) -> Shared:
        """Once the worker has answered with the key. Anyone may have connected, but lacks that."""
        for _ in range(_BACKLOG + 1):
            with contextlib.ExitStack() as always, contextlib.ExitStack() as unless_ours:
                connection = unless_ours.enter_context(self._socket.accept()[0])
                connection.setblocking(False)
                try:
                    greeting, files, _, _ = socket.recv_fds(connection, len(key), 1)
                except OSError:
                    continue
                for file in files:
                    always.callback(os.close, file)
                if files and hmac.compare_digest(greeting, key):
                    # So the pages count against this process's memory, and not the worker's.
                    os.posix_fallocate(files[0], 0, size)
                    memory = memoryview(mmap.mmap(files[0], size))
                    unless_ours.pop_all()
                    return Shared(memory, connection)
        raise ConnectionRefusedError


@contextlib.contextmanager
def listening() -> Iterator[Listener]:
    _sweep()
    path = DIRECTORY / f"zch-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(str(path))
            path.chmod(0o666)  # A worker in a container is often another user.
            listener.listen(_BACKLOG)
            listener.setblocking(False)
            yield Listener(path.name, listener)
        finally:
            path.unlink(missing_ok=True)


def _sweep() -> None:
    """Deletes the empty sockets of clients that were killed while they listened."""
    for name in filter(SOCKET_NAME.fullmatch, os.listdir(DIRECTORY)):
        with contextlib.suppress(OSError):
            found = (DIRECTORY / name).lstat()
            if stat.S_ISSOCK(found.st_mode) and found.st_mtime < time.time() - _STALE_SECONDS:
                (DIRECTORY / name).unlink()
