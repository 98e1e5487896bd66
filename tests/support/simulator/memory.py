"""Shared memory between simulated processes, in place of zch.transport.grpc.handover."""

import contextlib
import secrets
import types

from simulator.network import latency
from simulator.scheduler import scheduler
from zch.transport.grpc import handover


class Connection:
    """Both ends. The worker hears of its closing a little later, as of any message."""

    def __init__(self):
        self.on_readable = None

    def hang_up(self):
        scheduler.at(scheduler.now + latency(), lambda: self.on_readable and self.on_readable())

    def shutdown(self, _):
        # The leftovers of a dead process are collected in no fixed order.
        thread = scheduler.thread
        if thread is not None and thread.process.alive and self.hang_up in thread.process.at_exit:
            del thread.process.at_exit[self.hang_up]
            self.hang_up()

    def close(self, *_):
        pass

    __exit__ = close

    def __enter__(self):
        return self


def install(is_enabled, met):
    """For each run."""
    listeners = {}

    def give(name, size, key):
        if name not in listeners:
            raise ConnectionRefusedError
        process, given = listeners[name]
        given[key] = handover.Shared(memoryview(bytearray(size)), connection := Connection())
        process.at_exit[connection.hang_up] = None
        met["region given"] += 1
        return given[key]

    @contextlib.contextmanager
    def listening():
        name, given = f"zch-{secrets.token_hex(16)}", {}
        listeners[name] = scheduler.process, given
        try:
            yield types.SimpleNamespace(name=name, take=lambda size, key: given[key])
        finally:
            del listeners[name]

    handover.is_enabled, handover.give, handover.listening = lambda: is_enabled, give, listening
