"""The CPU clocks count other processes' work."""

import subprocess
import sys

import pytest

from zch.tools.bench.clocks import CpuClock, cpu_of_ended_children
from zch.tools.bench.timing import seconds_on

# On each line of input, it spends 0.1 s of CPU on a second thread.
SPINNER = """
import sys, threading, time

def spin():
    while time.thread_time() < 0.1:
        pass

for line in sys.stdin:
    thread = threading.Thread(target=spin)
    thread.start()
    thread.join()
    print(flush=True)
"""
COMMAND = [sys.executable, "-c", SPINNER]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads another process's clock")
def test_a_cpu_clock_counts_all_threads_of_another_process():
    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:

        def call():
            worker.stdin.write(b"\n")
            worker.stdin.flush()
            worker.stdout.readline()

        assert seconds_on(CpuClock([worker.pid]), call) >= 0.1


def test_a_command_counts_once_it_has_ended():
    def run():
        subprocess.run(COMMAND, input=b"\n", capture_output=True, check=True)

    assert seconds_on(cpu_of_ended_children, run) >= 0.1
