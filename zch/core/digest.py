"""Per-bucket checksums, and the digest that is built from them. See docs/formats.md."""

import hashlib
import json
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
import xxhash

from zch.core.declarations import without_lr
from zch.core.native import Int64s, core
from zch.core.records import Chunk, StoreState
from zch.errors import InvalidInput
from zch.tables import Table

# A summary has one line per bucket, with these fields. csrc/host/summary.hpp has them too.
SIZES = slice(0, 2)  # rows, pending
COUNTERS = slice(2, 5)  # evicted, expired, rejected
CHECKSUMS = slice(5, 10)  # one per column; 0 where it has no bytes
WHOLE = 10  # 1 where changes replace the bucket. Only a delta's file has this field.
SUMMARY_WIDTH = 11

BUCKET_DIGEST_BYTES = 16


class Summarizer:
    """Counts and checksums one table's buckets as their chunks pass, and checks their order."""

    def __init__(self, table: Table, buckets: range) -> None:
        self.table = table
        self.summary: Int64s = np.zeros((len(buckets), SUMMARY_WIDTH), np.int64)
        self.stop = 0  # No chunk has reached the lines from here on.
        self._first = buckets.start
        self._hasher = core.BucketHasher(
            buckets.start, self.summary, xxhash.xxh3_64_intdigest, xxhash.xxh3_64
        )

    def add(self, chunk: Chunk) -> None:
        if chunk.counters.size:
            self.summary[self._lines(chunk.counters[:, 0]), COUNTERS] += chunk.counters[:, 1:]
        if chunk.whole.size:
            self.summary[self._lines(chunk.whole), WHOLE] = 1
        if chunk.ids.size:
            self._hash(False, chunk.ids, chunk.usage, chunk.weights, chunk.state)
        if chunk.pending.size:
            self._hash(True, chunk.pending)

    def _lines(self, buckets: Int64s) -> Int64s:
        lines = buckets - self._first
        self.stop = max(self.stop, int(lines.max()) + 1)
        return lines

    def _hash(self, pending: bool, *columns: Any) -> None:
        contiguous = tuple(map(np.ascontiguousarray, columns))
        try:
            self.stop = max(self.stop, self._hasher.add(pending, len(columns[0]), contiguous))
        except ValueError as error:
            raise InvalidInput(f"table {self.table.name!r}: {error}") from None


def bytes_of(array: Any) -> memoryview:
    # A view with no elements cannot be cast.
    return np.ascontiguousarray(array).data.cast("B") if array.size else memoryview(bytearray())


class BucketDigests:
    """Folds the tables' summaries, in order of name, into one hash per bucket."""

    def __init__(self, buckets: range) -> None:
        self._hashers = [xxhash.xxh3_128() for _ in buckets]

    def add(self, name: str, summary: Int64s) -> None:
        prefix = name.encode() + b"\0"
        for line in np.flatnonzero(summary[:, SIZES].any(axis=1)):
            self._hashers[line].update(prefix + summary[line, CHECKSUMS].tobytes())

    def result(self) -> bytes:
        return b"".join(hasher.digest() for hasher in self._hashers)


def digest_chunks(
    chunks: Iterable[Chunk], state: StoreState, buckets: range
) -> Generator[bytes, None, None]:
    """Yields nothing but empty bytes, as signs of life, and last the buckets' digests."""
    digests = BucketDigests(buckets)
    summarizer = None
    for chunk in chunks:
        if summarizer is None or summarizer.table.name != chunk.table:
            if summarizer is not None:
                digests.add(summarizer.table.name, summarizer.summary)
            summarizer = Summarizer(state.tables[chunk.table], buckets)
        summarizer.add(chunk)
        yield b""
    if summarizer is not None:
        digests.add(summarizer.table.name, summarizer.summary)
    yield digests.result()


def canonical_json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def store_digest(state: StoreState, bucket_digests: Iterable[bytes]) -> str:
    head = {
        "clock": state.clock,
        "own_clock": state.own_clock,
        "seed": state.seed,
        "step": state.step,
        "tables": [without_lr(state.tables[name]) for name in sorted(state.tables)],
    }
    return hashlib.sha256(canonical_json(head) + b"".join(bucket_digests)).hexdigest()
