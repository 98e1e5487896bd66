import contextlib

import pytest
from raw_client import RawClient
from service_helpers import SEED, TABLES

import zch
from zch.serving.launch import local_workers


@pytest.fixture(scope="session")
def shared_workers():
    with local_workers(3) as workers:
        yield workers


@pytest.fixture
def addresses(shared_workers, tmp_path):
    """Three workers at step 0 of TABLES. A restore resets them far faster than a restart."""
    zch.Store(TABLES, seed=SEED).save(tmp_path / "blank")
    with zch.connect(shared_workers.addresses) as store:
        store.restore(tmp_path / "blank")
    return shared_workers.addresses


@pytest.fixture
def closing():
    """Closes what it is given, after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def store(addresses, closing):
    return closing(zch.connect(addresses, TABLES))


@pytest.fixture
def reader(addresses, closing):
    return closing(zch.connect(addresses))


@pytest.fixture
def raw(addresses, closing):
    return closing(RawClient(addresses))


@pytest.fixture
def embedded():
    return zch.Store(TABLES, seed=SEED)
