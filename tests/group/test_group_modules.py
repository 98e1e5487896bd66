"""PyTorch's habits, under DDP and FSDP2, on a store that is sharded over the same ranks."""

import ddp_checks
import fsdp_checks
import pytest
from group_support import group_store


def check_ddp(name):
    ddp_checks.Model.reads_unused_tables = True
    with group_store(ddp_checks.TABLES) as store:
        ddp_checks.CHECKS[name](store)


@pytest.mark.parametrize("name", [name for name in ddp_checks.CHECKS if name != "embedded store"])
def test_under_ddp(name, on_ranks):
    on_ranks(2, check_ddp, name)


def check_fsdp(name, folder):
    with group_store(fsdp_checks.TABLES) as store:
        fsdp_checks.CHECKS[name](store, folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", fsdp_checks.CHECKS)
def test_under_fsdp(name, on_ranks, tmp_path):
    on_ranks(2, check_fsdp, name, tmp_path)
