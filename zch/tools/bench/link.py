"""Two network namespaces, joined by a link with a bandwidth and a delay.

The link is a process that passes IP packets between two TUN devices, so TCP meets it as it would a
real one. It needs no privileges, and no netem in the kernel. It loses no packet.
"""

import collections
import contextlib
import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from zch.errors import ZchError

# Starts a process that may call `far_side`.
ISOLATED = ("unshare", "--map-root-user", "--net")
NEAR_HOST, FAR_HOST = "10.0.0.1", "10.0.0.2"

_CLONE_NEWNET, _TUNSETIFF, _IFF_TUN_NO_PI = 0x40000000, 0x400454CA, 0x1001
# Large packets, or Python could not keep up with a gigabit.
_MTU = 32_768


@contextlib.contextmanager
def far_side(gbits: float, round_trip_ms: float) -> Iterator[Executor]:
    """A thread at the link's other end. The processes that it starts are there too."""
    if any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex()):
        raise ZchError("the link needs a network namespace of its own")
    with contextlib.ExitStack() as stack:
        far = stack.enter_context(ThreadPoolExecutor(1))
        far.submit(_enter_new_namespace).result()
        ends = _device(NEAR_HOST, FAR_HOST), far.submit(_device, FAR_HOST, NEAR_HOST).result()
        for end in ends:
            stack.callback(os.close, end)
        arguments = map(str, (*ends, gbits * 1e9 / 8, round_trip_ms / 2e3))
        command = [sys.executable, "-P", "-m", __name__, *arguments]
        stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=ends))
        yield far


def _enter_new_namespace() -> None:
    """This thread alone."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise ZchError(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")


def _device(host: str, peer: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"zch", _IFF_TUN_NO_PI))
    for words in (
        f"address add {host} peer {peer} dev zch",
        f"link set dev zch mtu {_MTU} txqueuelen 10000 up",
        "link set dev lo up",
    ):
        subprocess.run(["ip", *words.split()], check=True)
    return device


class _Direction:
    """Packets take turns on the wire, and then are under way for the delay."""

    def __init__(self, source: int, target: int, bytes_a_second: float, delay: float) -> None:
        self._source, self._target, self._rate, self._delay = source, target, bytes_a_second, delay
        self._free_at = 0.0
        self.under_way: collections.deque[tuple[float, bytes]] = collections.deque()

    def advance(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while packet := os.read(self._source, _MTU):
                self._free_at = max(self._free_at, time.monotonic()) + len(packet) / self._rate
                self.under_way.append((self._free_at + self._delay, packet))
        while self.under_way and self.under_way[0][0] <= time.monotonic():
            os.write(self._target, self.under_way.popleft()[1])


def _relay(a: int, b: int, bytes_a_second: float, delay: float) -> None:
    """Until its input ends."""
    both = _Direction(a, b, bytes_a_second, delay), _Direction(b, a, bytes_a_second, delay)
    while True:
        arrivals = [direction.under_way[0][0] for direction in both if direction.under_way]
        wait = max(0.0, min(arrivals) - time.monotonic()) if arrivals else None
        if sys.stdin in select.select([a, b, sys.stdin], [], [], wait)[0]:
            return
        for direction in both:
            direction.advance()


if __name__ == "__main__":
    _relay(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]))
