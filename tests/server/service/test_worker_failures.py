"""Workers that stall, die or come back give an error, never a lost update."""

import pytest
from processes import served_address
from raw_client import RawClient
from service_helpers import IDS, TABLES, count_up, frozen, losing, port_of, running, tallies

import zch

# Short, as the tests wait for it to pass; but calls that must succeed have to fit in it.
TIMEOUT = 2


def test_a_stalled_worker_leaves_an_outcome_that_step_tells(shared_workers, addresses, reader):
    with zch.connect(addresses, timeout=TIMEOUT) as store:
        count_up(store)
        with frozen(shared_workers.processes[1]):
            for call in (count_up, tallies):
                with pytest.raises(zch.Unavailable, match=addresses[1]):
                    call(store)
        step = store.step
        assert step in (1, 2)
        assert tallies(reader) == [step]
        count_up(store)
        assert (reader.step, tallies(reader)) == (step + 1, [step + 1])


@pytest.mark.parametrize(
    ("method", "delivered", "happened"),
    [("prepare", False, 0), ("prepare", True, 1), ("commit", False, 1), ("commit", True, 1)],
)
def test_step_tells_the_outcome_of_a_lost_message(method, delivered, happened, store, reader):
    with losing(method, delivered), pytest.raises(zch.Unavailable):
        count_up(store)
    assert store.step == happened
    assert tallies(reader) == [happened]
    count_up(store)
    assert tallies(reader) == [happened + 1]


def test_a_writer_in_doubt_does_not_depose_its_successor(store, reader):
    with losing("prepare"), pytest.raises(zch.Unavailable):
        count_up(store)
    count_up(reader)
    with pytest.raises(zch.OutOfStep, match="another writer"):
        count_up(store)
    count_up(reader)
    assert tallies(reader) == [2]


def test_a_trainer_that_resumes_hears_that_the_earlier_one_has_gone_on(store, reader):
    count_up(store)
    assert reader.step == 1
    count_up(store)
    with pytest.warns(RuntimeWarning, match="store.step gave 1, but another writer .* to step 2"):
        count_up(reader)
    assert tallies(reader) == [3]


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_restarted_worker_is_refused(from_checkpoint, start_workers, closing, tmp_path):
    workers = start_workers(2)
    store = closing(zch.connect(workers.addresses, TABLES))
    hasty = closing(zch.connect(workers.addresses, timeout=TIMEOUT))
    count_up(store)
    store.save(tmp_path / "ckpt")
    workers.processes[1].kill()
    workers.processes[1].wait()
    if not from_checkpoint:
        with pytest.raises(zch.Unavailable, match=workers.addresses[1]):
            tallies(hasty)

    flags = ["--rank=1", "--world-size=2", f"--port={port_of(workers.addresses[1])}"]
    flags += [f"--checkpoint={tmp_path / 'ckpt'}"] * from_checkpoint
    with running("zch-server", *flags) as restarted:
        assert served_address(restarted) == workers.addresses[1]
        for call in (tallies, count_up, zch.Store.digest, lambda s: s.contains("one", IDS)):
            with pytest.raises(zch.OutOfStep, match=f"{workers.addresses[1]}.*restarted"):
                call(store)
        with pytest.raises(zch.OutOfStep, match=f"{workers.addresses[1]} restarted"):
            zch.connect(workers.addresses, TABLES)
        assert closing(RawClient(workers.addresses)).describe()[0].version.step == 1
