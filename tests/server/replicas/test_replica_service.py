"""Replicas as processes: lookups beside saves, refusals, a restart, and the commands."""

import concurrent.futures
import contextlib
import json
import threading

import numpy as np
import pytest
from churn import IDS, TABLES, embedded, rows_of, train
from click.testing import CliRunner
from gateway_support import answer_of
from processes import free_ports, wait_until
from replica_support import same_exports

import zch
from zch.cli.main import main
from zch.serving.gateway.upstream import Upstream
from zch.serving.launch import local_workers
from zch.transport.grpc import gateway_pb2 as pb
from zch.transport.grpc.credentials import Credentials


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    trained, path = embedded(3), tmp_path_factory.mktemp("ckpt")
    trained.save(path)
    with (
        local_workers(3, flags=[f"--follow={path}"]) as workers,
        zch.connect(workers.addresses, TABLES) as store,
    ):
        yield trained, path, store, ",".join(workers.addresses)


def test_every_lookup_beside_saves_is_of_one_save(served):
    trained, path, store, _ = served
    whole, seen, done = {rows_of(trained)}, set(), threading.Event()

    def look_up():
        while not done.is_set():
            seen.add(rows_of(store))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        reader = pool.submit(look_up)
        try:
            for number in range(8):
                train(trained, trained.step + 2).save(path, delta=number % 4 != 2)
                whole.add(latest := rows_of(trained))
                wait_until(lambda rows=latest: rows in seen or reader.done())
        finally:
            done.set()
        reader.result()
    assert seen <= whole
    assert store.step == trained.step
    assert same_exports(store, trained)


def test_writes_saves_and_digests_are_refused(served, tmp_path):
    trained, path, store, addresses = served
    for write in (
        lambda: store.update({"lru": ([1], np.ones((1, 3), np.float32))}),
        lambda: store.remove("adam", IDS),
        lambda: store.restore(path),
    ):
        with pytest.raises(zch.Unauthorized, match="read-only replica"):
            write()
    for read_all in (store.digest, lambda: store.save(tmp_path / "copy")):
        with pytest.raises(zch.InvalidInput, match="no optimizer state"):
            read_all()
    with pytest.raises(zch.InvalidInput, match="'other'"):
        zch.connect(addresses, [zch.Table("other", 1)])
    assert rows_of(store) == rows_of(trained)


def test_the_gateway_answers_from_replicas_and_follows_them(served):
    trained, path, _, addresses = served
    request = pb.GatewayLookupRequest(features=[{"table": "adam", "ids": IDS.tolist()}])
    with contextlib.closing(Upstream(addresses, 30, Credentials.load())) as upstream:
        for _ in range(2):
            train(trained, trained.step + 1).save(path, delta=True)
            wait_until(lambda: answer_of(upstream, request).step == trained.step)
            (feature,) = answer_of(upstream, request).features
            assert feature.values == trained.lookup({"adam": IDS})["adam"].flatten().tolist()


def test_inspect_shows_replicas_and_one_row(served):
    trained, _, _, addresses = served
    ids, weights = trained.export("adam")

    def report(*flags):
        result = CliRunner().invoke(main, ["inspect", addresses, "--json", *flags])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    assert report()["tables"]["adam"]["rows"] == len(ids)
    record = report(f"--id={ids[0]}")["records"]["adam"]
    assert np.float32(record["weights"]).tolist() == weights[0].tolist()


def test_a_client_carries_on_when_its_replica_restarts(tmp_path, start_workers):
    embedded(3).save(tmp_path)
    options = {"port": free_ports(1), "flags": [f"--follow={tmp_path}"]}
    workers = start_workers(1, **options)
    with zch.connect(workers.addresses) as store:
        workers.processes[0].kill()
        workers.processes[0].wait()
        embedded(5).save(tmp_path)
        start_workers(1, **options)
        assert rows_of(store) == rows_of(embedded(5))
