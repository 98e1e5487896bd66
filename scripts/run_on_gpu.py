"""`make test-gpu`: all checks that need a GPU, in under ten minutes. Arguments go to pytest.

It builds this checkout for the Python that runs it, without a network and without changing that
Python's environment. A stage that fails or runs out of time does not stop the next.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / "build" / "gpu"
SITE = HOME / "site"
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
    "PATH": f"{SITE / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}:"
    + f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin",
    "PYTHONUNBUFFERED": "1",
    "ZCH_REQUIRE_CUDA": "1",
}
TOTAL_SECONDS = 560

PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
START_UP = "import zch; zch.Store([zch.Table('t', 4)], device='cuda:0', backend='native')"


class Stage(NamedTuple):
    name: str
    least_seconds: int  # It is sure of these, and may use all that later stages are not sure of.
    command: list[str]


def run(command: list[str], seconds: float) -> str:
    """Not in the checkout's root, whose own `zch` has no native module."""
    process = subprocess.Popen(command, cwd=HOME, env=ENVIRONMENT, start_new_session=True)
    try:
        return "FAILED" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return f"FAILED: it took over {seconds:.0f} s"
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGINT)  # pytest then reports what has failed so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(6)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def install(end: float) -> None:
    shutil.rmtree(SITE, ignore_errors=True)
    HOME.mkdir(parents=True, exist_ok=True)
    folder = os.environ.get("WHEELS")
    wheels = sorted(map(str, Path(folder).resolve().glob("*.whl"))) if folder else []
    own = ["--no-build-isolation", f"--config-settings=build-dir={HOME / 'cmake'}", str(ROOT)]
    commands = [[*PIP, "--upgrade", f"--target={SITE}", *what] for what in (wheels, own) if what]
    imports = "import torch, pytest_timeout, xdist, hypothesis, zch.store, zch_server.main"
    for command in [*commands, [sys.executable, "-c", imports]]:
        if (outcome := run(command, end - time.monotonic())) != "passed":
            sys.exit(f"== install: {outcome}. WHEELS names a folder of wheels for what is missing.")


def stages() -> list[Stage]:
    processes = min(8, os.cpu_count() or 1)
    pytest = [sys.executable, "-m", "pytest", "-q", f"-n{processes}", "--tb=short", "--timeout=90"]
    pytest += sys.argv[1:]
    own, store = (
        [str(ROOT / "tests" / folder) for folder in folders]
        for folders in (["gpu", "engine", "nn", "torchrec_adapter"], ["store", "golden"])
    )
    # With torch's cache of memory, an overrun would land in memory that is ours.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
    # The bindings ask the driver for functions that it may lack, which is no fault.
    sanitizer += ["--report-api-errors=no", "--launch-timeout=0"]
    checked = ["--error-exitcode=1", sys.executable, "-c", START_UP]
    return [
        Stage("tests", 120, [*pytest, "-m", "cuda", *own]),
        Stage("the store's tests", 60, [*pytest, "--all-on-gpu", *store]),
        *(
            Stage(tool, 25, [*sanitizer, f"--tool={tool}", *checked])
            for tool in ("memcheck", "racecheck", "synccheck")
        ),
        Stage("benchmark", 130, ["zch", "bench", "gpu", f"--json={HOME / 'bench.json'}"]),
    ]


def main() -> None:
    end, outcomes, waiting = time.monotonic() + TOTAL_SECONDS, {}, stages()
    install(end)
    while waiting:
        stage = waiting.pop(0)
        print(f"== {stage.name}", flush=True)
        left = end - time.monotonic()
        seconds = left - sum(later.least_seconds for later in waiting)
        outcomes[stage.name] = run(stage.command, min(max(seconds, stage.least_seconds), left))
    for name, outcome in outcomes.items():
        print(f"== {name}: {outcome}")
    sys.exit(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    main()
