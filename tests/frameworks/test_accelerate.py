"""The Accelerate example resumes to the digest of an unbroken run."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

accelerate = pytest.importorskip("accelerate")

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "with_accelerate.py"


def run_example(state, epochs):
    """As one rank under torchrun, whose process group exists already."""
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    if size > 1:
        os.environ |= {name: str(number) for name, number in numbers.items()}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "OMP_NUM_THREADS": "1"}
    sys.argv = [str(EXAMPLE), str(state), f"--epochs={epochs}"]
    accelerate.Accelerator.end_training = lambda _: None  # It would end the test's own group.
    with contextlib.redirect_stdout(printed := io.StringIO()):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return printed.getvalue()


def broken_and_unbroken(folder):
    runs = ("broken", 1), ("broken", 3), ("unbroken", 3)
    return [run_example(folder / name, epochs) for name, epochs in runs]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resumed_run(ranks, on_ranks, tmp_path):
    first, resumed, unbroken = on_ranks(ranks, broken_and_unbroken, tmp_path)[0]
    assert first.startswith(f"step {8 // ranks},") and resumed == unbroken
    assert unbroken.startswith(f"step {24 // ranks},")
