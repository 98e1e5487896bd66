"""Models train, clip, save and resume under FSDP2, at the root and on parts."""

import json

import fsdp_checks
import pytest
from trainer_support import torchrun

import zch
from zch.serving.launch import local_workers


@pytest.mark.parametrize("check", fsdp_checks.CHECKS)
def test_on_one_rank(lone_rank, check, tmp_path):
    fsdp_checks.CHECKS[check](zch.Store(fsdp_checks.TABLES), tmp_path)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """One launch runs all checks, as a launch is slow."""
    directory = tmp_path_factory.mktemp("fsdp")
    with local_workers(1) as workers:
        torchrun(fsdp_checks.__file__, ",".join(workers.addresses), directory)
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("check", fsdp_checks.CHECKS)
def test_on_two_ranks(results, check):
    for by_check in results:
        assert by_check[check] == "passed", by_check[check]
