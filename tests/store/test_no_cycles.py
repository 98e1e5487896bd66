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
    while gc.collect():  # What earlier tests left may take several rounds.
        pass
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step()
        gc.collect()
        assert [type(x) for x in gc.garbage if str(type(x).__module__).startswith("zch")] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
