"""When one worker fails, the launcher stops the others, which may be exiting already."""

import subprocess
import sys

WORKER = """
import atexit, signal
from zch_server.main import main
atexit.register(signal.raise_signal, signal.SIGTERM)
main(["--port=0", "--checkpoint=nowhere"])
"""


def test_sigterm_during_exit_prints_no_traceback(tmp_path):
    command = [sys.executable, "-c", WORKER]
    worker = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    (line,) = worker.stderr.splitlines()
    assert "nowhere" in line
    assert worker.returncode != 0
