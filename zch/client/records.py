"""A table's records, with all that the store keeps of them."""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from zch.client import reads
from zch.client.session import Session
from zch.core.declarations import state_dim
from zch.core.floats import as_floats
from zch.core.native import Int64s
from zch.core.records import Chunk, columns_of, top_lines
from zch.core.routing import buckets_of
from zch.shard.interface import Query, ShardHandle
from zch.tables import Table

T = TypeVar("T")


class Records(NamedTuple, Generic[T]):
    """A line for each ID. One that was not `found` has zeros."""

    ids: T
    found: T
    weights: T
    state: T  # The optimizer's.
    count: T  # type: ignore[assignment]  # It hides tuple.count.
    last_step: T


def of_ids(session: Session, table: Table, ids: Int64s) -> Records[np.ndarray]:
    """In the order of `ids`, which may repeat."""
    transport, topic = session.transport, f"records of table {table.name!r}"
    # On a group, each shard answers for the IDs of all ranks.
    asked = np.unique(np.concatenate(transport.collect(topic, lambda: [np.unique(ids)])))
    buckets = buckets_of(asked)

    def query(shard: ShardHandle) -> Query:
        own = (buckets >= shard.buckets.start) & (buckets < shard.buckets.stop)
        return Query(table.name, asked[own])

    held = _joined(table, _chunks(session, topic, query))
    places = held.ids.searchsorted(ids)
    found = places < held.ids.size
    found[found] = held.ids[places[found]] == ids[found]
    columns = [np.zeros((ids.size, *column.shape[1:]), column.dtype) for column in held[2:]]
    for column, source in zip(columns, held[2:], strict=True):
        column[found] = source[places[found]]
    return Records(ids.copy(), found, *columns)


def of_buckets(session: Session, table: Table, buckets: range) -> Records[np.ndarray]:
    """By ascending ID."""
    topic = f"records of table {table.name!r} and buckets {buckets.start} to {buckets.stop}"
    return _joined(table, _chunks(session, topic, lambda _: Query(table.name, buckets=buckets)))


def top(session: Session, name: str, most: int) -> Int64s:
    """Lines of (id, count)."""
    chunks = _chunks(session, f"top {most} of table {name!r}", lambda _: Query(name, top=most))
    return _by_count(chunks, most)


def counts(session: Session, name: str) -> Int64s:
    """The same, for all rows."""
    chunks = _chunks(session, f"counts of table {name!r}", lambda _: Query(name, counts=True))
    return _by_count(chunks, sum(chunk.ids.size for chunk in chunks))


def _by_count(chunks: list[Chunk], most: int) -> Int64s:
    parts = [np.column_stack([chunk.ids, chunk.usage[:, 0]]) for chunk in chunks]
    return top_lines([np.empty((0, 2), np.int64), *parts], most)


def _chunks(session: Session, topic: str, query: Callable[[ShardHandle], Query]) -> list[Chunk]:
    return session.transport.collect(topic, functools.partial(_own_chunks, session, query))


@reads.streaming
def _own_chunks(session: Session, query: Callable[[ShardHandle], Query]) -> list[Chunk]:
    with reads.streams(
        session, lambda shard, header: shard.records(header, query(shard))
    ) as opened:
        by_shard = session.transport.each(lambda stream: list(stream.items), opened)
    return [chunk for chunks in by_shard for chunk in chunks]


def _joined(table: Table, chunks: list[Chunk]) -> Records[np.ndarray]:
    ids = np.concatenate([np.empty(0, np.int64), *(chunk.ids for chunk in chunks)])
    order = np.argsort(ids)

    def column(name: str, width: int, dtype: DTypeLike) -> np.ndarray:
        parts = (getattr(chunk, name) for chunk in chunks if chunk.ids.size)
        flat = np.concatenate([np.empty(0, dtype), *parts], axis=None)
        return flat.reshape(ids.size, width)[order]

    count, last_step, _ = np.ascontiguousarray(column("usage", 3, np.int64).T)
    _, _, stored, *_ = columns_of(table)
    weights = as_floats(column("weights", table.dim, stored.dtype))
    state = column("state", state_dim(table), np.float32)
    return Records(ids[order], np.ones(ids.size, np.bool_), weights, state, count, last_step)
