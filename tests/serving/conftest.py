from types import SimpleNamespace

import pytest
import torch
from gateway_support import KNOWN, TABLES, gateway
from processes import served_address

import zch
from zch.serving.launch import local_workers


@pytest.fixture(scope="module")
def served():
    """Two workers, a trainer's store on them, and a gateway."""
    with (
        local_workers(2) as workers,
        gateway(workers.addresses) as process,
        zch.connect(workers.addresses, TABLES, seed=5) as store,
    ):
        known = torch.cat([torch.tensor(KNOWN), zch.ids_of(["café"])])
        random = torch.Generator().manual_seed(0)
        store.update(
            {t.name: (known, torch.randn(len(known), t.dim, generator=random)) for t in TABLES[:2]}
        )
        yield SimpleNamespace(
            store=store, workers=workers.addresses, address=served_address(process)
        )
