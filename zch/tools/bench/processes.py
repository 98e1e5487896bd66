"""An object in a fresh process, which has its own allocator, thread count and memory."""

import contextlib
import logging
import os
import pickle
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any, Self

from zch.core import native
from zch.errors import ZchError
from zch.tools.command import at_end_of_input

_STOP_SECONDS = 30.0
_PEER_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "1",  # torch then asks for huge pages, as zch does.
    # The peers warn of their own internals.
    "GRPC_VERBOSITY": "ERROR",
    "PYTHONWARNINGS": "ignore",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


class Hosted:
    """Calls `factory`, named as "module:name", in the background. Calls go to what it returns.

    Args:
        peer: Gives the process the allocator settings that suit a peer best. zch keeps the
            defaults, so the two cannot share a process.
        prefix: A command that runs Python in its own place.
    """

    def __init__(
        self, factory: str, *args: Any, threads: int, peer: bool = False, prefix: Sequence[str] = ()
    ) -> None:
        environment = os.environ | dict.fromkeys(("ZCH_THREADS", "OMP_NUM_THREADS"), str(threads))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [*prefix, sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # What a library prints must stay out of the report.
                pass_fds=[theirs.fileno()],
                env=environment | _PEER_ENVIRONMENT if peer else environment,
                process_group=0,  # Ctrl-C comes to us alone, and we stop it in order.
            )
            self._pipe = ours.makefile("rwb")
        self._name, self._unanswered = factory.rpartition(":")[2], 0
        self._send(factory, args, peer)

    def begin(self, method: str, *args: Any) -> None:
        self._send(method, args)

    def finish(self) -> Any:
        """Waits for all that was begun, and returns the last call's result."""
        result = None
        while self._unanswered:
            try:
                result = pickle.load(self._pipe)
            except (EOFError, OSError):
                status = self._process.wait()
                hint = "; if memory ran out, lower --rows" * (status == -signal.SIGKILL)
                raise ZchError(
                    f"the process of {self._name} ended with status {status}{hint}"
                ) from None
            self._unanswered -= 1
            if isinstance(result, ZchError):
                raise result
        return result

    def _send(self, *message: Any) -> None:
        self._unanswered += 1
        with contextlib.suppress(ConnectionError):  # `finish` tells why it has gone.
            _write(self._pipe, message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._process.communicate(timeout=_STOP_SECONDS)  # The end of its input stops it.
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        with contextlib.suppress(ConnectionError):
            self._pipe.close()


def _write(pipe: Any, message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _serve(pipe: Any) -> None:
    with contextlib.ExitStack() as stack:
        try:
            factory, args, peer = pickle.load(pipe)
            if peer:
                native.core.keep_freed_memory()
                logging.disable(logging.WARNING)
            made = pkgutil.resolve_name(factory)(*args)
            if hasattr(made, "close"):
                stack.callback(made.close)
            _write(pipe, None)
            while True:
                method, args = pickle.load(pipe)
                _write(pipe, getattr(made, method)(*args))
        except (EOFError, ConnectionError):
            pass  # Our parent has gone.
        except (ZchError, OSError) as error:
            _write(pipe, ZchError(str(error)))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Let the clean-up finish.


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    at_end_of_input(lambda: signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM))
    _serve(socket.socket(fileno=int(sys.argv[1])).makefile("rwb"))
