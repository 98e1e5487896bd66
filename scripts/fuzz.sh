#!/usr/bin/env bash
# Runs tests/fuzz on a build of the native module with ASan and UBSan. It needs Linux and GCC.
# ZCH_FUZZ_ROUNDS and ZCH_FUZZ_SEED choose the inputs. Arguments go to pytest.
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
import sys
from pathlib import Path

path = Path(sys.argv[1]).resolve()
spec = importlib.util.spec_from_file_location("zch._native", path)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

import pytest
from zch.core.native import core

mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
if Path(core.__file__) != path or {m for m in mapped if Path(m).name == path.name} != {str(path)}:
    sys.exit(f"zch loaded another native module than {path}")
if not all(symbol in path.read_bytes() for symbol in (b"__asan_report", b"__ubsan_handle")):
    sys.exit(f"{path} was built without the sanitizers; delete its directory")
print(f"fuzzing {path}", flush=True)
# A sanitizer ends the process, so its report must not wait in pytest's capture.
sys.exit(pytest.main(["tests/fuzz", "--capture=sys", *sys.argv[2:]]))
PYTHON
