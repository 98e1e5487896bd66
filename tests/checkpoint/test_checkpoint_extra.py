"""`extra` brings back what a training loop keeps beside the store, without pickle."""

import collections
import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from checkpoint_support import EXTRA, contents
from torch.optim import lr_scheduler

import zch


@pytest.fixture
def round_trip(tmp_path):
    def save_and_load(extra):
        zch.Store([]).save(tmp_path, extra=extra)
        return zch.load_extra(tmp_path)

    return save_and_load


def trainer(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    layers[2].weight = layers[0].weight
    model = torch.nn.Sequential(*layers).bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer)
    return model, optimizer, lr_scheduler.MultiStepLR(optimizer, [1, 3]), plateau


def take_steps(model, optimizer, scheduler, _):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.eye(4, dtype=torch.bfloat16)).square().sum().backward()
        optimizer.step()
        scheduler.step()


def test_a_dense_model_resumes_bit_for_bit_without_pickle(round_trip, monkeypatch):
    original, resumed = trainer(0), trainer(1)
    take_steps(*original)
    states = [part.state_dict() for part in original]
    with monkeypatch.context() as patch:
        for name in ("dump", "dumps", "load", "loads", "Pickler", "Unpickler"):
            patch.delattr(pickle, name)
        loaded = round_trip(states)
    assert loaded[0]["0.weight"] is loaded[0]["2.weight"]
    assert loaded[0]._metadata == states[0]._metadata
    assert loaded[1]["param_groups"] == states[1]["param_groups"]
    assert type(loaded[2]["milestones"]) is collections.Counter
    assert loaded[3]["best"] == float("inf")
    for part, state in zip(resumed, loaded, strict=True):
        part.load_state_dict(state)
    take_steps(*original), take_steps(*resumed)
    torch.testing.assert_close(resumed[0].state_dict(), original[0].state_dict(), rtol=0, atol=0)


def test_plain_values_keep_their_types(round_trip):
    values = [
        *(None, 0, False, "", {}, -0.0, float("nan"), 2**200, "é\0\udce9", b"\xff"),
        *(["float", "0x1p0"], {1: 2, "1": 3, (4, None): frozenset([5])}, {6}),
        *(torch.Size([2]), torch.bfloat16, torch.device("cuda:1")),
    ]
    for value in values:
        assert repr(round_trip(value)) == repr(value)
    assert round_trip(-(10**5000)) + 10**5000 == 0


def test_views_and_arrays_keep_their_values(round_trip):
    base = torch.arange(9.0).reshape(3, 3)
    views = [base, base.T, base[1], base[:0], base[0, 0], base[0].expand(2, 3)]
    torch.testing.assert_close(round_trip(views), copy.deepcopy(views), rtol=0, atol=0)
    for array in (np.arange(6).reshape(2, 3)[::-1].T, np.arange(3, dtype=">f4"), np.array(True)):
        assert round_trip(array).tolist() == array.tolist()


def test_no_dtype_is_saved_that_cannot_be_loaded(round_trip):
    raw, kept = torch.arange(32, dtype=torch.uint8) % 2, set()
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        try:
            with warnings.catch_warnings(action="ignore"):  # Some dtypes are experimental.
                loaded = round_trip(raw.view(dtype))
        except zch.InvalidInput:
            continue
        assert loaded.dtype == dtype
        assert torch.equal(loaded.view(torch.uint8), raw)
        kept.add(dtype)
    assert kept >= {torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.float64}


def test_other_values_are_refused_by_place_and_change_nothing(round_trip, tmp_path):
    round_trip(EXTRA)
    before = contents(tmp_path)
    for value in (
        *(torch.nn.ReLU(), len, 1j, np.array(["text"]), np.ma.array([1], mask=[True])),
        *(torch.eye(2).to_sparse(), torch.ones(1, device="meta"), torch.nn.LazyLinear(2).weight),
    ):
        with pytest.raises(zch.InvalidInput, match=r"extra\['a'\]\[1\] is a"):
            round_trip({"a": [0, value]})
    loop = []
    loop.append(loop)
    with pytest.raises(zch.InvalidInput, match="contains itself"):
        round_trip(loop)
    assert contents(tmp_path) == before
