"""Before the switch the old workers carry on. After it, the same command finishes the job."""

import resource

import pytest
from churn import SEED, TABLES, embedded, train, undisturbed
from processes import free_ports
from resize_support import command, kill, killed, move

import zch


def test_the_command_dies_before_the_switch_and_then_after_it(start_workers):
    old, new = start_workers(2).addresses, start_workers(1).addresses
    with train(zch.connect(old, TABLES, seed=SEED), 4) as store:
        killed("before", old, new)
        assert (train(store, 8).world_size, store.digest()) == (2, undisturbed(8))
        with pytest.raises(zch.Unavailable, match="zch resize is filling it"):
            zch.connect(new, timeout=1)
        killed("after", old, new)
        for _ in range(2):
            assert "at step 8, after an earlier run" in command(old, new)
        with zch.connect(new) as reader:
            assert reader.digest() == undisturbed(8)
        assert (train(store, 12).world_size, store.digest()) == (1, undisturbed(12))


def test_a_new_worker_dies_in_the_copy_and_another_after_the_switch(start_workers, tmp_path):
    options = {"port": free_ports(1), "flags": [f"--journal={tmp_path}"]}
    old, new = start_workers(1).addresses, start_workers(1, **options)
    with train(zch.connect(old, TABLES, seed=SEED), 4) as store:
        with pytest.raises(zch.Unavailable, match=new.addresses[0]):
            move(old, new.addresses, lambda: kill(*new.processes), timeout=2)
        train(store, 8)
        new = start_workers(1, **options)
        killed("after", old, new.addresses)
        kill(*new.processes)
        start_workers(1, **options)
        assert train(store, 12).digest() == undisturbed(12)  # The trainer finishes the job.


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it limits another process's files")
def test_the_command_succeeds_only_once_the_new_journals_have_the_switch(start_workers, tmp_path):
    options = {"port": free_ports(1), "flags": [f"--journal={tmp_path}"]}
    old, new = start_workers(1), start_workers(1, **options)
    train(zch.connect(old.addresses, TABLES, seed=SEED), 4).close()
    killed("after", old.addresses, new.addresses)
    pid, endless = new.processes[0].pid, resource.RLIM_INFINITY
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, endless))
    assert "Keep the old workers" in command(old.addresses, new.addresses, status=1)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (endless, endless))
    command(old.addresses, new.addresses)
    kill(*old.processes, *new.processes)
    with zch.connect(start_workers(1, **options).addresses, timeout=5) as store:
        assert store.digest() == undisturbed(4)


def test_of_two_commands_at_once_the_later_wins(start_workers):
    old, loser, winner = (start_workers(1).addresses for _ in range(3))
    with train(zch.connect(old, TABLES, seed=SEED), 4) as store:
        with pytest.raises(zch.OutOfStep, match="a later zch resize has taken over"):
            move(old, loser, lambda: killed("before", old, winner))
        with pytest.raises(zch.OutOfStep, match=f"finished first.*{winner[0]}"):
            move(old, loser, lambda: command(old, winner))
        assert f"already moved to {winner[0]}" in command(old, loser, status=1)
        assert train(store, 8).digest() == undisturbed(8)


def test_wrong_targets_are_refused_and_left_as_they_were(start_workers, tmp_path):
    embedded(3).save(tmp_path)
    old, empty = start_workers(1, checkpoint=tmp_path).addresses, start_workers(2).addresses
    other = start_workers(2, checkpoint=tmp_path).addresses
    replica = start_workers(1, flags=[f"--follow={tmp_path}"]).addresses
    for source, target, words in [
        (old, [empty[0], other[1]], f"{other[1]} is not empty"),
        (old, old, "share a worker"),
        (old, empty[:1], "ranks [1] are missing"),
        (old, replica, "replicas cannot be resized"),
        (empty, old, "swapped"),
    ]:
        assert words in command(source, target, status=1)
    for addresses, steps in ((old, 3), (other, 3), (empty, 0)):
        with zch.connect(addresses, TABLES, seed=SEED, timeout=5) as store:
            assert store.digest() == undisturbed(steps)
