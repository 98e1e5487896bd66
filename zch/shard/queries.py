"""A table's records as users ask for them, with their counts and optimizer state."""

import dataclasses
from collections.abc import Generator

import numpy as np

from zch.core.records import Chunk, most_counted, rows_per_chunk
from zch.shard.interface import Query, Selection, Stream, Version
from zch.shard.streams import Streams
from zch.shard.tables import ShardTables


def answered(
    streams: Streams, tables: ShardTables, version: Version, query: Query
) -> Stream[Chunk]:
    """The caller holds the read lock, and does not while it reads the stream."""
    if query.ids is not None:
        chunks = _of_ids(tables, query)
        return Stream(version, tables.state, {}, (chunk for chunk in chunks), lambda: None)
    wanted = Selection(query.table, query.buckets, without_rows=query.counts or query.top > 0)
    dump = streams.open(tables, version, wanted)
    rows = (Chunk(c.table, c.ids, c.usage, c.weights, c.state) for c in dump.items if c.ids.size)

    def top() -> Generator[Chunk, None, None]:
        ids, counts = most_counted(rows, query.top).T
        yield Chunk(query.table, ids.copy(), np.outer(counts, [1, 0, 0]))

    return dataclasses.replace(dump, items=top() if query.top else rows)


def _of_ids(tables: ShardTables, query: Query) -> list[Chunk]:
    """Those that have a row. They are copied at once, as they take no more than a lookup."""
    assert query.ids is not None
    if (records := tables.engine.scan().get(query.table)) is None:
        return []
    slots, most = records.slots_of(False, query.ids), rows_per_chunk(records.table)
    slots = slots[slots >= 0]
    parts = (slots[at : at + most] for at in range(0, slots.size, most))
    return [records.chunk_of(records.lines(False, part), part, with_state=True) for part in parts]
