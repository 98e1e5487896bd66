"""A lookup and its reply on the wire: whole, in pieces, or with their arrays in a region."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from zch.core.batch import Share
from zch.core.floats import from_bfloat16
from zch.core.native import Floats, core
from zch.core.rows import NO_ROWS, Found, HostRows, Missing, Rows
from zch.errors import ZchError
from zch.limits import MAX_REPLY_BYTES
from zch.shard.interface import LookupReply
from zch.transport.grpc import batch_codec, codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.array_codec import BFLOAT16
from zch.transport.grpc.batch_codec import (
    Arrays,
    RowReceiver,
    RowSender,
    array_in,
    bytes_of,
    value_bytes,
)
from zch.transport.grpc.regions import Lease
from zch.transport.grpc.wire import WithRows

# Takes whole rows of a share as they arrive, and the float at which they begin.
Place: TypeAlias = Callable[[int, Floats], None]


class Question(NamedTuple):
    """What a lookup asks of one worker."""

    header: pb.Header
    share: Share
    missing: Missing
    again: bool = False  # Its last answer was at another version than the other workers'.
    are_bfloat16: bool = False  # All its tables, so their rows come in 16 bits.


def reply_bytes(share: Share, missing: Missing, dtype: int) -> int:
    """Of its rows."""
    return 0 if missing == Missing.NO_ROWS else share.floats * value_bytes(dtype)


def encode_request(
    question: Question, dtype: Any, lease: Lease | None = None
) -> pb.BatchLookupRequest:
    header, share, missing, again, _ = question
    request = pb.BatchLookupRequest(header=header, missing=missing.name, dtype=dtype, again=again)
    batch_codec.put_tables(request.batch, share)
    if lease is None:
        request.batch.ids = share.ids.tobytes()
    else:
        request.region.CopyFrom(lease.use)
        lease.arrays.ids[:] = bytes_of(share.ids)
    return request


def encode_reply(
    reply: LookupReply,
    share: Share,
    missing: Missing,
    dtype: int,
    shared: Arrays | None = None,
    piece_bytes: int = MAX_REPLY_BYTES,
) -> Iterator[Any]:
    """Each piece is read from the shard as it is taken."""
    version, (rows, flags) = reply
    sender = RowSender(None if missing == Missing.NO_ROWS else rows, share, dtype, shared)
    first = pb.BatchLookupReply(found=flags.tobytes())
    codec.put_version(first.version, version)
    yield sender.with_rows(first, sender.next_size(piece_bytes))
    while sender.left:
        yield sender.with_rows(pb.BatchLookupReply(), sender.next_size(piece_bytes))


def decode_reply(
    pieces: Iterator[WithRows],
    share: Share,
    missing: Missing,
    dtype: int,
    lease: Lease | None = None,
    place: Place | None = None,
) -> LookupReply:
    """With `place`, the rows go there, and the result has none."""
    floats = 0 if missing == Missing.NO_ROWS else share.floats
    shared = None if lease is None else lease.reply_rows()
    try:
        first = next(pieces)
        flags = array_in("found", first.message.found, "|b1", share.size)
        data = map(RowReceiver(shared).rows_of, itertools.chain([first], pieces))
        if place is not None:
            rows = _placed(data, floats, dtype, place)
        elif shared is not None or len(first.rows) == floats * value_bytes(dtype):
            _check_ended(floats - sum(map(len, data)) // value_bytes(dtype))
            rows = HostRows(_floats_in(first.rows if shared is None else shared, dtype))
        else:
            rows = _collected(data, floats, dtype)
    except (ValueError, StopIteration) as error:
        raise ZchError(f"a worker's reply does not fit the lookup: {error}") from None
    if lease is not None and shared is not None:
        lease.give_back_once_freed(shared)
    return LookupReply(codec.decode_version(first.message.version), Found(rows, flags))


def _floats_in(data: bytes | memoryview, dtype: int) -> Floats:
    if dtype == BFLOAT16:
        return from_bfloat16(np.frombuffer(data, "<u2"))
    rows = np.frombuffer(data, "<f4")
    return rows if rows.flags.aligned else rows.copy()


def _placed(data: Iterable[bytes | memoryview], floats: int, dtype: int, place: Place) -> Rows:
    done = 0
    for piece in data:
        place(done, rows := _floats_in(piece, dtype))
        done += rows.size
    _check_ended(floats - done)
    return NO_ROWS


def _collected(data: Iterable[bytes | memoryview], floats: int, dtype: int) -> Rows:
    rows = core.RowCollector(floats, dtype == BFLOAT16)
    for piece in data:
        rows.add(piece)
    _check_ended(rows.floats_left)
    return rows


def _check_ended(floats_left: int) -> None:
    if floats_left:
        raise ValueError(f"its rows are {abs(floats_left):,} values off")
