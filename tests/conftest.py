import contextlib
import os
import signal
from pathlib import Path

import pytest

from zch.serving.launch import local_workers

# A run in the background starts with SIGINT ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


# These run whole commands, examples and fleets. A test elsewhere can be marked `slow` too.
SLOW = ["chaos", "manual", "tools/bench", "client/test_trainer_examples.py"]


def pytest_itemcollected(item):
    if any(item.path.is_relative_to(Path(__file__).parent / part) for part in SLOW):
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            (pytest.fail if os.environ.get("ZCH_REQUIRE_CUDA") else pytest.skip)("no GPU")


@pytest.fixture
def start_workers():
    """Starts real worker processes on free loopback ports, and stops them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda world_size, **options: stack.enter_context(
            local_workers(world_size, **options)
        )
