#!/usr/bin/env bash
# Runs a Python module on a build of the native module with ASan and UBSan. It needs Linux and GCC.
# The arguments are the module's name and its own arguments.
set -euo pipefail

build=build/fuzz
compiler=${CXX:-g++}
flags="-O1 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined -fno-sanitize-recover=all"
cmake -S . -B $build -G Ninja --log-level=WARNING -DSKBUILD=2 -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS="$flags" -DPython_EXECUTABLE="$(command -v python)" \
  -Dnanobind_DIR="$(python -m nanobind --cmake_dir)"
cmake --build $build

# Python does not link libstdc++, and ASan must find it at start-up to intercept exceptions.
preload="$($compiler -print-file-name=libasan.so) $($compiler -print-file-name=libstdc++.so)"
export ZCH_FUZZ_ROUNDS=${ZCH_FUZZ_ROUNDS:-25}
# Python frees little at exit, so leaks are not looked for. One oversized allocation ends the run.
export ASAN_OPTIONS=detect_leaks=0:max_allocation_size_mb=256:hard_rss_limit_mb=4096
export UBSAN_OPTIONS=print_stacktrace=1

LD_PRELOAD=$preload python - $build/_native.*.so "$@" <<'PYTHON'
import importlib.util
import runpy
import sys
from pathlib import Path

path = Path(sys.argv[1]).resolve()
spec = importlib.util.spec_from_file_location("zch._native", path)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

from zch.core.native import core

mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
if Path(core.__file__) != path or {m for m in mapped if Path(m).name == path.name} != {str(path)}:
    sys.exit(f"zch loaded another native module than {path}")
if not all(symbol in path.read_bytes() for symbol in (b"__asan_report", b"__ubsan_handle")):
    sys.exit(f"{path} was built without the sanitizers; delete its directory")
print(f"fuzzing {path}", flush=True)
# The guided fuzzer instruments zch's Python code as that is imported.
for name in [name for name in sys.modules if name.split(".")[0] == "zch" and name != spec.name]:
    del sys.modules[name]
sys.argv = sys.argv[2:]
sys.path.insert(0, "tests/support")
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
PYTHON
