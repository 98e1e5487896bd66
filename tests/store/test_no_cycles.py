import gc

import pytest
import torch

import zch


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_step_leaves_nothing_for_the_cycle_collector(world_size):
    """A batch's buffers are recycled only if they are freed at once."""
    store, ids = zch.Store([zch.Table("t", 4)], world_size=world_size), torch.arange(100)

    def step():
        store.update({"t": (ids, store.lookup({"t": ids})["t"])})

    step()
    gc.collect()
    gc.disable()
    try:
        step()
        assert gc.collect() == 0
    finally:
        gc.enable()
