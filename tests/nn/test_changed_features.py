"""Saved states still load after features have come or gone, and after an upgrade."""

import copy
import lzma
import pickle
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from saved_models import DECLARATIONS, Run
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.testing import assert_close

import zch

RELEASED = Path(__file__).parent / "fixtures" / "first-release"
ADDED = {
    "first in a collection": {"pooled": ("geo", "item", "user")},
    "last in a collection": {"pooled": ("item", "user", "geo")},
    "as a module": {"single": ("geo", "shop")},
    "in both places": {"pooled": ("item", "geo", "user"), "single": ("shop", "ad", "day")},
}
DENSE = {
    "sgd": partial(torch.optim.SGD, lr=0.01),
    "momentum": partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.1),
    "adagrad": partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
    "adamw": torch.optim.AdamW,
    "adafactor": torch.optim.Adafactor,
    "rmsprop": torch.optim.RMSprop,
}


def resume(run, rows, states, order=1):
    run.store.restore(rows, tables=run.tables)
    for name, part in list(run.parts.items())[::order]:
        part.load_state_dict(copy.deepcopy(states[name]))
    return run


def dense_state(run):
    return [run.dense.state.get(p) for p in (*run.model.head.parameters(), run.model.scale)]


@pytest.mark.parametrize("dense", DENSE)
@pytest.mark.parametrize("added", ADDED)
def test_training_goes_on_after_a_feature_is_added(added, dense, tmp_path):
    old = Run(dense=DENSE[dense]).train(3)
    old.store.save(tmp_path, extra=old.states())
    new = resume(Run(dense=DENSE[dense], **ADDED[added]), tmp_path, zch.load_extra(tmp_path), -1)
    assert new.store.stats()["geo"].rows == 0
    assert_close(new.train(1).dense_weights(), old.train(1).dense_weights(), atol=0, rtol=0)
    assert new.store.stats()["geo"].rows > 0


@pytest.mark.parametrize(
    "changed",
    [
        {"pooled": ("user",)},
        {"pooled": ("shop", "item", "user")},  # As many anchors as before, but one has moved.
        {"pooled": ("item",), "single": ("shop", "geo", "ad")},
    ],
    ids=str,
)
def test_dense_parameters_keep_their_state_when_anchors_go_or_move(changed, tmp_path):
    old = Run().train(3)
    old.store.save(tmp_path)
    new = Run(**changed)
    del new.parts["sparse"]  # It was made without the tables that the restore brings back.
    resume(new, tmp_path, old.states())
    assert_close(dense_state(new), dense_state(old), atol=0, rtol=0)
    new.train(1)


def test_frozen_tables_and_layers_have_no_state_to_go_by(tmp_path):
    old, new = Run(), Run(**ADDED["first in a collection"])
    for run in (old, new):
        run.model.pooled.requires_grad_(False)
        run.model.head.weight.requires_grad_(False)
    old.train(3).store.save(tmp_path)
    assert_close(dense_state(resume(new, tmp_path, old.states())), dense_state(old))


def test_names_and_several_groups(tmp_path):
    old, new = Run(), Run(**ADDED["in both places"])
    for run in (old, new):
        named = list(run.model.named_parameters())
        groups = [[pair for pair in named if ("head" in pair[0]) == head] for head in (True, False)]
        run.dense = run.parts["dense"] = torch.optim.Adam([{"params": g} for g in groups])
    names = copy.copy(new.dense.param_groups[1]["param_names"])
    old.dense.param_groups[1]["lr"] = 0.5
    old.train(3).store.save(tmp_path)
    assert_close(dense_state(resume(new, tmp_path, old.states())), dense_state(old))
    assert [new.dense.param_groups[1][key] for key in ("lr", "param_names")] == [0.5, names]


def test_states_that_cannot_be_told_apart_are_refused_with_a_remedy():
    store = zch.Store([zch.Table(name, 2) for name in "abc"])
    a, b, c = (next(zch.Embedding(store, name).parameters()) for name in "abc")
    trained, frozen = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
    old, new = torch.optim.Adam([a, trained, frozen]), torch.optim.Adam([a, b, trained, frozen, c])
    trained.grad = torch.ones(2)
    old.step()
    with pytest.raises(zch.InvalidInput, match=r'from state\["param_groups"\]\[0\]\["params"\]'):
        new.load_state_dict(state := old.state_dict())
    state["param_groups"][0]["params"].remove(0)
    new.load_state_dict(state)
    assert_close(dict(new.state), dict(old.state))


