import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="session")
def on_ranks():
    """Calls a function on each rank of a gloo group. All fork from one import of TorchRec."""
    from forked_ranks import run_ranks

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parent:
        yield lambda world_size, function, *args: parent.submit(
            run_ranks, world_size, function, args
        ).result()
