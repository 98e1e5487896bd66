"""PyTorch's habits under real DDP. One launch runs all checks, as a launch is slow."""

import json

import ddp_checks
import pytest
from trainer_support import torchrun

from zch.serving.launch import local_workers


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ddp")
    with local_workers(2) as workers:
        torchrun(ddp_checks.__file__, ",".join(workers.addresses), directory)
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("check", ddp_checks.CHECKS)
def test_under_ddp(results, check):
    for by_check in results:
        assert by_check[check] == "passed", by_check[check]
