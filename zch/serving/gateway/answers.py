"""The gateway's two methods, from request to reply."""

from collections.abc import Callable
from typing import TypeAlias

from zch.client import reads
from zch.client.client import Client
from zch.core.native import Bools, Floats
from zch.core.pooling import pool
from zch.serving.gateway.features import bags_of, checked_bytes, read_features, read_missing
from zch.serving.gateway.upstream import NoTables, Upstream
from zch.transport.grpc import gateway_pb2 as pb
from zch.transport.grpc.wire import field_head

# Counts bytes against the call until it ends, or raises if the gateway has too many in flight.
Hold: TypeAlias = Callable[[int], None]

_Result = pb.GatewayLookupReply.Feature


def lookup(
    upstream: Upstream, request: pb.GatewayLookupRequest, hold: Hold
) -> pb.GatewayLookupReply:
    missing, features = read_missing(request), read_features(request)
    bags, weights = bags_of(features)

    def answer(client: Client) -> pb.GatewayLookupReply:
        batch = client.batch([feature.table for feature in features], bags)
        hold(checked_bytes(batch))
        with client.lookup(batch, missing) as found:
            checked_bytes(found.batch)  # A restore may change a dim.
            floats, flags = pool(found.batch, found.rows(), weights).floats, found.flags()
        # With no IDs, no worker has told the step.
        version = found.version if flags.size else reads.statuses(client.session, False)[0].version
        reply = pb.GatewayLookupReply(step=version.step)
        dims = found.batch.tables.feature_dims
        for values, dim, start, stop in zip(floats, dims, bags.starts, bags.stops, strict=True):
            result = reply.features.add(dim=dim)
            _put_packed(result, _Result.VALUES_FIELD_NUMBER, values)
            _put_packed(result, _Result.FOUND_FIELD_NUMBER, flags[start:stop])
        return reply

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


def _put_packed(result: _Result, field: int, array: Floats | Bools) -> None:
    """On the wire, packed floats and bools are an array's own bytes. `extend` would box each."""
    if array.size:
        result.MergeFromString(b"".join((field_head(field, array.nbytes), array.data)))
