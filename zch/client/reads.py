"""Reads across shards. Each sees one step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from zch.client.agreement import decided
from zch.client.fleet import Fleet, with_rates
from zch.core.arrays import Rows, join_rows, placed
from zch.core.batch import Batch, BatchOfBags
from zch.core.declarations import quota_of
from zch.core.digest import store_digest
from zch.core.native import Bools, Floats, Int32s, Int64s
from zch.core.recent import Recent
from zch.core.records import StoreState
from zch.core.routing import BUCKETS, overlap
from zch.errors import InvalidInput, Unauthorized, Unavailable
from zch.limits import MAX_LOOKUP_BYTES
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
from zch.transport.grpc.retry import restarting

T = TypeVar("T")
P = ParamSpec("P")


def streaming(read: Callable[Concatenate[Fleet, P], T]) -> Callable[Concatenate[Fleet, P], T]:
    """The read begins again if a worker restarts, or the store moves, in the middle of it."""

    @functools.wraps(read)
    def persistent(fleet: Fleet, /, *args: P.args, **kwargs: P.kwargs) -> T:
        once = functools.partial(read, fleet, *args, **kwargs)
        return restarting(lambda: fleet.following(once), fleet.timeout)

    return persistent


def share_of(shard: Shard, bucket_starts: Int32s) -> slice:
    return slice(bucket_starts[shard.buckets.start], bucket_starts[shard.buckets.stop])


def check_lookup_size(fleet: Fleet, rows: Mapping[str, int]) -> None:
    size = sum(4 * count * fleet.table(name).dim for name, count in rows.items())
    if size > MAX_LOOKUP_BYTES:
        raise InvalidInput(
            f"the lookup would return {size:,} bytes, over the limit of {MAX_LOOKUP_BYTES:,}; "
            "split the batch"
        )


def begin_lookup(
    fleet: Fleet,
    ids: Mapping[str, Int64s],
    missing: Missing,
    devices: Mapping[str, Any],
    recent: Recent[Batch],
) -> Callable[[], dict[str, Rows]]:
    """Copies the IDs, and returns the rest of the work, which gives a row per ID, in order.

    The rows go to their table's entry in `devices`, where None is the host.
    """
    check_lookup_size(fleet, {name: part.size for name, part in ids.items()})
    direct = sums_bags(fleet) and not any(devices.values())
    if direct and not recent.is_wanted:
        # Nothing to route, and no update to share a deduplication with.
        return functools.partial(
            _lookup_as_given, fleet, {n: i.copy() for n, i in ids.items()}, missing
        )
    batches = {name: Batch(part) for name, part in ids.items()}
    for name, batch in batches.items():
        recent.keep(name, ids[name], batch)
    if direct:
        return functools.partial(_lookup_as_bags_of_one, fleet, batches, missing)
    return functools.partial(_lookup_and_expand, fleet, batches, missing, devices)


def _lookup_as_given(fleet: Fleet, ids: Mapping[str, Int64s], missing: Missing) -> dict[str, Rows]:
    (reply,) = fleet.read(lambda shard, header: shard.lookup(header, ids, missing))
    return {name: found.rows for name, found in reply.tables.items()}


def _lookup_as_bags_of_one(
    fleet: Fleet, batches: Mapping[str, Batch], missing: Missing
) -> dict[str, Rows]:
    bags = {
        name: BatchOfBags(batch, np.arange(batch.inverse.size + 1, dtype=np.int32))
        for name, batch in batches.items()
    }
    return lookup_bags(fleet, bags, missing)


def _lookup_and_expand(
    fleet: Fleet, batches: Mapping[str, Batch], missing: Missing, devices: Mapping[str, Any]
) -> dict[str, Rows]:
    rows = lookup_distinct(fleet, batches, missing)
    return {name: b.expand(placed(rows[name], devices[name])) for name, b in batches.items()}


def sums_bags(fleet: Fleet) -> bool:
    """With no wire or bus to spare, a lone shard reads rows straight into their bags' sums."""
    return len(fleet.shards) == 1 and getattr(fleet.shards[0], "sums_bags", False)


def lookup_bags(
    fleet: Fleet, bags: Mapping[str, BatchOfBags], missing: Missing = Missing.INITIAL
) -> dict[str, Rows]:
    (only,) = fleet.shards
    assert isinstance(only, LocalShard)
    return fleet.read(lambda _, header: only.lookup_bags(header, bags, missing))[0].rows


def lookup_distinct(
    fleet: Fleet, batches: Mapping[str, Batch], missing: Missing = Missing.INITIAL
) -> dict[str, Rows]:
    """A row per distinct ID. The arrays may be read-only."""
    replies = fleet.following(lambda: _ask_owners(fleet, batches, missing))
    return {name: _joined_rows(fleet, name, replies) for name in batches}


def lookup_found(fleet: Fleet, batches: Mapping[str, Batch], missing: Missing) -> Lookup:
    """A row per distinct ID, whether it was found, and the version that both are of."""
    replies = fleet.following(lambda: _ask_owners(fleet, batches, missing))
    tables = {n: Found(_joined_rows(fleet, n, replies), _joined_hits(n, replies)) for n in batches}
    return Lookup(replies[0].version if replies else statuses(fleet, False)[0].version, tables)


def contains(fleet: Fleet, name: str, ids: Int64s) -> Bools:
    batch = Batch(ids)
    replies = fleet.following(lambda: _ask_owners(fleet, {name: batch}, Missing.NO_ROWS))
    return _joined_hits(name, replies)[batch.inverse]


def _joined_rows(fleet: Fleet, name: str, replies: list[Lookup]) -> Rows:
    parts = [reply.tables[name].rows for reply in replies if name in reply.tables]
    return join_rows(parts) if parts else np.empty((0, fleet.table(name).dim), np.float32)


def _joined_hits(name: str, replies: list[Lookup]) -> Bools:
    parts = [reply.tables[name].found for reply in replies if name in reply.tables]
    return np.concatenate([np.empty(0, bool), *parts])


def _ask_owners(fleet: Fleet, batches: Mapping[str, Batch], missing: Missing) -> list[Lookup]:
    """One call per shard that owns any of the IDs, for all tables."""
    requests: dict[Shard, dict[str, Int64s]] = {}
    for shard in fleet.shards:
        for name, batch in batches.items():
            if (ids := batch.ids[share_of(shard, batch.bucket_starts)]).size:
                requests.setdefault(shard, {})[name] = ids
    return fleet.read(
        lambda shard, header: shard.lookup(header, requests[shard], missing), list(requests)
    )


def statuses(fleet: Fleet, with_tables: bool) -> list[Status]:
    return fleet.following(lambda: fleet.read(lambda shard, h: shard.status(h, with_tables)))


def settled_step(fleet: Fleet) -> int:
    """A step stands once it is prepared everywhere, even if its writer then died."""

    def settle() -> int:
        found = statuses(fleet, with_tables=False)
        if (version := decided([(s.version, s.staged) for s in found])) != found[0].version:
            # A read-only client leaves it to the next writer.
            with contextlib.suppress(Unauthorized):
                fleet.each(lambda shard: shard.commit(Header(fleet.identity, 0, version)))
                fleet.advance(version)
        step = fleet.told_step = fleet.version.step
        return step

    return fleet.following(settle)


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
    """Streams at one version. Read them side by side, as each keeps old rows until it ends."""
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


@streaming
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


@streaming
def export(fleet: Fleet, name: str, buckets: range) -> tuple[Int64s, Floats]:
    selection = Selection(name, buckets, weights_only=True)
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
