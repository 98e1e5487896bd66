"""The gateway's two methods, from request to reply."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from zch.client import reads
from zch.client.fleet import Fleet
from zch.core.batch import Batch
from zch.core.native import Bools, Floats, Int32s
from zch.serving.gateway.features import Feature, checked_bytes, read_features, read_missing
from zch.serving.gateway.pooling import pooled
from zch.serving.gateway.upstream import NoTables, Upstream
from zch.shard.interface import Lookup
from zch.transport.grpc import gateway_pb2 as pb

# Counts bytes against the call until it ends, or raises if the gateway has too many in flight.
Hold: TypeAlias = Callable[[int], None]

_Result = pb.GatewayLookupReply.Feature
_LENGTH_DELIMITED = 2


def lookup(
    upstream: Upstream, request: pb.GatewayLookupRequest, hold: Hold
) -> pb.GatewayLookupReply:
    missing, features = read_missing(request), read_features(request)
    batches, indexes = _deduplicate(features)

    def fetch(fleet: Fleet) -> Lookup:
        hold(checked_bytes(features, [fleet.table(feature.table).dim for feature in features]))
        return reads.lookup_found(fleet, batches, missing)

    fetched = upstream.read(fetch)
    tables = [fetched.tables[feature.table] for feature in features]
    checked_bytes(features, [rows.shape[1] for rows, _ in tables])  # A restore may change a dim.
    reply = pb.GatewayLookupReply(step=fetched.version.step)
    for feature, (rows, found), index in zip(features, tables, indexes, strict=True):
        result = reply.features.add(dim=rows.shape[1])
        values = pooled(feature, rows, index).astype("<f4", copy=False)
        _put_packed(result, _Result.VALUES_FIELD_NUMBER, values)
        _put_packed(result, _Result.FOUND_FIELD_NUMBER, found[index])
    return reply


def tables(
    upstream: Upstream, request: pb.GatewayTablesRequest, hold: Hold
) -> pb.GatewayTablesReply:
    def describe(fleet: Fleet) -> pb.GatewayTablesReply:
        step = reads.statuses(fleet, with_tables=False)[0].version.step
        fleet.refresh()  # A trainer may have added tables.
        reply = pb.GatewayTablesReply(step=step)
        for name, table in sorted(fleet.tables.items()):
            reply.tables.add(name=name, dim=table.dim)
        return reply

    try:
        return upstream.read(describe)
    except NoTables:
        return pb.GatewayTablesReply()


def _deduplicate(features: Sequence[Feature]) -> tuple[dict[str, Batch], list[Int32s]]:
    """One batch per table, and for each feature where its IDs are among the distinct ones."""
    sharers: dict[str, list[Feature]] = {}
    for feature in features:
        sharers.setdefault(feature.table, []).append(feature)
    batches, indexes = {}, {}
    for table, group in sharers.items():
        batches[table] = batch = Batch(np.concatenate([feature.ids for feature in group]))
        ends = list(itertools.accumulate(feature.ids.size for feature in group))
        indexes[table] = iter(np.split(batch.inverse, ends[:-1]))
    return batches, [next(indexes[feature.table]) for feature in features]


def _put_packed(result: _Result, field: int, array: Floats | Bools) -> None:
    """On the wire, packed floats and bools are an array's own bytes. `extend` would box each."""
    if not array.size:
        return
    head, size = bytearray([field << 3 | _LENGTH_DELIMITED]), array.nbytes
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    result.MergeFromString(b"".join((head, array.data)))
