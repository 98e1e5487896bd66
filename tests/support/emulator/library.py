"""Builds the kernels' source with g++ into a library that has the calls of CUDA's driver."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from zch.engine.cuda import compiler

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
BUILD = ROOT / "build" / "emulator"
COMPILER = os.environ.get("CXX", "g++")
SANITIZERS = {
    "": ([], []),
    "address": (["-fsanitize=address,undefined", "-fno-sanitize-recover=all"], ["-DEMULATE_ASAN"]),
    "thread": (["-fsanitize=thread"], ["-DEMULATE_TSAN"]),
}
FLAGS = ["-std=c++20", "-O2", "-g1", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-Wall"]
FLAGS += ["-U_FORTIFY_SOURCE", f"-I{HERE}"]


def build(sources=None):
    """For the sanitizer that `environment_for` has loaded into this process, if any."""
    from emulator.signatures import kernels

    sources, sanitizer = sources or compiler.sources(), os.environ.get("ZCH_EMULATOR_SANITIZER", "")
    own = [path.read_text() for path in sorted(HERE.glob("*.?pp"))]
    key = hashlib.sha256(repr((sources, own, FLAGS, SANITIZERS[sanitizer])).encode()).hexdigest()
    path = BUILD / key[:16] / "libcuda.so.1"
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(sources, kernels(), *SANITIZERS[sanitizer], path)
    return path


def planted(file, right, wrong):
    """The sources, with one fault."""
    sources = compiler.sources()
    assert sources[file].count(right) == 1, f"{file} no longer has `{right}` just once"
    return {**sources, file: sources[file].replace(right, wrong)}


def _compile(sources, kernels, instrumenting, telling, path):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        for name, text in sources.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)
        lines = [f'#include "{name}"' for name in sources if name.endswith(".cu")]
        lines = ['#include "cuda.hpp"', *lines, *(f"EMULATE({name})" for name in kernels)]
        Path(folder, "kernels.cpp").write_text("\n".join(lines))
        plain = [HERE / "grid.cpp", HERE / "driver.cpp", f"-I{ROOT / 'csrc'}", *telling]
        link = ["-shared", "-pthread", "-Wl,-Bsymbolic", "-o", "library"]
        for arguments in (
            ["-I.", *instrumenting, "-c", "kernels.cpp"],
            ["kernels.o", *plain, *link],
        ):
            subprocess.run([COMPILER, *FLAGS, *arguments], cwd=folder, env=environment, check=True)
        Path(folder, "library").replace(path)


def environment_for(sanitizer):
    """Python is built without one, so its runtime must be loaded first."""
    runtimes = {"address": ["libasan.so", "libubsan.so"], "thread": ["libtsan.so"]}[sanitizer]
    paths = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in (*runtimes, "libstdc++.so")
    ]
    return {
        "ZCH_EMULATOR_SANITIZER": sanitizer,
        "LD_PRELOAD": " ".join(paths),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        # Only the kernels are instrumented, so what TSan sees of other code is half a picture.
        "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1:report_thread_leaks=0:"
        "ignore_interceptors_accesses=1:detect_deadlocks=0:report_mutex_bugs=0:die_after_fork=0",
    }


class Driver:
    """As `cuda.bindings.driver`. That itself would load a real driver, where there is one."""

    def __init__(self, path):
        from cuda.bindings.driver import CUresult

        self.CUresult, self._library = CUresult, ctypes.CDLL(str(path))

    def __getattr__(self, name):
        function = getattr(self._library, name)
        has_result = name not in ("cuInit", "cuCtxPushCurrent", "cuLaunchKernel", "cuMemFreeHost")

        def call(*arguments):
            words = [ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments]
            result = ctypes.c_int64()
            status = function(*[ctypes.byref(result)] * has_result, *words)
            return self.CUresult(status), *[result.value] * has_result

        setattr(self, name, call)
        return call
