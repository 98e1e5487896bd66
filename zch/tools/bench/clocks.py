"""CPU time, summed over the processes that share some work."""

import ctypes
import os
import resource
import time
from collections.abc import Iterable


def _clock_id_of(pid: int) -> int:
    """For `time.clock_gettime`. It counts nanoseconds, where /proc/PID/stat counts ticks."""
    clock_id = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock_id)):
        raise OSError(error, f"cannot read the CPU time of process {pid}: {os.strerror(error)}")
    return clock_id.value


class CpuClock:
    """The CPU seconds of all threads of this process and, on Linux, of some others."""

    def __init__(self, other_pids: Iterable[int] = (), own: bool = True) -> None:
        self._clocks = [time.CLOCK_PROCESS_CPUTIME_ID] * own + list(map(_clock_id_of, other_pids))

    def __call__(self) -> float:
        return sum(map(time.clock_gettime, self._clocks))


def cpu_of_ended_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
