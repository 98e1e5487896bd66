"""The emulator finds the faults that it is there for, planted in the kernels' own source."""

import json
import os
import subprocess
import sys

import pytest
import torch
from gpu_support import GPU, counting

from zch.engine.cuda import structs
from zch.engine.cuda.startup import checked_gpu

pytestmark = pytest.mark.emulated

PROGRAM = """
import json, sys, emulator
from emulator import device, library
from zch.engine.cuda import driver, startup
emulator.install()
planted = library.Driver(library.build(library.planted(*json.load(sys.stdin))))
driver._driver = lambda: planted
startup.checked_gpu(device.GPU)
"""
OVERRUN = "cuda/copy.cu", "if (first >= count) return;", "if (first > count + 3) return;"
MISALIGNED = "cuda/quad.hpp", "% sizeof(Quad) == 0", "% sizeof(float) == 0"
NO_SYNC = "cuda/sum.cu", "quads[i];\n    __syncthreads();", "quads[i];"
NO_WARP_SYNC = "cuda/update.cu", "__syncwarp(team.lanes());", ""
NO_ATOMIC = "cuda/map.cu", "atomicAdd(unknown, 1ULL)", "++*unknown"
NO_SHARED_ATOMIC = (
    "cuda/sort.cu",
    "atomicAdd(&own[digit.of(entries.keys[e])], 1)",
    "++own[digit.of(entries.keys[e])]",
)
HALF_A_BARRIER = "cuda/sum.cu", "float sum = -0.0f;", "float sum = -0.0f; if (quad) return;"


def outcome(sanitizer, fault):
    from emulator.library import environment_for

    environment = {**os.environ, **(environment_for(sanitizer) if sanitizer else {})}
    environment["PYTHONPATH"] = environment["PYTHONPATH"].partition(os.pathsep)[2]  # No `site`.
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.run(
        command, input=json.dumps(fault), env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"),
    [
        ("address", OVERRUN, "heap-buffer-overflow"),
        ("address", MISALIGNED, "misaligned address"),
        (None, NO_SYNC, "the summed gradients differ"),
        (None, HALF_A_BARRIER, "a barrier that others never reach"),
        ("thread", NO_WARP_SYNC, "data race"),
        ("thread", NO_ATOMIC, "data race"),
        ("thread", NO_SHARED_ATOMIC, "data race"),
    ],
    ids=["overrun", "misaligned", "sync", "barrier", "warp sync", "atomic", "shared atomic"],
)
def test_a_planted_fault(sanitizer, fault, report):
    result = outcome(sanitizer, fault)
    assert result.returncode != 0 and report in result.stderr, result.stderr
    assert sanitizer is None or fault[0] in result.stderr


def test_a_launch_with_wrong_arguments():
    gpu = checked_gpu(GPU)
    counts, floats = gpu.full(4, 0, torch.int32), gpu.empty(4, torch.float32)
    entries = structs.Entries(0, gpu.empty(0, torch.int64), counts)
    for kernel, arguments, message in [
        ("scan_lines", (counts, 4), "takes 3 arguments"),
        ("scan_lines", (floats, 4, counts), "counts must be torch.int32"),
        ("scan_lines", (counts.cpu(), 4, counts), "must be on the GPU"),
        ("scan_lines", (counts, 4.0, counts), "columns must be"),
        ("count_digits", (entries, structs.Routing(1, 1, 1), counts), "digit is no"),
    ]:
        with pytest.raises(AssertionError, match=message):
            gpu.run_warps(kernel, 1, *arguments)


def test_the_device_refuses_to_mix_and_counts_each_wait():
    ids = torch.arange(4, device=GPU)
    with pytest.raises(RuntimeError, match="same device"):
        ids + torch.arange(4)
    with pytest.raises(TypeError):
        ids.numpy()
    waits = [ids.tolist, ids.cpu, ids.sum().item, ids.nonzero, lambda: bool(ids.any())]
    waits += [lambda: ids[ids > 1], lambda: ids[torch.arange(2)], torch.arange(4).cuda]
    for wait in waits:
        with counting() as counts:
            wait()
        assert counts["waits"] == 1
    copy = torch.empty(4, dtype=torch.int64, pin_memory=True).copy_(ids, non_blocking=True)
    assert copy.tolist() != [0, 1, 2, 3]
    torch.cuda.synchronize()
    assert copy.tolist() == [0, 1, 2, 3]
