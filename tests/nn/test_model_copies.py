"""A state_dict, a copy or a pickle keeps the rows, or says that it cannot."""

import copy
import io
import pickle

import pytest
import torch
from twin_models import assert_agree, loss_of, twins

import zch


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("assign", [True, False])
def test_a_state_dict_loads_only_beside_its_rows(tmp_path, strict, assign):
    (trained, theirs), fresh = twins(), twins()[0]
    trained.train(range(3))
    torch.save(trained.model.state_dict(), tmp_path / "model.pt")
    state = torch.load(tmp_path / "model.pt")
    with pytest.raises(zch.InvalidInput, match="holds no rows"):
        fresh.model.load_state_dict(state, strict=strict)
    trained.store.save(tmp_path / "rows")
    fresh.store.restore(tmp_path / "rows")
    fresh.model.load_state_dict(state, strict=strict, assign=assign)
    fresh.dense = torch.optim.SGD(fresh.model.parameters(), lr=0.05)
    fresh.train(range(3, 5))
    theirs.train(range(5))
    assert_agree(fresh, theirs)


def test_a_deep_copy_trains_on_its_own():
    ours, theirs = twins("Adam")
    ours.train(range(2))
    digest, clone = ours.store.digest(), copy.deepcopy(ours)
    clone.train(range(2, 4))
    theirs.train(range(4))
    assert ours.store.digest() == digest
    assert_agree(clone, theirs)


def test_a_copied_model_neither_follows_nor_feeds_the_original():
    ours, theirs = twins()
    teachers = [copy.deepcopy(run.model) for run in (ours, theirs)]
    for run, teacher in zip((ours, theirs), teachers, strict=True):
        (loss_of(run.model, 0) + loss_of(teacher, 1)).backward()
        run.step()
    assert_agree(ours, theirs)
    torch.testing.assert_close(*(loss_of(teacher, 2) for teacher in teachers))


def test_a_connected_model_cannot_be_copied(start_workers):
    with (
        zch.connect(start_workers(1).addresses, [zch.Table("t", 2)]) as store,
        pytest.raises(zch.InvalidInput, match="cannot be copied"),
    ):
        copy.deepcopy(zch.Embedding(store, "t"))


def test_pickling_is_refused():
    ours, _ = twins()
    for thing in (ours.model, ours.sparse):
        for dump in (pickle.dump, torch.save):
            with pytest.raises(zch.InvalidInput, match=r"store\.save"):
                dump(thing, io.BytesIO())
