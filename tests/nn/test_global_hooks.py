"""zch's hooks see every optimizer in the process, and leave alone all that is not zch's."""

import copy
import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import zch

ONE = torch.tensor([1])


def waiting():
    """A module whose gradients wait, and its StoreOptimizer."""
    store = zch.Store([zch.Table("t", 1, optimizer=zch.optim.SGD(1.0), init=zch.init.Zeros())])
    rows, sparse = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
    rows(ONE).sum().backward()
    return rows, sparse


class Idle(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        pass


class NoOperations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.namespace == "profiler", f"{operation} was called"
        return operation(*args, **kwargs or {})


def test_an_optimizer_without_anchors_is_left_as_it_is():
    _alive = waiting()
    parameters = list(torch.nn.Linear(1, 1).parameters())
    other, fewer = Idle(parameters), Idle(parameters[:1])
    before = {name: copy.copy(value) for name, value in vars(other).items()}
    with NoOperations():
        other.step()
        other.load_state_dict(other.state_dict())
    before["defaults"]["differentiable"] = False  # torch's own load adds it.
    assert vars(other) == before
    with pytest.raises(ValueError, match="doesn't match the size"):
        fewer.load_state_dict(other.state_dict())


def test_a_dense_optimizer_does_not_reach_another_stores_anchors():
    (first, _), (second, _) = waiting(), waiting()
    dense = torch.optim.SGD(first.parameters(), 0.1)
    second.anchor0.data.fill_(3)
    second.anchor0.grad.fill_(5)
    dense.step(), dense.zero_grad()
    assert (second.anchor0.item(), second.anchor0.grad.item()) == (3, 5)


def test_anchors_in_a_group_that_is_added_later_are_noticed():
    rows, sparse = waiting()
    dense = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
    dense.step()
    dense.add_param_group({"params": rows.parameters()})
    dense.step(), dense.zero_grad(), sparse.step()
    assert rows(ONE).item() == -1


def test_the_users_own_wrapper_and_hook_still_run():
    rows, _ = waiting()
    dense, calls = torch.optim.SGD(rows.parameters(), 0.1), []
    dense.zero_grad = lambda: calls.append("zero_grad")
    dense.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    dense.step(), dense.zero_grad()
    dense.load_state_dict({"inner": torch.optim.SGD(rows.parameters(), 0.5).state_dict()})
    assert (calls, dense.param_groups[0]["lr"]) == (["zero_grad"], 0.5)


def test_the_hooks_keep_nothing_alive():
    store = zch.Store([zch.Table("t", 1)])
    dense = torch.optim.SGD(zch.Embedding(store, "t").parameters(), 0.1)
    dense.step()
    references = weakref.ref(store), weakref.ref(dense)
    del store
    gc.collect()
    assert references[0]() is None
    dense.step(), dense.zero_grad()
    del dense
    assert references[1]() is None
