"""Per-bucket checksums, and the digest that is built from them. See docs/formulas.md."""

import hashlib
import json
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
import xxhash

from zch.core.declarations import without_lr
from zch.core.native import Int64s
from zch.core.records import Chunk, StoreState, columns_of
from zch.core.routing import buckets_of
from zch.errors import InvalidInput
from zch.tables import Table

# A summary has one line per bucket, with these fields.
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
        self._buckets = buckets
        self._columns = columns_of(table)
        # A bucket may span chunks, so the last one's hashes stay open.
        self._open: dict[int, tuple[int, xxhash.xxh3_64]] = {}
        self._last: dict[bool, tuple[int, int]] = {}

    def add(self, chunk: Chunk) -> None:
        self.summary[chunk.counters[:, 0] - self._buckets.start, COUNTERS] += chunk.counters[:, 1:]
        self.summary[chunk.whole - self._buckets.start, WHOLE] = 1
        for pending, ids in ((False, chunk.ids), (True, chunk.pending[:, 0])):
            if not ids.size:
                continue
            runs = self._runs(ids, pending)
            for number, column in enumerate(self._columns):
                if column.of_pending == pending and column.line_bytes:
                    self._hash(number, getattr(chunk, column.name), runs)

    def _runs(self, ids: Int64s, pending: bool) -> list[tuple[int, int, int]]:
        """(line of the summary, first row, end row) for each bucket in `ids`."""
        lines = buckets_of(ids) - self._buckets.start
        rises = np.diff(lines)
        if (
            (int(lines[0]), int(ids[0])) <= self._last.get(pending, (-1, 2**63))
            or lines[-1] >= len(self._buckets)
            or ((rises < 0) | ((rises == 0) & (ids[1:] <= ids[:-1]))).any()
        ):
            raise InvalidInput(f"table {self.table.name!r}: records are out of order")
        self._last[pending] = int(lines[-1]), int(ids[-1])
        edges = np.concatenate([[0], np.flatnonzero(rises) + 1, [ids.size]])
        present = lines[edges[:-1]]
        self.summary[present, int(pending)] += np.diff(edges)
        return list(zip(present.tolist(), edges[:-1].tolist(), edges[1:].tolist(), strict=True))

    def _hash(self, number: int, array: Any, runs: list[tuple[int, int, int]]) -> None:
        data, width = bytes_of(array), self._columns[number].line_bytes
        open_line, hasher = self._open.get(number) or (-1, xxhash.xxh3_64())
        checksums = self.summary.view(np.uint64)[:, CHECKSUMS.start + number]
        for line, start, stop in runs:
            if line != open_line:
                hasher.reset()
            hasher.update(data[start * width : stop * width])
            checksums[line] = hasher.intdigest()
        self._open[number] = runs[-1][0], hasher


def bytes_of(array: Any) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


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
