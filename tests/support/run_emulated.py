"""Runs the GPU's tests, and those of the store, on the emulator. Arguments go to pytest."""

import os
import subprocess
import sys

from emulator.library import environment_for

STORE = ["tests/store", "tests/golden", "tests/shard"]
KERNELS = ["tests/gpu/test_kernels_beside_the_host.py", "tests/gpu/test_gpu_input.py"]
MODEL = ["tests/store/test_store_against_model.py", "tests/store/test_same_bits.py"]
# Which sanitizer, if any, and which tests.
RUNS = [
    (None, ["-m", "cuda or emulated"]),
    (None, ["--all-on-gpu", "-m", "not slow", *STORE, "tests/nn"]),
    ("address", KERNELS),
    ("thread", KERNELS),
    ("address", ["--all-on-gpu", "-k", "not workers", *MODEL]),
]


def main():
    failed = False
    for sanitizer, tests in RUNS:
        print(f"== sanitizer: {sanitizer}; pytest {' '.join(tests)}", flush=True)
        environment = {**os.environ, **(environment_for(sanitizer) if sanitizer else {})}
        # A sanitizer ends the process, so its report must not wait in pytest's capture.
        command = ["-m", "pytest", "-q", "-n2", "--emulate-gpu", "--capture=sys", *tests]
        status = subprocess.call([sys.executable, *command, *sys.argv[1:]], env=environment)
        failed |= status != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
