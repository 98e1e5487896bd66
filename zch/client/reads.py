"""Reads across shards. Each sees one step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from zch.client.session import Session, with_rates
from zch.core.declarations import quota_of
from zch.core.digest import store_digest
from zch.core.floats import as_floats
from zch.core.native import Floats, Int64s
from zch.core.records import Size, StoreState
from zch.core.routing import BUCKETS, overlap
from zch.core.rows import Missing
from zch.engine.records import TableStats
from zch.errors import InvalidInput, Unavailable
from zch.shard.interface import Header, Selection, ShardHandle, Status, Stream
from zch.transport import deadlines
from zch.transport.retry import restarting
from zch.transport.transport import B, Lookup

T = TypeVar("T")
P = ParamSpec("P")


def lookup(session: Session, batch: B, missing: Missing, placing: bool) -> Lookup[B]:
    deadline = deadlines.current(session.transport.timeout)
    return deadline.run(lambda: _lookup(session, batch, missing, placing))


def _lookup(session: Session, batch: B, missing: Missing, placing: bool) -> Lookup[B]:
    transport = session.transport
    try:
        found = transport.following(lambda: transport.lookup(batch, missing, placing))
    except InvalidInput:
        # A restore may have removed a table, or given it another dim.
        session.refresh()
        tables = session.select(table.name for table in batch.tables.by_feature)
        if tables.feature_dims == batch.tables.feature_dims:
            raise
        return _lookup(session, batch.remade(tables, transport.world_size), missing, placing)
    session.keep_current()
    if found.is_narrowed and not session.select(batch.tables.names).are_bfloat16:
        # Another client has just given a table more bits than came over the wire.
        tables = session.select(table.name for table in batch.tables.by_feature)
        return _lookup(session, batch.remade(tables, transport.world_size), missing, placing)
    return found


def streaming(read: Callable[Concatenate[Session, P], T]) -> Callable[Concatenate[Session, P], T]:
    """The read begins again if a worker restarts, or the store moves, in the middle of it."""

    @functools.wraps(read)
    def persistent(session: Session, /, *args: P.args, **kwargs: P.kwargs) -> T:
        once = functools.partial(read, session, *args, **kwargs)
        return restarting(lambda: session.transport.following(once), session.transport.timeout)

    return persistent


def statuses(session: Session, with_tables: bool) -> list[Status]:
    transport = session.transport

    def read() -> list[Status]:
        found = transport.read(lambda shard, header: shard.status(header, with_tables))
        session.keep_current()
        return found

    return transport.following(read)


def settled_step(session: Session) -> int:
    def read() -> int:
        session.commit_decided(statuses(session, with_tables=False))
        return session.position.version.step

    return session.transport.following(read)


def stats(session: Session) -> dict[str, TableStats]:
    shares = session.transport.collect("stats", lambda: statuses(session, with_tables=True))
    summed = [
        field.name
        for field in dataclasses.fields(TableStats)
        if field.name not in ("max_rows", "backend")
    ]
    result = {}
    for name, table in session.schema.tables.items():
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
    session: Session,
    start: Callable[[ShardHandle, Header], Stream[T]],
    shards: list[ShardHandle] | None = None,
) -> Iterator[list[Stream[T]]]:
    """Streams at one version. Read them side by side, as each keeps old rows until it ends."""
    opened = session.transport.read(start, shards, discard=lambda stream: stream.close())
    try:
        session.keep_current()
        yield opened
    finally:
        for stream in opened:
            stream.close()


def state_of(session: Session, opened: list[Stream[T]]) -> StoreState:
    """A table that some shards lack is being created, and has no records there."""
    tables = {name: table for stream in opened for name, table in stream.state.tables.items()}
    return dataclasses.replace(opened[0].state, tables=with_rates(tables, session.schema.tables))


@streaming
def digest(session: Session) -> tuple[StoreState, str, dict[str, int]]:
    """The digest, with the state and the rows per table that it is of."""
    transport = session.transport

    def read(stream: Stream[bytes]) -> tuple[bytes, Mapping[str, Size]]:
        return b"".join(stream.items), stream.sizes

    with (
        transport.sharing_errors("digest"),
        streams(session, lambda shard, header: shard.digest(header)) as opened,
    ):
        parts = transport.collect("digest", lambda: transport.each(read, opened))
    state = state_of(session, opened)
    rows = {
        name: sum(sizes[name].rows for _, sizes in parts if name in sizes) for name in state.tables
    }
    return state, store_digest(state, [part for part, _ in parts]), rows


def export(session: Session, name: str, buckets: range) -> tuple[Int64s, Floats]:
    topic = f"export of table {name!r} and buckets {buckets.start} to {buckets.stop}"
    parts = session.transport.collect(topic, lambda: [_records_of(session, name, buckets)])
    ids, weights = map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]
    order = np.argsort(ids)
    return ids[order], weights[order]


@streaming
def _records_of(session: Session, name: str, buckets: range) -> tuple[Int64s, Floats]:
    selection = Selection(name, buckets, weights_only=True)
    owners = [shard for shard in session.transport.shards if overlap(shard.buckets, buckets)]
    with streams(session, lambda shard, header: shard.dump(header, selection), owners) as opened:
        starts = np.cumsum([0, *(s.sizes[name].rows if name in s.sizes else 0 for s in opened)])
        ids = np.empty(starts[-1], np.int64)
        weights = np.empty((ids.size, session.table(name).dim), np.float32)

        def fill(rank: int) -> None:
            at = starts[rank]
            for chunk in opened[rank].items:
                end = at + chunk.ids.size
                ids[at:end], weights[at:end], at = chunk.ids, as_floats(chunk.weights), end
            if at != starts[rank + 1]:
                raise Unavailable(f"{owners[rank].name} ended its export early; try again")

        session.transport.each(fill, range(len(opened)))
    return ids, weights
