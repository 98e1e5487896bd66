"""Puts the simulation under the product, in place of all that could differ from run to run.

It changes Python's own modules for good, so it needs an interpreter to itself.
"""

import asyncio
import concurrent.futures.thread  # noqa: F401  # Its locks must be made before they are replaced.
import contextlib
import errno
import functools
import logging
import os
import queue
import random
import signal
import socket
import ssl  # noqa: F401  # It derives from the real socket.
import sys
import tempfile
import threading
import time
import warnings

import grpc
import numpy  # noqa: F401  # It seeds itself as it is imported.

from simulator import threads
from simulator.scheduler import scheduler

_WALL_CLOCK = 1_700_000_000.0
_SPILL_DIRECTORY = tempfile.gettempdir()


def install():
    """Before zch is imported, as it keeps some of these under names of its own."""
    assert "zch" not in sys.modules and threading.active_count() == 1
    os.environ["ZCH_THREADS"] = "1"
    for name in [name for name in os.environ if name.startswith("ZCH_") and "TOKEN" in name]:
        del os.environ[name]

    time.monotonic = time.perf_counter = threading._time = queue.time = lambda: scheduler.now
    time.time, time.sleep = lambda: _WALL_CLOCK + scheduler.now, scheduler.sleep
    os.urandom = random._urandom = _random_bytes

    threading.Lock = threading._allocate_lock = threads.Lock
    threading.RLock, threading.Thread = threads.RLock, threads.Thread
    threading.get_ident, threading.current_thread = threads.get_ident, threads.current_thread
    threading.local, queue.SimpleQueue = threads.Local, threads.SimpleQueue
    asyncio.events.new_event_loop = threads.EventLoop
    signal.signal = lambda number, handler: None

    socket.socket, socket.create_connection = _UnusedPort, _refuse
    socket.getaddrinfo = lambda host, port, *_: [(socket.AF_INET, 0, 0, "", (host, port))]

    logging.basicConfig(handlers=[_Log()], force=True)
    logging.basicConfig = logging.captureWarnings = lambda *_, **__: None
    warnings.simplefilter("ignore", RuntimeWarning)
    sys.unraisablehook = _unraisable


def connect(network, disk):
    """For each run."""
    from simulator import rpc
    from simulator.disk import ROOT
    from zch.checkpoint.local import LOCAL
    from zch.checkpoint.storage import Files
    from zch.engine import spill

    grpc.insecure_channel = functools.partial(rpc.Channel, network)
    grpc.aio.server = functools.partial(rpc.Server, network)
    for name in (name for name in vars(Files) if not name.startswith("_")):
        setattr(LOCAL, name, getattr(disk, name))

    # Spill files are real ones. With a cache of no size, only a step's own rows are in memory.
    spill.claimed = lambda *_: contextlib.nullcontext()
    spill.open_cache = lambda *_: _cache_of_no_size()

    # A worker checks the links under its --checkpoint-root, which `Files` knows nothing of.
    def in_place_of(real):
        def call(path, *args, **options):
            if not str(path).startswith(str(ROOT)):
                return real(path, *args, **options)
            if not disk.exists(ROOT / path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            return True if real is _REAL["access"] else real("/")

        return call

    for name, real in _REAL.items():
        setattr(os, name, in_place_of(real))


_REAL = {name: getattr(os, name) for name in ("stat", "lstat", "access")}


def _cache_of_no_size():
    from zch.core.native import core

    with tempfile.TemporaryFile(dir=_SPILL_DIRECTORY) as file:
        return core.SpillCache(file.fileno(), "the simulation", 1)


def _random_bytes(size):
    """The dead draw none, as they unwind in no fixed order."""
    dead = scheduler.thread is not None and not scheduler.thread.process.alive
    return bytes(size) if dead else scheduler.random.randbytes(size)


class _UnusedPort:
    """A worker tries its port before gRPC does."""

    def __init__(self, *_):
        self.setsockopt = self.bind = lambda *_: None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def _refuse(*_):
    """A client asks an unreachable worker whether it speaks TLS."""
    raise ConnectionRefusedError


class _Log(logging.Handler):
    def createLock(self):
        self.lock = threads.RLock()

    def emit(self, record):
        if scheduler.thread is None or not scheduler.thread.process.alive:
            return
        if record.exc_info:  # An error that the worker, or asyncio, did not expect.
            scheduler.fail(record.exc_info[1])
        # Repeated refusals are dropped by a table that outlives the run. The calls show them all.
        elif record.msg != "call refused":
            scheduler.log(f"logs {record.getMessage()} {getattr(record, 'fields', '')}")


def _unraisable(report):
    """The leftovers of dead processes fail as they are collected, which is no one's fault."""
    if scheduler.thread is not None and scheduler.thread.process.alive:
        scheduler.fail(report.exc_value)
