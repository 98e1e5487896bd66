"""Schedulers drive each table's learning rate and momentum."""

import pytest
from torch.optim import lr_scheduler
from twin_models import assert_agree, twins

import zch


def one_cycle(optimizer, **options):
    return lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=10, **options)


def train(run, scheduler, seeds, *metric):
    for seed in seeds:
        run.train([seed])
        scheduler.step(*metric)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("schedule", "metric"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5), ()),
        (lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1), (1.0,)),
    ],
)
def test_falling_rates(schedule, metric):
    ours, theirs = twins()
    for run in (ours, theirs):
        train(run, schedule(run.sparse), range(6), *metric)
    assert ours.sparse.param_groups[0]["lr"] < 0.1
    assert_agree(ours, theirs)


@pytest.mark.parametrize(
    ("kind", "settings"), [("SGD", {"momentum": 0.9}), ("Adam", {}), ("Adagrad", {})]
)
def test_one_cycle(kind, settings):
    ours, theirs = twins(kind, **settings)
    train(ours, one_cycle(ours.sparse), range(8))
    train(theirs, one_cycle(theirs.sparse, cycle_momentum=kind != "Adagrad"), range(8))
    assert_agree(ours, theirs)


def test_a_schedule_resumes(tmp_path):
    first, second = twins("Adam")[0], twins("Adam")[0]
    schedule, resumed = one_cycle(first.sparse), one_cycle(second.sparse)
    train(first, schedule, range(4))
    parts = (first.model, first.dense, first.sparse, schedule)
    first.store.save(tmp_path, extra=[part.state_dict() for part in parts])
    second.store.restore(tmp_path)
    parts = (second.model, second.dense, second.sparse, resumed)
    for part, state in zip(parts, zch.load_extra(tmp_path), strict=True):
        part.load_state_dict(state)
    train(first, schedule, range(4, 8))
    train(second, resumed, range(4, 8))
    assert second.store.digest() == first.store.digest()


def test_another_optimizers_state_is_refused():
    ours, _ = twins()
    with pytest.raises(zch.InvalidInput, match="names no table"):
        ours.sparse.load_state_dict(ours.dense.state_dict())
    with pytest.raises(zch.InvalidInput, match="'shop'"):
        ours.sparse.load_state_dict(twins(idle=["shop"], lr=0.5)[0].sparse.state_dict())
    assert [group["lr"] for group in ours.sparse.param_groups] == [0.1, 0.1]


def test_a_negative_rate_changes_nothing():
    ours, _ = twins()
    ours.sparse.param_groups[1]["lr"] = -0.5
    with pytest.raises(zch.InvalidInput, match=r"-0\.5"):
        ours.train([0])
    assert ours.store.step == 0
