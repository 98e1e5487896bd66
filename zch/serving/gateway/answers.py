"""The gateway's two methods, from request to reply."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from zch.client import reads
from zch.client.client import Client
from zch.core.batch import HostBatch
from zch.core.native import Floats
from zch.core.pooling import pool
from zch.serving.gateway.features import checked_bytes, read_features, read_missing
from zch.serving.gateway.upstream import NoTables, Upstream
from zch.transport.grpc import gateway_pb2 as pb
from zch.transport.grpc.wire import Framed, field_head

# Counts bytes against the call until it ends, or raises if the gateway has too many in flight.
Hold: TypeAlias = Callable[[int], None]

_Result = pb.GatewayLookupReply.Feature


def lookup(upstream: Upstream, request: pb.GatewayLookupRequest, hold: Hold) -> Framed:
    missing, (names, bags, weights) = read_missing(request), read_features(request)

    def answer(client: Client) -> Framed:
        batch = client.batch(names, bags)
        hold(checked_bytes(batch))
        with client.lookup(batch, missing) as found:
            if found.batch is not batch:
                checked_bytes(found.batch)  # A restore may change a dim.
            floats = pool(found.batch, found.rows(), weights).floats
            flags = found.batch.by_position(found.flags())
        # With no IDs, no worker has told the step.
        version = found.version if flags.size else reads.statuses(client.session, False)[0].version
        return _reply(version.step, found.batch, floats, flags.tobytes())

    return upstream.read(answer)


def tables(
    upstream: Upstream, request: pb.GatewayTablesRequest, hold: Hold
) -> pb.GatewayTablesReply:
    def describe(client: Client) -> pb.GatewayTablesReply:
        step = reads.statuses(client.session, with_tables=False)[0].version.step
        client.session.refresh()  # A trainer may have added tables.
        reply = pb.GatewayTablesReply(step=step)
        for name, table in sorted(client.tables.items()):
            reply.tables.add(name=name, dim=table.dim)
        return reply

    try:
        return upstream.read(describe)
    except NoTables:
        return pb.GatewayTablesReply()


def _reply(step: int, batch: HostBatch, floats: list[Floats], flags: bytes) -> Framed:
    """On the wire, packed floats and bools are an array's own bytes. The library would box each."""
    parts: list[Any] = [pb.GatewayLookupReply(step=step).SerializeToString()]
    starts, stops = batch.bags.starts.tolist(), batch.bags.stops.tolist()
    for values, dim, start, stop in zip(
        floats, batch.tables.feature_dims, starts, stops, strict=True
    ):
        before, between = _framing(dim, values.nbytes, stop - start)
        parts += before, values, between, flags[start:stop]
    return Framed(b"".join(parts))


@functools.lru_cache(maxsize=4096)
def _framing(dim: int, values_bytes: int, found_bytes: int) -> tuple[bytes, bytes]:
    """What precedes a feature's values, and what stands between those and its flags."""
    before = _Result(dim=dim).SerializeToString()
    before += field_head(_Result.VALUES_FIELD_NUMBER, values_bytes)
    between = field_head(_Result.FOUND_FIELD_NUMBER, found_bytes)
    size = len(before) + values_bytes + len(between) + found_bytes
    return field_head(pb.GatewayLookupReply.FEATURES_FIELD_NUMBER, size) + before, between
