"""What a client in another language relies on, and the number of calls that ours makes."""

import collections
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from operation_helpers import scrape
from processes import PATIENCE, free_ports, wait_until
from raw_client import RawClient, unpack
from service_helpers import IDS, TABLES, count_up, frozen, tallies

import zch
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.transport import GrpcTransport
from zch.transport.threads import Threads


def test_a_client_written_from_the_comments_reads_and_writes(start_workers, closing):
    addresses = start_workers(2).addresses
    raw = closing(RawClient(addresses))
    text = json.dumps([{"name": "tally", "dim": 2, "optimizer": {"kind": "Adagrad", "lr": 0.1}}])
    for rank in raw.ranks:
        raw.call(rank, "Open", pb.OpenRequest(identity=raw.identity, seed=5, tables_json=text))
    raw.claim()
    step = raw.next_step(IDS)
    raw.prepare(step)
    raw.commit(step)

    expected = zch.Store([zch.Table("tally", 2, optimizer=zch.optim.Adagrad(lr=1.0))], seed=5)
    count_up(expected)
    ids = [*IDS.tolist(), *range(1, 20)]
    for rank in raw.ranks:
        own, reply = raw.owned(rank, ids), raw.call(rank, "Lookup", raw.lookup_request(rank, ids))
        assert reply.version == step[rank].version
        assert (
            unpack(reply.tables[0].rows).tolist()
            == expected.lookup({"tally": own})["tally"].tolist()
        )
        assert unpack(reply.tables[0].found).tolist() == expected.contains("tally", own).tolist()
        head, *chunks = raw.call(rank, "Dump", pb.DumpRequest(header=raw.header(rank)))
        dumped = [i for reply in chunks for i in unpack(reply.chunk.ids).tolist()]
        assert sorted(dumped) == sorted(raw.owned(rank, IDS))
        assert head.head.sizes["tally"].rows == len(dumped)
    assert closing(zch.connect(addresses)).digest() == expected.digest()


def test_health_and_reflection(raw):
    health = health_pb2_grpc.HealthStub(raw.channels[0])
    for service in ("", "zch.v1.Shard"):
        reply = health.Check(health_pb2.HealthCheckRequest(service=service), timeout=PATIENCE)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    reflected = ProtoReflectionDescriptorDatabase(raw.channels[0])
    assert {"zch.v1.Shard", "grpc.health.v1.Health"} <= set(reflected.get_services())
    methods = reflected.FindFileContainingSymbol("zch.v1.Shard").service[0].method
    names = {method.name for method in methods}
    assert {"Lookup", "Prepare", "Commit", "LookupBatch", "PrepareBatch"} <= names


@pytest.mark.parametrize("method", ["Prepare", "Commit", "Lookup"])
def test_calls_to_workers_are_under_way_together(method, start_workers, closing, monkeypatch):
    """The later workers answer while the client still waits for the first."""
    workers = start_workers(3, metrics_port=(port := free_ports(3)))
    store = closing(zch.connect(workers.addresses, TABLES))
    count_up(store)
    tallies(store)
    real = getattr(GrpcTransport, method.lower())

    def answered(rank):
        return scrape(port + rank)["zch_calls_total", "OK", method]

    def with_the_first_frozen(*arguments):
        with ThreadPoolExecutor(1) as pool, frozen(workers.processes[0]):
            outcome = pool.submit(real, *arguments)
            wait_until(lambda: answered(1) == answered(2) == 2)
            assert not outcome.done()
        return outcome.result()

    monkeypatch.setattr(GrpcTransport, method.lower(), with_the_first_frozen)
    count_up(store)
    assert tallies(store) == [2]


def test_small_calls_to_several_workers_start_no_thread(store, monkeypatch):
    count_up(store)
    tallies(store)
    with monkeypatch.context() as patch:
        patch.delattr(threading.Thread, "start")
        patch.delattr(Threads, "running")
        count_up(store)
        assert tallies(store) == [2]


@pytest.fixture
def calls(monkeypatch):
    """The method of every unary call on the channels that are made from now on."""
    seen, real = [], grpc.insecure_channel

    class Recorder(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
        def intercept_unary_unary(self, proceed, details, request):
            seen.append(details.method.rpartition("/")[2])
            return proceed(details, request)

        intercept_unary_stream = intercept_unary_unary

    monkeypatch.setattr(
        grpc, "insecure_channel", lambda *given: grpc.intercept_channel(real(*given), Recorder())
    )
    return seen


@pytest.mark.parametrize("count", [1, 1000])
def test_start_up_makes_two_calls_per_worker(count, addresses, calls, closing):
    tables = [zch.Table(f"table{number}", dim=4) for number in range(count)]
    store = closing(zch.connect(addresses, tables))
    assert collections.Counter(calls) == {"Describe": 3, "Open": 3}
    assert len(store.tables) == len(TABLES) + count
    calls.clear()
    store.lookup({table.name: IDS for table in tables})
    assert [call for call in calls if call != "OpenRegion"] == ["LookupBatch"] * 3
