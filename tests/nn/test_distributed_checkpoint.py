"""torch.distributed.checkpoint saves and loads both optimizers, and takes no step."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from twin_models import assert_agree, loss_of, twins

import zch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

DENSE = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.05),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.5),
    "adam": lambda p: torch.optim.Adam(p, lr=0.05),
    "adagrad": lambda p: torch.optim.Adagrad(p, lr=0.05),
    "head only": lambda p: torch.optim.Adam(list(p)[2:], lr=0.05),
}


def state_of(model, optimizers):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizers), strict=True))


def load(path, model, optimizers, strict=True):
    state = state_of(model, optimizers)
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model,
        optimizers,
        model_state_dict=state["model"],
        optim_state_dict=state["optim"],
        options=StateDictOptions(strict=strict),
    )


# Adagrad cannot load the empty state that an anchor gets when the StoreOptimizer comes last.
@pytest.mark.parametrize(
    ("dense", "order"), [(d, o) for d in DENSE for o in (1, -1) if (d, o) != ("adagrad", 1)]
)
@pytest.mark.parametrize("idle", [(), ("ad", "zone")])
def test_training_resumes(tmp_path, dense, order, idle):
    first, second = (twins("Adam", idle=idle)[0] for _ in range(2))
    for run in (first, second):
        run.dense = DENSE[dense](run.model.parameters())
    for number, group in enumerate(first.sparse.param_groups):
        group["lr"] = 0.01 * (number + 1)
    first.train(range(3))
    dcp.save(state_of(first.model, [first.dense, first.sparse][::order]), checkpoint_id=tmp_path)
    first.store.save(tmp_path / "rows")

    second.store.restore(tmp_path / "rows")
    # Beside any optimizer with state, torch takes plain SGD's lack of it for a loss.
    load(tmp_path, second.model, [second.dense, second.sparse][::order], strict=dense != "sgd")
    assert (first.store.step, second.store.step) == (3, 3)
    for run in (first, second):
        run.train(range(3, 6))
    assert second.store.digest() == first.store.digest()
    assert_agree(first, second, 0)
    assert second.dense.param_groups[0].keys() == first.dense.param_groups[0].keys()


def test_a_state_may_be_taken_while_gradients_wait():
    ours, theirs = twins()
    loss_of(ours.model, 0).backward()
    get_state_dict(ours.model, [ours.dense, ours.sparse])
    ours.step()
    theirs.train([0])
    assert_agree(ours, theirs)


def test_managed_slots_round_trip(tmp_path):
    def build():
        slots = zch.ManagedCollisionHash(100)
        model = torch.nn.Sequential(slots, torch.nn.Embedding(slots.num_slots, 2))
        return model, [torch.optim.Adam(model.parameters())]

    (first, optimizers), second = build(), build()
    ids = torch.arange(100) * 7919
    rows = first(ids)
    dcp.save(state_of(first, optimizers), checkpoint_id=tmp_path)
    load(tmp_path, *second)
    assert torch.equal(second[0].eval()(ids), rows)
