"""Reads across shards. Each sees one step."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from zch.arrays import Rows, join_rows, placed
from zch.batch import Batch
from zch.digest import store_digest
from zch.errors import InvalidInput, Unavailable
from zch.limits import MAX_LOOKUP_BYTES
from zch.native import Bools, Floats, Int32s, Int64s
from zch.records import StoreState
from zch.routing import BUCKETS, overlap
from zch.shard.interface import (
    Found,
    Header,
    Lookup,
    Missing,
    Selection,
    Shard,
    Status,
    Stream,
    TableStats,
)
from zch.shard.local import LocalShard
from zch.store.fleet import Fleet, with_rates
from zch.tables import quota_of

T = TypeVar("T")


def share_of(shard: Shard, bucket_starts: Int32s) -> slice:
    return slice(bucket_starts[shard.buckets.start], bucket_starts[shard.buckets.stop])


def check_lookup_size(fleet: Fleet, rows: Mapping[str, int]) -> None:
    size = sum(4 * count * fleet.table(name).dim for name, count in rows.items())
    if size > MAX_LOOKUP_BYTES:
        raise InvalidInput(
            f"the lookup would return {size:,} bytes, over the limit of {MAX_LOOKUP_BYTES:,}; "
            "split the batch"
        )


def lookup(
    fleet: Fleet, ids: Mapping[str, Int64s], missing: Missing, devices: Mapping[str, Any]
) -> dict[str, Rows]:
    """A row per ID, in order, on its table's entry in `devices` (None for the host)."""
    check_lookup_size(fleet, {name: part.size for name, part in ids.items()})
    first = fleet.shards[0]
    native = isinstance(first, LocalShard) and first.placement.backend == "native"
    if native and len(fleet.shards) == 1 and not any(devices.values()):
        # Nothing to route, and no wire or bus to spare.
        (reply,) = fleet.read(lambda shard, header: shard.lookup(header, ids, missing))
        return {name: found.rows for name, found in reply.tables.items()}
    batches = {name: Batch(part) for name, part in ids.items()}
    rows = lookup_distinct(fleet, batches, missing)
    return {name: b.expand(placed(rows[name], devices[name])) for name, b in batches.items()}


def lookup_distinct(
    fleet: Fleet, batches: Mapping[str, Batch], missing: Missing = Missing.INITIAL
) -> dict[str, Rows]:
    """A row per distinct ID. The arrays may be read-only."""
    return {
        name: join_rows([part.rows for part in parts])
        if parts
        else np.empty((0, fleet.table(name).dim), np.float32)
        for name, parts in _ask_owners(fleet, batches, missing).items()
    }


def lookup_found(fleet: Fleet, batches: Mapping[str, Batch], missing: Missing) -> Lookup:
    """A row per distinct ID, whether it was found, and the version that both are of."""
    shares = {
        shard: {name: b.ids[share_of(shard, b.bucket_starts)] for name, b in batches.items()}
        for shard in fleet.shards
    }
    # With no IDs at all, one shard still has to say the version.
    owners = [s for s, share in shares.items() if any(ids.size for ids in share.values())]
    replies = fleet.read(
        lambda shard, header: shard.lookup(header, shares[shard], missing),
        owners or list(shares)[:1],
    )
    tables = {}
    for name in batches:
        rows, found = zip(*(reply.tables[name] for reply in replies), strict=True)
        tables[name] = Found(join_rows(rows), np.concatenate(found))
    return Lookup(replies[0].version, tables)


def contains(fleet: Fleet, name: str, ids: Int64s) -> Bools:
    batch = Batch(ids)
    parts = _ask_owners(fleet, {name: batch}, Missing.NO_ROWS)[name]
    return np.concatenate([np.empty(0, bool), *(part.found for part in parts)])[batch.inverse]


def _ask_owners(
    fleet: Fleet, batches: Mapping[str, Batch], missing: Missing
) -> dict[str, list[Found]]:
    """One call per shard that owns any of the IDs, for all tables."""
    requests: dict[Shard, dict[str, Int64s]] = {}
    for shard in fleet.shards:
        for name, batch in batches.items():
            if (ids := batch.ids[share_of(shard, batch.bucket_starts)]).size:
                requests.setdefault(shard, {})[name] = ids
    replies = fleet.read(
        lambda shard, header: shard.lookup(header, requests[shard], missing), list(requests)
    )
    return {name: [r.tables[name] for r in replies if name in r.tables] for name in batches}


def statuses(fleet: Fleet, with_tables: bool) -> list[Status]:
    return fleet.read(lambda shard, header: shard.status(header, with_tables))


def stats(fleet: Fleet) -> dict[str, TableStats]:
    shares = statuses(fleet, with_tables=True)
    summed = [
        field.name
        for field in dataclasses.fields(TableStats)
        if field.name not in ("max_rows", "backend")
    ]
    result = {}
    for name, table in fleet.tables.items():
        parts = [share.tables[name] for share in shares if name in share.tables]
        quota = quota_of(table)
        result[name] = TableStats(
            max_rows=None if quota is None else quota * BUCKETS,
            backend="+".join(sorted({part.backend for part in parts})),
            **{field: sum(getattr(part, field) for part in parts) for field in summed},
        )
    return result


@contextlib.contextmanager
def streams(
    fleet: Fleet, start: Callable[[Shard, Header], Stream[T]], shards: list[Shard] | None = None
) -> Iterator[list[Stream[T]]]:
    """Streams at one version. Read them side by side: one that idles loses its hold."""
    opened = fleet.read(start, shards, discard=lambda stream: stream.close())
    try:
        yield opened
    finally:
        for stream in opened:
            stream.close()


def state_of(fleet: Fleet, opened: list[Stream[T]]) -> StoreState:
    """A table that some shards lack is being created, and has no records there."""
    tables = {name: table for stream in opened for name, table in stream.state.tables.items()}
    return dataclasses.replace(opened[0].state, tables=with_rates(tables, fleet.tables))


def digest(fleet: Fleet) -> tuple[StoreState, str, dict[str, int]]:
    """The digest, with the state and the rows per table that it is of."""
    with streams(fleet, lambda shard, header: shard.digest(header)) as opened:
        parts = fleet.each(lambda stream: b"".join(stream.items), opened)
    state = state_of(fleet, opened)
    rows = {
        name: sum(stream.sizes[name].rows for stream in opened if name in stream.sizes)
        for name in state.tables
    }
    return state, store_digest(state, parts), rows


def export(fleet: Fleet, name: str, buckets: range) -> tuple[Int64s, Floats]:
    selection = Selection(name, buckets)
    owners = [shard for shard in fleet.shards if overlap(shard.buckets, buckets)]
    with streams(fleet, lambda shard, header: shard.dump(header, selection), owners) as opened:
        starts = np.cumsum([0, *(s.sizes[name].rows if name in s.sizes else 0 for s in opened)])
        ids = np.empty(starts[-1], np.int64)
        weights = np.empty((ids.size, fleet.table(name).dim), np.float32)

        def fill(rank: int) -> None:
            at = starts[rank]
            for chunk in opened[rank].items:
                end = at + chunk.ids.size
                ids[at:end], weights[at:end], at = chunk.ids, chunk.weights, end
            if at != starts[rank + 1]:
                raise Unavailable(f"{owners[rank].name} ended its export early; try again")

        fleet.each(fill, range(len(opened)))
    order = np.argsort(ids)
    return ids[order], weights[order]
