import contextlib

import pytest

from zch.rpc.launch import local_workers


@pytest.fixture
def start_workers():
    """Starts real worker processes on free loopback ports, and stops them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda world_size, **options: stack.enter_context(
            local_workers(world_size, **options)
        )
