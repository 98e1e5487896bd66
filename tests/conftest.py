import contextlib
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from zch.serving.launch import local_workers

# A run in the background starts with SIGINT ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No test may reach a cloud, or look for its credentials, whatever URL it gives.
os.environ |= {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}

# These run whole commands, examples and fleets. A test elsewhere can be marked `slow` too.
SLOW = ["chaos", "manual", "tools/bench", "client/test_trainer_examples.py"]
SLOW += ["group/test_group_launches.py", "checkpoint/test_object_stores.py"]
SLOW += ["power_loss", "server/resize", "client/test_trainer_failures.py", "frameworks"]
SLOW += ["tools/plan/test_plan_against_workers.py", "spill/test_spilling_workers.py"]


def pytest_itemcollected(item):
    if any(item.path.is_relative_to(Path(__file__).parent / part) for part in SLOW):
        item.add_marker(pytest.mark.slow)


def pytest_addoption(parser):
    parser.addoption("--emulate-gpu", action="store_true", help="Stand in for cuda:0.")
    parser.addoption(
        "--all-on-gpu",
        action="store_true",
        help="Put the tests' stores, workers and IDs on cuda:0, with the native backend.",
    )


def pytest_configure(config):
    if config.getoption("emulate_gpu"):
        import emulator

        emulator.install()
    if config.getoption("all_on_gpu"):
        config.pluginmanager.import_plugin("all_on_gpu")


def pytest_runtest_setup(item):
    is_emulated = item.config.getoption("emulate_gpu")
    if item.get_closest_marker("emulated") and not is_emulated:
        pytest.skip("it needs --emulate-gpu")
    if item.get_closest_marker("hardware") and is_emulated:
        pytest.skip("no emulation can show it")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            (pytest.fail if os.environ.get("ZCH_REQUIRE_CUDA") else pytest.skip)("no GPU")


@pytest.fixture
def start_workers(request):
    """Starts real worker processes on free loopback ports, and stops them after the test."""
    where = ["--device=cuda:0", "--backend=native"] * request.config.getoption("all_on_gpu")

    def start(world_size, flags=(), **options):
        is_replica = any(str(flag).startswith("--follow") for flag in flags)  # Never on a GPU.
        flags = flags if is_replica else [*where, *flags]
        return stack.enter_context(local_workers(world_size, flags=flags, **options))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def on_ranks():
    """Calls a function on each rank of a Gloo group. All fork from one import of torch."""
    from forked_ranks import run_ranks

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parent:
        yield lambda world_size, function, *args, **options: parent.submit(
            run_ranks, world_size, function, args, **options
        ).result()
