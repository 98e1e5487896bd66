"""What lookups and steps share on the wire: batches, arrays and regions. Decoders trust nothing."""

import operator
from typing import Any, NamedTuple

import numpy as np

from zch import limits
from zch.core.batch import Share
from zch.core.native import core
from zch.core.rows import Rows, reader_of
from zch.errors import InvalidInput
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.array_codec import BFLOAT16, FLOAT32
from zch.transport.grpc.wire import WithRows, framed

_ALIGNMENT = 64


def piece_bytes_for(region: object | None) -> int:
    return limits.PIECE_BYTES if region is None else limits.SHARED_PIECE_BYTES


def value_bytes(dtype: int) -> int:
    if dtype == BFLOAT16:
        return 2
    if dtype not in (0, FLOAT32):
        raise InvalidInput(f"the dtype must be FLOAT32 or BFLOAT16, not {dtype}")
    return 4


def bytes_of(array: Any) -> memoryview:
    return memoryview(b"" if array is None else array.view(np.uint8))


def array_in(what: str, data: bytes, dtype: str, count: int) -> Any:
    """Read-only."""
    if len(data) != count * (itemsize := int(dtype[2:])):
        raise InvalidInput(
            f"{what} must be {count:,} items of {itemsize} bytes, not {len(data):,} bytes"
        )
    return np.frombuffer(data, dtype)


def put_tables(target: pb.Batch, share: Share) -> None:
    target.tables, target.dims, target.sizes = core.write_tables(share)


def floats_in(batch: pb.Batch) -> int:
    """Of its rows, before its IDs have come. It means nothing if the batch is malformed."""
    sizes, dims = batch.sizes, batch.dims
    if len(sizes) % 4 or len(dims) != len(sizes) or len(sizes) > 4 * limits.MAX_TABLES:
        return 0
    return sum(map(operator.mul, memoryview(sizes).cast("I"), memoryview(dims).cast("I")))


def share_in(batch: pb.Batch, ids: bytes | memoryview) -> Share:
    if len(tables := batch.tables) > 8 * limits.MAX_TABLES:
        raise InvalidInput(f"a request names more than {limits.MAX_TABLES:,} tables")
    try:
        return core.read_share(tables, batch.dims, batch.sizes, ids)
    except ValueError as error:
        raise InvalidInput(str(error)) from None


class Arrays(NamedTuple):
    """The bytes of a call's arrays in a region."""

    ids: memoryview
    counts: memoryview
    rows: memoryview


def room_for(use: pb.RegionUse) -> int:
    return _aligned(use.ids_bytes) + _aligned(use.counts_bytes) + use.rows_bytes


def arrays_in(memory: memoryview, use: pb.RegionUse) -> Arrays:
    if (end := room_for(use)) > len(memory):
        raise InvalidInput(f"the arrays take {end:,} bytes, but the region has {len(memory):,}")
    counts = memory[_aligned(use.ids_bytes) :][: use.counts_bytes]
    return Arrays(memory[: use.ids_bytes], counts, memory[end - use.rows_bytes : end])


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class RowSender:
    """Puts a share's rows into one message after another, or beside them into a region."""

    def __init__(self, rows: Rows | None, share: Share, dtype: int, shared: Arrays | None) -> None:
        self._width = value_bytes(dtype)
        self._reader = None
        if rows is not None and share.size:
            self._reader = reader_of(rows, share, dtype == BFLOAT16)
        self._room = None if shared is None else shared.rows
        self.left = 0 if self._reader is None else self._width * share.floats  # In bytes.
        if self._room is not None and len(self._room) != self.left:
            raise InvalidInput(f"rows_bytes must be {self.left:,}, not {len(self._room):,}")

    def next_size(self, most_bytes: int) -> int:
        """Of whole rows."""
        if self._reader is None or self.left <= most_bytes:
            return self.left
        return self._width * self._reader.fitting(most_bytes // self._width)

    def with_rows(self, message: Any, size: int) -> Any:
        """What to send for the message and the next `size` bytes, which are read only now."""
        self.left -= size
        if self._reader is None:
            return message
        if self._room is None:
            return framed(message, self._reader, size)
        self._reader.read_into(self._room[:size])
        self._room, message.shared_bytes = self._room[size:], size
        return message


class RowReceiver:
    """Finds each message's rows, in it or beside it in a region."""

    def __init__(self, shared_rows: memoryview | None) -> None:
        self._room = shared_rows

    def rows_of(self, piece: WithRows) -> bytes | memoryview:
        if self._room is None:
            return piece.rows
        size = piece.message.shared_bytes
        rows, self._room = self._room[:size], self._room[size:]
        return rows
