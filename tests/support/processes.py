"""Ports and waits for the tests that start worker processes by hand."""

import contextlib
import socket
import time

PATIENCE = 60


def free_ports(count):
    """The first of `count` consecutive ports that are free now."""
    while True:
        with contextlib.suppress(OSError, OverflowError), contextlib.ExitStack() as stack:
            first = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in range(first + 1, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def served_address(process):
    line = process.stdout.readline()
    assert "serving on" in line, line or process.stderr.read()
    return line.split()[-1]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
