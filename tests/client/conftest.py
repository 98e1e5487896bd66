import contextlib

import pytest
from trainer_support import TABLES

import zch
from zch.serving.launch import local_workers


@pytest.fixture(scope="session")
def team_workers():
    with local_workers(2) as workers:
        yield workers


@pytest.fixture
def team(team_workers, tmp_path):
    """Connects a set of trainers. Without `addresses`, to shared workers that it first resets."""
    zch.Store(TABLES).save(tmp_path / "blank")
    with contextlib.ExitStack() as stack:

        def connect(trainers, addresses=None, **options):
            if addresses is None:
                addresses = team_workers.addresses
                with zch.connect(addresses) as store:
                    store.restore(tmp_path / "blank")
            return [
                stack.enter_context(
                    zch.connect(addresses, TABLES, rank=rank, trainers=trainers, **options)
                )
                for rank in range(trainers)
            ]

        yield connect
