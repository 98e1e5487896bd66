"""A dead trainer's last request may land after its successor has read `store.step`."""

import functools

import pytest
import torch

import zch
from zch.store import client_of

TABLES = [zch.Table("t", 2)]
BATCH = {"t": (torch.arange(50), torch.ones(50, 2))}


def test_the_successor_is_told_rather_than_apply_the_batch_twice(start_workers):
    addresses = start_workers(2).addresses
    on_its_way = []

    with zch.connect(addresses, TABLES) as dead, zch.connect(addresses) as successor:
        quick, slow = (shard.batches for shard in client_of(dead).transport.shards)

        def arrive(*request, prepare=quick.prepare):
            prepare(*request).result()
            return prepare(*request)

        def die(*request, prepare=slow.prepare):
            on_its_way.append(functools.partial(prepare, *request))
            raise SystemExit

        quick.prepare, slow.prepare = arrive, die
        with pytest.raises(SystemExit):
            dead.update(BATCH)
        assert successor.step == 0
        on_its_way[0]().result()

        with pytest.raises(zch.OutOfStep, match=r"step 1 .* after store\.step had given 0"):
            successor.update(BATCH)
        assert successor.step == 1
        successor.update(BATCH)

        reference = zch.Store(TABLES)
        reference.update(BATCH)
        reference.update(BATCH)
        assert successor.digest() == reference.digest()
