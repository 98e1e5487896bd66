"""What a call costs when it carries little: a tiny step, many trainers, and the gateway."""

import contextlib
import statistics
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import zch
from zch.tools.bench.peer.bare_grpc import channel_to
from zch.tools.bench.results import Comparison, Figure, Result
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import HostedSide, Probe, Rival, Side, check, require, sample, timed
from zch.tools.bench.stores import Batch, Served, Training, tables_of, workers_for
from zch.tools.bench.suite.commands import installed
from zch.tools.bench.traffic import Positions, known_rows
from zch.transport.grpc import gateway_pb2 as pb

_TIMEOUT = 60.0


def _in_seconds(comparison: Comparison) -> Comparison:
    """A rate of IDs says little here."""
    ours, theirs = (replace(timing, ids=None) for timing in (comparison.ours, comparison.theirs))
    return replace(comparison, ours=ours, theirs=theirs)


def _beside_bare_calls(
    work: str, ours: Side, beside: str, theirs: HostedSide
) -> Iterator[Comparison]:
    """Bare calls compute nothing, so it is the embedded store that `ours` must agree with."""
    with Training(replace(ours.options, trainers=1)) as embedded:
        check(ours, {"zch, embedded": Rival(embedded)}, sample(ours))
    return map(_in_seconds, timed(work, ours.options, ours, {beside: Rival(theirs)}))


def tiny_step(options: Options) -> Iterator[Comparison]:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        server = enter(HostedSide("peer.bare_grpc:Server", options))
        ours = enter(Served(options, enter(workers_for(options)).addresses))
        theirs = enter(HostedSide("peer.bare_grpc:Trainers", options, server.call("address")))
        work = "A tiny lookup + update over gRPC"
        yield from _beside_bare_calls(work, ours, "two bare grpcio calls", theirs)


class _Threads(Served):
    """All trainers, each on a thread with a connection of its own."""

    def __init__(self, options: Options, addresses: list[str]) -> None:
        super().__init__(replace(options, trainers=1), addresses)
        self.store.close()
        self.options, count = options, options.trainers
        self.gradients *= count  # The worker divides by it.
        self._stores = [
            zch.connect(addresses, tables_of(options), rank=rank, trainers=count)
            for rank in range(count)
        ]
        self.store, self._threads = self._stores[0], ThreadPoolExecutor(count)

    def batch(self, positions: Positions) -> Any:
        whole, count = Side.batch(self, positions), len(self._stores)
        return [
            {name: tuple(part.tensor_split(count)[rank] for part in whole[name]) for name in whole}
            for rank in range(count)
        ]

    def work(self, batch: Any) -> list[Tensor]:
        by_rank = self._threads.map(_step, self._stores, batch)
        return [torch.cat(table) for table in zip(*by_rank, strict=True)]

    def close(self) -> None:
        self._threads.shutdown()
        for store in self._stores:
            store.close()


def _step(store: zch.Store, batch: Batch) -> list[Tensor]:
    rows = store.lookup({name: ids for name, (ids, _) in batch.items()})
    store.update(batch)
    return list(rows.values())


def many_trainers(options: Options) -> Iterator[Comparison]:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        server = enter(HostedSide("peer.bare_grpc:Server", options))
        worker = enter(workers_for(options))
        ours = enter(_Threads(options, worker.addresses))
        ours.count_cpu_time([worker.processes[0].pid], own=False)
        where = server.call("address"), server.call("pid")
        theirs = enter(HostedSide("peer.bare_grpc:Trainers", options, *where))
        work = f"A worker's part in a step of {options.trainers} trainers, {options.tables} tables"
        beside = f"a server's in {2 * options.trainers} bare grpcio calls"
        yield from _beside_bare_calls(work, ours, beside, theirs)


class _GatewayCaller(Side):
    """One summed bag per table. As the peer's, its requests are ready and its replies unparsed."""

    def __init__(self, options: Options, address: str) -> None:
        super().__init__(options)
        self._channel = channel_to(address)
        self._look_up: Any = self._channel.unary_unary("/zch.v1.Gateway/Lookup")

    def counts(self, batch_size: int) -> list[int]:
        return [len(part) for part in torch.empty(batch_size).tensor_split(self.options.tables)]

    def batch(self, positions: Positions) -> bytes:
        request = pb.GatewayLookupRequest()
        for name, ids in zip(self.options.names, self.ids_at(positions), strict=True):
            request.features.add(table=name, ids=ids.tolist(), pooling="SUM", lengths=[len(ids)])
        return request.SerializeToString()

    def work(self, batch: bytes) -> list[Tensor]:
        self._reply = self._look_up(batch, _TIMEOUT)
        return []

    def probe(self, positions: Positions) -> Probe:
        self.work(self.batch(positions))
        features = pb.GatewayLookupReply.FromString(self._reply).features
        return Probe([torch.tensor(feature.values) for feature in features], [])

    def close(self) -> None:
        self._channel.close()


@contextlib.contextmanager
def _gateway_to(addresses: list[str]) -> Iterator[str]:
    command = [installed("zch"), "gateway", ",".join(addresses), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            line = process.stdout.readline()
            require(" is serving on " in line, "the gateway did not start")
            yield line.split()[-1]
        finally:
            process.terminate()


def gateway(options: Options) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        server = enter(HostedSide("peer.bare_grpc:Server", options))
        relay = enter(HostedSide("peer.bare_grpc:Relay", options, server.call("address")))
        theirs = enter(HostedSide("peer.bare_grpc:Client", options, [relay.call("address")]))
        addresses = enter(workers_for(options)).addresses
        Served(options, addresses).close()  # It fills the tables.
        ours = enter(_GatewayCaller(options, enter(_gateway_to(addresses))))
        sums = [known_rows(part, options.dim).sum(0) for part in sample(ours)]
        pairs = zip(ours.probe(sample(ours)).outputs, sums, strict=True)
        require(all(torch.allclose(a, b, atol=1e-3) for a, b in pairs), "the gateway's sums differ")
        work = f"A pooled lookup through the gateway, {options.tables} features"
        rivals = {"two bare grpcio calls in a chain": Rival(theirs)}
        for comparison in timed(work, options, ours, rivals):
            yield _in_seconds(comparison)
            own, bare = (
                1e3 * statistics.median(seconds for each in timing.rounds for seconds in each)
                for timing in (comparison.ours, comparison.theirs)
            )
            detail = f"the bare calls take {bare:.3f} ms"
            yield Figure(f"{work}: p50", own, "ms", detail, comparison.traffic)
