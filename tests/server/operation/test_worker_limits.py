"""--max-memory across a fleet, and the bounds on what is in flight."""

import contextlib
import queue
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from operation_helpers import channel_to, scrape, worker
from processes import PATIENCE, free_ports, served_address, wait_until

import zch
from zch.serving.lane import Lane

WIDE = zch.Table("wide", dim=1024)
# A worker with bounds that a test can reach.
TIGHT = """
from zch_server import admission
from zch_server import main
admission.Bounds.of = lambda _: admission.Bounds(2**20, 40 * 2**20, read_calls=2)
main.main()
"""


def step(start, count):
    return {"wide": (torch.arange(start, start + count), torch.ones(count, WIDE.dim))}


def test_a_step_over_one_workers_limit_is_refused_on_all(tmp_path):
    embedded = zch.Store([WIDE])
    with (
        worker("--rank=0", "--world-size=2") as roomy,
        worker("--rank=1", "--world-size=2", "--max-memory=8MiB") as small,
        zch.connect([served_address(roomy), served_address(small)], [WIDE]) as store,
    ):
        for each in (store, embedded):
            each.update(step(0, 100))
        with pytest.raises(zch.OutOfMemory):
            store.update(step(0, 6000))
        assert (store.step, store.digest()) == (1, embedded.digest())

        ids = {"wide": torch.arange(200)}
        assert torch.equal(store.lookup(ids)["wide"], embedded.lookup(ids)["wide"])
        with pytest.raises(zch.OutOfMemory, match="split the batch"):
            store.lookup({"wide": torch.arange(10_000)})
        assert store.contains("wide", torch.arange(10_000)).sum() == 100
        for each in (store, embedded):
            each.update(step(0, 100))
            each.remove("wide", [1, 2, 3])
        store.save(tmp_path)
    assert zch.Store.load(tmp_path).digest() == embedded.digest()


@pytest.fixture(scope="module")
def tight():
    port = free_ports(1)
    with worker(f"--metrics-port={port}", program=("-c", TIGHT)) as process:
        address = served_address(process)
        zch.connect(address, [WIDE]).close()
        yield address, port


def test_excess_reads_are_retried_and_leave_room_for_steps(tight):
    address, port = tight
    silence = queue.SimpleQueue()
    with (
        zch.connect(address) as store,
        channel_to(address) as channel,
        ThreadPoolExecutor() as pool,
    ):
        store.update(step(0, 1))
        wait_until(lambda: scrape(port)["zch_calls_in_flight", "reads"] == 0)
        lookup = channel.stream_unary("/zch.v1.Shard/Lookup")
        stalled = [lookup.future(iter(silence.get, None)) for _ in range(2)]
        try:
            wait_until(lambda: scrape(port)["zch_calls_in_flight", "reads"] == 2)
            store.update(step(0, 1))
            rows = pool.submit(store.lookup, {"wide": [0]})
            wait_until(lambda: ("zch_calls_total", "UNAVAILABLE", "Lookup") in scrape(port))
            assert not rows.done()
        finally:
            for call in stalled:
                call.cancel()
                silence.put(None)
        assert rows.result(PATIENCE)["wide"].shape == (1, WIDE.dim)


def test_a_streamed_step_is_bounded(tight):
    with zch.connect(tight[0]) as store:
        before = store.step
        with pytest.raises(zch.OutOfMemory, match="split the step"):
            store.update(step(0, 16_000))
        store.update(step(0, 9_000))
        assert store.step == before + 1


def test_all_trainers_hear_of_one_oversized_part(tight):
    def train(rank):
        with zch.connect(tight[0], rank=rank, trainers=2) as store:
            before = store.step
            with pytest.raises(zch.OutOfMemory, match="trainer 1's part"):
                store.update(step(0, 9_000 if rank else 1))
            store.update(step(0, 5_000))  # Each part is nearly its whole share.
            return store.step - before

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, range(2))) == [1, 1]


def test_a_lane_bounds_bytes_but_starves_neither_large_calls_nor_small():
    lane = Lane("reads", most_calls=4, most_bytes=2**20)
    with contextlib.ExitStack() as stack:
        for call in "abcd":
            lane.enter(call)
            stack.callback(lane.leave, call)
        lane.hold("a", 2**19)
        lane.hold("b", 2**20)
        with pytest.raises(zch.Unavailable, match="busy"):
            lane.hold("c", 2**19)
        lane.hold("d", 100)
    assert (lane.calls, lane.bytes) == (0, 0)


def test_stalled_read_only_clients_do_not_delay_the_trainers_lookups(monkeypatch):
    monkeypatch.setenv("ZCH_TOKEN", "full")
    monkeypatch.setenv("ZCH_READ_TOKEN", "guest")
    port, silence = free_ports(1), queue.SimpleQueue()
    with (
        worker(f"--metrics-port={port}", program=("-c", TIGHT)) as process,
        channel_to(address := served_address(process)) as channel,
        zch.connect(address, [WIDE]) as store,
    ):
        lookup = channel.stream_unary("/zch.v1.Shard/Lookup")
        guest = [("authorization", "Bearer guest")]
        stalled = [lookup.future(iter(silence.get, None), metadata=guest) for _ in range(2)]
        try:
            wait_until(lambda: scrape(port)["zch_calls_in_flight", "read-only reads"] == 2)
            assert store.contains("wide", [0]).tolist() == [False]
            assert not any(call.done() for call in stalled)
        finally:
            for call in stalled:
                call.cancel()
                silence.put(None)


def test_a_checkpoint_that_fitted_the_first_release_still_loads(start_workers, tmp_path):
    """That release counted 57.5 MiB for these rows."""
    store = zch.Store([zch.Table(f"t{number}", 16) for number in range(26)])
    store.update(dict.fromkeys(store.tables, (torch.arange(24_000), torch.ones(24_000, 16))))
    store.save(tmp_path / "ckpt")
    workers = start_workers(1, checkpoint=tmp_path / "ckpt", flags=["--max-memory=60MiB"])
    with zch.connect(workers.addresses) as served:
        assert served.digest() == store.digest()
        served.update({"t0": ([1], torch.ones(1, 16))})
        with pytest.raises(zch.OutOfMemory, match="of the 62,914,560 that --max-memory allows"):
            served.update({"t0": (torch.arange(-9000, 0), torch.ones(9000, 16))})
