"""`zch resize` in this process, with a hook in the middle of its copy, or as one that dies."""

import contextlib
import subprocess
import sys
import threading

from click.testing import CliRunner
from processes import PATIENCE

from zch.cli.main import main
from zch.client.resize import resize
from zch.transport.grpc.transport import GrpcTransport

_DYING = """
import os, signal, sys
from zch.cli.main import main
from zch.transport.grpc.remote import RemoteShard

moment, move = sys.argv.pop(1), RemoteShard.move

def fatal_move(*args):
    if moment == "before" or move(*args):
        os.kill(os.getpid(), signal.SIGKILL)

RemoteShard.move = fatal_move
main()
"""


def _arguments(old, new):
    return ["resize", f"--from={','.join(old)}", f"--to={','.join(new)}"]


def command(old, new, *flags, status=0):
    result = CliRunner().invoke(main, [*_arguments(old, new), *flags], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def killed(moment, old, new):
    """The command dies "before" or "after" rank 0 switches."""
    dying = [sys.executable, "-c", _DYING, moment, *_arguments(old, new)]
    assert subprocess.run(dying, timeout=PATIENCE).returncode == -9


def move(old, new, meanwhile, timeout=PATIENCE):
    """`meanwhile` runs once, when the first chunk has been copied."""
    first = threading.Lock()

    def progress(*_):
        if first.acquire(blocking=False):
            meanwhile()

    with (
        contextlib.closing(GrpcTransport(old, PATIENCE)) as source,
        contextlib.closing(GrpcTransport(new, timeout)) as target,
    ):
        outcome = resize(source, target, 5.0, progress)
    assert first.locked()
    return outcome


def kill(*processes):
    for process in processes:
        process.kill()
        process.wait()
