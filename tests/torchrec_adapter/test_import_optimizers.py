"""With its optimizer's state, an imported table takes the step that TorchRec's would."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torchrec_imports import WEIGHT, imported, small_state
from torchrec_models import POOL, RowWiseAdagrad, build, call, loss_of, read, singles

import zch
from zch.torchrec import sources

KINDS = {
    zch.optim.RowwiseAdagrad: partial(RowWiseAdagrad, lr=0.3),
    zch.optim.Adagrad: partial(torch.optim.Adagrad, lr=0.3),
    zch.optim.SGD: partial(torch.optim.SGD, lr=0.03, momentum=0.7),
    zch.optim.Adam: partial(torch.optim.Adam, lr=0.03, betas=(0.8, 0.9), weight_decay=0.1),
    zch.optim.AdamW: partial(torch.optim.AdamW, lr=0.03, eps=1e-3),
}


def step(model, optimizer):
    """Two passes, so that the collision module counts further than the optimizer."""
    optimizer.zero_grad()
    read_by_both = [call(model, singles(POOL)) for _ in range(2)]
    loss_of(read_by_both[0][0]).backward()
    optimizer.step()
    slots = read_by_both[0][1]["seen"]
    return {t: (POOL, model.get_parameter(WEIGHT.format(t)).grad[slots]) for t in ("user", "item")}


def trained(kind, named=False):
    model = build(True)  # Its two tables have one shape.
    parameters = list(model.named_parameters())[::-1] if named else model.parameters()
    optimizer = kind(parameters)
    for _ in range(3):
        step(model, optimizer)
    return model, optimizer


def assert_the_next_step_agrees(store, model, optimizer):
    store.update(step(model, optimizer))
    vectors = read(model, POOL)[0]
    expected = {"user": vectors["viewer"], "item": vectors["seen"]}
    torch.testing.assert_close(store.lookup({"user": POOL, "item": POOL}), expected)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("ours", KINDS)
def test_torch_optim(ours, named, tmp_path):
    model, optimizer = trained(KINDS[ours], named)
    store, report = imported({"model": model.state_dict(), "o": optimizer.state_dict()}, tmp_path)
    assert report.count(f"{ours.__name__} state from") == 2
    assert ("by the model's order" in report) == (not named)
    assert_the_next_step_agrees(store, model, optimizer)


def save_replicas(folder, by_name):
    model, optimizer = trained(KINDS[zch.optim.Adam])
    state = get_optimizer_state_dict(model, optimizer) if by_name else optimizer.state_dict()
    weights = {f"module.{key}": value for key, value in model.state_dict().items()}
    dcp.save({"model": weights, "optim": state}, checkpoint_id=folder)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_distributed_checkpoint_that_ranks_wrote_in_turns(by_name, on_ranks, tmp_path):
    on_ranks(3, save_replicas, tmp_path / "dcp", by_name)
    store, _ = imported(tmp_path / "dcp", tmp_path)
    assert_the_next_step_agrees(store, *trained(KINDS[zch.optim.Adam]))


def test_row_wise_state_of_tables_that_differ_only_in_dim(tmp_path):
    model = small_state() | small_state(table="user") | {WEIGHT.format("user"): torch.ones(5, 3)}
    state = {number: {"sum": torch.full((5, 1), value)} for number, value in enumerate((3.0, 15.0))}
    store, _ = imported({"model": model, "optim": {"state": state}}, tmp_path, "--lr", "1")
    store.update({"user": ([7], torch.ones(1, 3))})
    assert store.lookup({"user": [7]})["user"].tolist() == [[0.75] * 3]


def test_state_that_could_be_either_tables_is_left_out(tmp_path):
    model = build(True)
    optimizer = torch.optim.Adagrad(list(model.parameters())[1:])
    _, report = imported({"model": model.state_dict(), "o": optimizer.state_dict()}, tmp_path)
    assert report.count("give the optimizer named_parameters()") == 2


def test_state_that_zch_has_no_optimizer_for_is_left_out(tmp_path):
    model, optimizer = trained(torch.optim.RMSprop)
    saved = {"model": model.state_dict(), "o": optimizer.state_dict()}
    _, report = imported(saved, tmp_path, "--optimizer", "sgd", "--lr", "0.5")
    assert "['square_avg'] has no match in zch" in report
    assert "SGD(lr=0.5" in report


PLAIN_SGD = partial(torch.optim.SGD, lr=0.03, weight_decay=0.1)


@pytest.mark.parametrize("kind", [*KINDS.values(), PLAIN_SGD])
def test_flattened_param_groups(kind, tmp_path):
    model, optimizer = trained(kind)
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    state = get_optimizer_state_dict(model, optimizer, options=flat)
    store, report = imported({"model": model.state_dict(), "o": state}, tmp_path)
    assert "zch has no" not in report
    assert_the_next_step_agrees(store, model, optimizer)


@pytest.mark.parametrize("named", [False, True])
def test_plain_sgd_keeps_its_settings(named, tmp_path):
    model, optimizer = trained(PLAIN_SGD, named)
    saved = {"model": model.state_dict(), "o": optimizer.state_dict()}
    assert_the_next_step_agrees(imported(saved, tmp_path)[0], model, optimizer)
    (tmp_path / "again").mkdir()
    assert "with Adam(" in imported(saved, tmp_path / "again", "--optimizer", "adam")[1]


def test_a_plain_sgd_that_may_be_the_dense_parts_is_only_reported(tmp_path):
    dense = torch.nn.Linear(2, 2)
    saved = {
        "model": small_state() | small_state(table="user") | dense.state_dict(prefix="top."),
        "o": PLAIN_SGD(dense.parameters()).state_dict(),
    }
    _, report = imported(saved, tmp_path)
    assert report.count("--optimizer sgd --lr 0.03; it trains on with RowwiseAdagrad") == 2


@pytest.mark.parametrize("prefix", ["", "item."])
def test_a_dense_parameter_whose_name_ends_the_tables(prefix, tmp_path):
    dense = torch.nn.Linear(2, 5)  # Of the table's shape.
    optimizer = torch.optim.Adagrad(dense.named_parameters(prefix.rstrip(".")))
    model = small_state() | dense.state_dict(prefix=prefix)
    _, report = imported({"model": model, "o": optimizer.state_dict()}, tmp_path)
    assert "no optimizer state was found" in report


@pytest.mark.parametrize("name", ["sum", "{}.momentum1"])
def test_tables_named_like_the_parts_of_a_key(name, tmp_path):
    model, state = {}, {}
    for table in ("state", "weight", "item_weight"):
        model |= small_state(table=table)
        state[WEIGHT.format(table)] = {name.format(table): torch.ones(5)}
    _, report = imported({"model": model, "o": {"state": state}}, tmp_path)
    for key in state:
        assert report.count(f"RowwiseAdagrad state from o.state.{key}.") == 1


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (torch.optim.Adam, {"maximize": True}),
        (torch.optim.SGD, {"maximize": True}),
        (partial(torch.optim.SGD, momentum=0.5), {"nesterov": True}),
        (partial(torch.optim.SGD, momentum=0.5), {"dampening": 0.5}),
        (torch.optim.Adagrad, {"lr_decay": 0.1}),
        (RowWiseAdagrad, {"initial_accumulator_value": 0.1}),
    ],
)
def test_settings_that_zch_lacks_are_reported(kind, setting, tmp_path):
    model, optimizer = trained(partial(kind, **setting))
    _, report = imported({"model": model.state_dict(), "o": optimizer.state_dict()}, tmp_path)
    ((name, value),) = setting.items()
    assert report.count(f"; zch has no {name}={value}, so") == 2


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_group_is_read_once_for_all_its_tables(tmp_path, monkeypatch):
    model = {k: v for table in "abcdef" for k, v in small_state(table=table).items()}
    optimizer = torch.optim.Adagrad([v for k, v in model.items() if k.endswith("weight")])
    dcp.save({"model": model, "o": optimizer.state_dict()}, checkpoint_id=tmp_path / "dcp")
    keys, read_key = [], sources._Distributed.read
    monkeypatch.setattr(
        sources._Distributed, "read", lambda self, key: keys.append(key) or read_key(self, key)
    )
    assert imported(tmp_path / "dcp", tmp_path)[1].count("Adagrad state from") == 6
    assert keys.count("o.param_groups.0.params") == keys.count("o.param_groups.0.lr") == 1


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.RAdam, torch.optim.NAdam, torch.optim.Muon])
def test_state_that_only_looks_like_adams_or_sgds_is_left_out(kind, flat, tmp_path):
    model, optimizer = trained(kind)
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    _, report = imported({"model": model.state_dict(), "o": state}, tmp_path)
    assert report.count(f"its optimizer is {kind.__name__}, which zch lacks") == 2
    assert "state from" not in report


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_radam_is_told_apart_in_a_distributed_checkpoint(tmp_path):
    model, optimizer = trained(torch.optim.RAdam)
    dcp.save({"m": model.state_dict(), "o": optimizer.state_dict()}, checkpoint_id=tmp_path / "dcp")
    assert imported(tmp_path / "dcp", tmp_path)[1].count("its optimizer is RAdam") == 2


@pytest.mark.parametrize(
    ("lacking", "doubt"), [("param_groups", "RAdam's"), ("decoupled_weight_decay", "saved AdamW")]
)
def test_adams_state_that_could_be_anothers_is_reported(lacking, doubt, tmp_path):
    model, optimizer = trained(KINDS[zch.optim.Adam])
    state = optimizer.state_dict()
    for part in (state["param_groups"][0], state):
        part.pop(lacking, None)
    _, report = imported({"model": model.state_dict(), "o": state}, tmp_path)
    assert report.count("Adam state from") == report.count(doubt) == 2