def test_a_change_of_dense_parameters_is_still_refused():
    old, new = Run().train(1), Run(**ADDED["in both places"]).train(1)
    new.model.head = torch.nn.Linear(4, 1, bias=False)
    with pytest.raises(ValueError, match="doesn't match the size"):
        torch.optim.Adam(new.model.parameters()).load_state_dict(old.dense.state_dict())
    with pytest.raises(RuntimeError, match=r'Unexpected key\(s\) in state_dict: "head.bias"'):
        new.model.load_state_dict(old.model.state_dict())
    stepless = {k: v for k, v in old.model.state_dict().items() if k != "pooled._extra_state"}
    with pytest.raises(
        RuntimeError, match=r'Missing key\(s\) in state_dict: "pooled._extra_state"'
    ):
        old.model.load_state_dict(stepless)


def test_lbfgs_keeps_its_state_with_an_anchor():
    rows, layer = zch.Embedding(zch.Store([zch.Table("t", 2)]), "t"), torch.nn.Linear(2, 1)
    old, new = (torch.optim.LBFGS([*rows.parameters(), *layer.parameters()]) for _ in range(2))

    def loss():
        old.zero_grad()
        (value := (layer(rows([1])) - 1).square().sum()).backward()
        return value

    old.step(loss)
    new.load_state_dict(old.state_dict())
    assert_close(new.state[rows.anchor0]["d"], old.state[rows.anchor0]["d"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_after_a_feature_is_added(tmp_path):
    old, new = Run().train(3), Run(**ADDED["in both places"])
    saved = get_state_dict(old.model, [old.sparse, old.dense])
    dcp.save(dict(enumerate(saved)), checkpoint_id=tmp_path / "dense")
    old.store.save(tmp_path / "rows")
    new.store.restore(tmp_path / "rows", tables=new.tables)
    state = dict(enumerate(get_state_dict(new.model, [new.sparse, new.dense])))
    partly = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=tmp_path / "dense", planner=partly)
    set_state_dict(
        new.model,
        [new.sparse, new.dense],
        model_state_dict=state[0],
        optim_state_dict=state[1],
        options=StateDictOptions(strict=False),
    )
    assert_close(new.train(1).dense_weights(), old.train(1).dense_weights(), atol=0, rtol=0)


@pytest.mark.parametrize("added", [{}, *ADDED.values()], ids=str)
def test_the_first_releases_states_load(added):
    run = resume(Run(**added), RELEASED / "rows", torch.load(RELEASED / "states.pt"))
    assert {g["table"]: g["lr"] for g in run.sparse.param_groups}["item"] == 0.25
    assert_close(run.train(1).dense_weights(), torch.load(RELEASED / "next_weights.pt"))


def test_the_first_releases_pickles_load():
    with lzma.open(RELEASED / "pickles.xz") as file:
        declarations, slots, given = pickle.load(file)
    assert declarations == DECLARATIONS and declarations[-1].weighted
    assert slots.eval()(torch.arange(50)).tolist() == given


@pytest.mark.parametrize("made", ["embedded", "loaded", "connected"])
def test_a_restore_that_removes_a_declared_table_warns(made, tmp_path, start_workers):
    tables = [zch.Table("old", 2), zch.Table("new", 2)]
    zch.Store(tables[:1]).save(tmp_path)
    make = {
        "embedded": lambda: zch.Store(tables),
        "loaded": lambda: zch.Store.load(tmp_path, tables=iter(tables)),
        "connected": lambda: zch.connect(start_workers(1).addresses, tables),
    }
    with make[made]() as store:
        for _ in range(2):  # The remedy declares it again.
            with pytest.warns(RuntimeWarning, match=r"removed the declared tables \['new'\]"):
                store.restore(tmp_path)
            with warnings.catch_warnings(action="error"):
                store.restore(tmp_path)
                store.restore(tmp_path, tables=tables)
            assert store.stats()["new"].rows == 0


def test_a_restore_may_silently_remove_what_only_another_checkpoint_had(tmp_path):
    for name in "ab":
        zch.Store([zch.Table(name, 2)]).save(tmp_path / name)
    store = zch.Store.load(tmp_path / "a")
    with warnings.catch_warnings(action="error"):
        store.restore(tmp_path / "b")
    assert list(store.tables) == ["b"]
