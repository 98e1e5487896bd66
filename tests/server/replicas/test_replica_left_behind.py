"""Lookups go on while replicas are at different saves, however many the slowest has missed."""

import pytest
from churn import embedded, rows_of, train
from replica_support import following
from zch_server import follower as follower_module

import zch
from zch.store import client_of


@pytest.mark.parametrize("delta", [True, False])
def test_a_save_that_lookups_need_outlasts_its_time_and_later_saves(tmp_path, monkeypatch, delta):
    monkeypatch.setattr(follower_module, "_GRACE_SECONDS", -60)
    trainer = embedded(2)
    trainer.save(tmp_path)
    first = rows_of(trainer)
    store, (stuck, healthy) = following(tmp_path, 2, "float32")
    for step in range(3, 15):
        train(trainer, step).save(tmp_path, delta=delta)
        assert healthy.poll()
        assert rows_of(store) == first
    assert stuck.poll()
    assert rows_of(store) == rows_of(trainer)


def test_replicas_that_skip_different_saves_answer_from_the_last_that_all_had(tmp_path):
    trainer = embedded(2)
    trainer.save(tmp_path)
    first = rows_of(trainer)
    store, followers = following(tmp_path, 2, "float32")
    for step in range(3, 25):
        train(trainer, step).save(tmp_path, delta=True)
        assert followers[step % 2].poll()
        assert rows_of(store) == first


def test_with_no_shared_save_the_error_names_the_slowest(tmp_path, monkeypatch):
    monkeypatch.setattr(follower_module, "_GRACE_SECONDS", -60)
    trainer = embedded(2)
    trainer.save(tmp_path)
    store, (_, healthy) = following(tmp_path, 2, "float32")
    train(trainer, 3).save(tmp_path, delta=True)
    assert healthy.poll()
    assert not healthy.poll()  # It forgets the save before, for which no one has asked.
    client_of(store).transport.timeout = 0.2
    with pytest.raises(zch.Unavailable, match="shard 0 is at step 2; see its log"):
        rows_of(store)


@pytest.mark.parametrize("earlier_saves", [7, 8, 20])
@pytest.mark.parametrize("lead", [1, 2, 7])
def test_the_saves_just_left_outlast_those_that_lookups_are_done_with(
    tmp_path, earlier_saves, lead
):
    trainer = embedded(2)
    trainer.save(tmp_path)
    store, (quick, slow) = following(tmp_path, 2)
    for _ in range(earlier_saves):
        train(trainer, trainer.step + 1).save(tmp_path, delta=True)
        for follower in (quick, slow):
            assert follower.poll()
            rows_of(store)
    shared = rows_of(trainer)
    for _ in range(lead):
        train(trainer, trainer.step + 1).save(tmp_path, delta=True)
        assert quick.poll()
    assert rows_of(store) == shared
