"""A client's reads never go back to an earlier save, unless the checkpoint did."""

import contextlib
import os
import random
import shutil
from unittest import mock

import numpy as np
import pytest
from gateway_support import answer_of
from processes import served_address, wait_until
from replica_support import following
from service_helpers import frozen, running
from zch_server import follower as follower_module

import zch
from zch.core.routing import BUCKETS, buckets_of
from zch.serving.gateway.upstream import Upstream
from zch.store import client_of
from zch.transport.grpc import gateway_pb2 as pb
from zch.transport.grpc.credentials import Credentials

TABLES = [zch.Table("save", 1)]
IDS = np.arange(60)


def ids_on(ranks, world_size):
    return IDS[np.isin(buckets_of(IDS) * world_size // BUCKETS, ranks)]


class Publisher:
    """Each row holds the number of its save."""

    def __init__(self, path):
        self.path, self.number, self.store = path, -1, zch.Store(TABLES)
        self.save()

    def save(self, delta=True):
        self.number += 1
        self.store.assign("save", IDS, np.full((IDS.size, 1), self.number, np.float32))
        self.store.save(self.path, delta=delta)

    def roll_back(self):
        self.store = zch.Store(TABLES)
        self.save(delta=False)


def seen(store, ranks):
    (number,) = store.lookup({"save": ids_on(ranks, store.world_size)})["save"].unique().tolist()
    return number


@pytest.mark.parametrize("seed", range(6))
def test_lookups_go_on_and_in_order_whichever_replicas_they_need(tmp_path, seed):
    choose, publisher = random.Random(seed), Publisher(tmp_path)
    store, followers = following(tmp_path, 3)
    last = seen(store, [0])
    for _ in range(60):
        if (action := choose.random()) < 0.05:
            publisher.roll_back()
        elif action < 0.3:
            publisher.save(delta=action > 0.1)
        elif action < 0.4:
            client_of(store).session.refresh()
        else:
            choose.choice(followers).poll()
        last, before = seen(store, choose.sample(range(3), choose.randint(1, 3))), last
        assert last >= before
    for follower in followers:
        follower.poll()
    assert seen(store, [choose.randrange(3)]) == publisher.number


def test_a_rollback_is_followed(tmp_path):
    publisher = Publisher(tmp_path / "ckpt")
    shutil.copytree(tmp_path / "ckpt", tmp_path / "first")
    publisher.save()
    store, followers = following(tmp_path / "ckpt", 2)
    assert seen(store, [0]) == 1
    zch.Store.load(tmp_path / "first").save(tmp_path / "ckpt")
    for follower, expected in zip(followers, (1, 0), strict=True):
        assert follower.poll()
        assert [seen(store, ranks) for ranks in ([0], [1], [0, 1])] == [expected] * 3


@pytest.mark.parametrize("other_is_down", [False, True])
def test_a_replica_that_missed_a_rollback_takes_no_client_back(
    tmp_path, monkeypatch, other_is_down
):
    publisher = Publisher(tmp_path)
    publisher.save()
    store, (quick, _) = following(tmp_path, 2)
    transport = client_of(store).transport
    transport.timeout = 0.2
    assert seen(store, [0, 1]) == 1
    publisher.roll_back()  # To step 1, from step 2.
    monkeypatch.setattr(follower_module, "_GRACE_SECONDS", -60)
    assert quick.poll() and not quick.poll()
    assert seen(store, [0]) == 2
    with monkeypatch.context() as patch:
        if other_is_down:
            patch.setattr(transport.shards[0], "lookup", mock.Mock(side_effect=zch.Unavailable))
        with pytest.raises(zch.Unavailable, match="not at one save"):
            seen(store, [1])
    assert seen(store, [0]) == 2


def test_once_the_shared_save_is_gone_reads_wait_for_the_slow_replica(tmp_path, monkeypatch):
    monkeypatch.setattr(follower_module, "_GRACE_SECONDS", -60)
    publisher = Publisher(tmp_path)
    store, (quick, slow) = following(tmp_path, 2)
    client_of(store).transport.timeout = 0.2
    assert seen(store, [0, 1]) == 0
    publisher.save()
    assert quick.poll()
    assert not quick.poll()  # It forgets the save before, for which no one has asked.
    assert seen(store, [0]) == 1
    with pytest.raises(zch.Unavailable, match="shard 1 is at step 1; see its log"):
        seen(store, [1])
    assert slow.poll()
    assert seen(store, [1]) == 1


def test_a_lookup_that_another_overtakes_does_not_take_the_client_back(tmp_path, monkeypatch):
    publisher = Publisher(tmp_path)
    store, followers = following(tmp_path, 2)
    transport = client_of(store).transport
    lookup = transport.copied_rows
    assert seen(store, [0, 1]) == 0

    def publish():
        publisher.save()
        assert all(follower.poll() for follower in followers)

    def overtaken(*arguments):
        reply = lookup(*arguments)
        if arguments[0] is not transport.shards[1]:
            return reply
        monkeypatch.undo()
        publish()
        assert seen(store, [0, 1]) == 2
        return reply

    publish()
    monkeypatch.setattr(transport, "copied_rows", overtaken)
    assert seen(store, [0, 1]) == 2


@pytest.fixture
def mirrored(tmp_path):
    """Two replicas in processes. Each follows a mirror, so that the test decides which lags."""
    publisher = Publisher(tmp_path / "ckpt")

    def mirror(rank):
        target, ignored = tmp_path / str(rank), shutil.ignore_patterns("manifest.json")
        shutil.copytree(publisher.path, target, ignore=ignored, dirs_exist_ok=True)
        shutil.copy(publisher.path / "manifest.json", target / "next")
        os.replace(target / "next", target / "manifest.json")

    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(2):
            mirror(rank)
            flags = f"--rank={rank}", "--world-size=2", "--port=0", f"--follow={tmp_path}/{rank}"
            processes.append(stack.enter_context(running("zch-server", *flags)))
        addresses = ",".join(map(served_address, processes))
        upstream = Upstream(addresses, 30, Credentials.load())
        yield publisher, mirror, processes, stack.enter_context(contextlib.closing(upstream))


def through_gateway(upstream, ranks):
    request = pb.GatewayLookupRequest(
        features=[{"table": "save", "ids": ids_on(ranks, 2).tolist()}]
    )
    (number,) = set(answer_of(upstream, request).features[0].values)
    return number


def newest_step(upstream, rank):
    return upstream.read(lambda client: client.transport.shards[rank].describe().version.step)


def test_the_gateway_stays_at_the_save_that_all_replicas_have(mirrored):
    publisher, mirror, _, upstream = mirrored
    assert through_gateway(upstream, [0]) == 0
    publisher.save()
    for rank, expected in ((0, 0), (1, 1)):
        mirror(rank)
        wait_until(lambda rank=rank: newest_step(upstream, rank) == 2)
        assert [through_gateway(upstream, ranks) for ranks in ([0], [1], [0, 1])] == [expected] * 3


def test_a_frozen_replica_keeps_no_other_from_new_saves(mirrored):
    publisher, mirror, processes, upstream = mirrored
    assert through_gateway(upstream, [0, 1]) == 0
    with frozen(processes[1]):
        publisher.save()
        mirror(0)
        wait_until(lambda: through_gateway(upstream, [0]) == 1)
    mirror(1)
    assert through_gateway(upstream, [1]) == 1
