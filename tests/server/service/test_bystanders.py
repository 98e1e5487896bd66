"""A client that changes nothing leaves the trainer alone."""

import pytest
import torch

import zch

TABLES = [zch.Table("t", 2, ttl=10)]
STEP = {"t": ([1, 2], torch.ones(2, 2))}


def test_a_reader_that_comes_first_does_not_choose_the_seed(start_workers):
    addresses = start_workers(2).addresses
    with zch.connect(addresses) as reader, zch.connect(addresses, TABLES, seed=7):
        expected = zch.Store(TABLES, seed=7).lookup({"t": range(50)})["t"]
        assert torch.equal(reader.lookup({"t": range(50)})["t"], expected)
        assert reader.seed == 7


def test_a_refused_call_does_not_depose_the_writer(start_workers, tmp_path):
    addresses = start_workers(2).addresses
    with zch.connect(addresses, TABLES) as writer, zch.connect(addresses) as other:
        writer.update(STEP, clock=1000)
        writer.save(tmp_path)
        shard = max(tmp_path.glob("shard-*"), key=lambda path: path.stat().st_size)
        shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")
        for clock, message in ((0, "never decreases"), (10**9, "leaps")):
            with pytest.raises(zch.InvalidInput, match=message):
                other.update(STEP, clock=clock)
        with pytest.raises(zch.CheckpointError, match=shard.name):
            other.restore(tmp_path)
        writer.update(STEP)
        assert other.step == 2
