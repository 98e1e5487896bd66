"""Lookups and steps on the wire, as flat batches. Decoders trust nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from zch import limits
from zch.core.batch import Share
from zch.core.change import Change, Kind
from zch.core.floats import from_bfloat16, to_bfloat16
from zch.core.native import Floats
from zch.core.rows import Found, HostRows, Missing
from zch.errors import InvalidInput, ZchError
from zch.shard.interface import LookupReply, Step
from zch.transport.grpc import codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.array_codec import BFLOAT16, FLOAT32, WIRE_DTYPES
from zch.transport.grpc.wire import WithRows


def _bytes_of(array: Any) -> memoryview:
    return memoryview(b"" if array is None else array.view(np.uint8))


def _array(what: str, data: bytes | memoryview, dtype: str, count: int | None = None) -> Any:
    """Read-only."""
    itemsize = np.dtype(dtype).itemsize
    if len(data) % itemsize or count not in (None, len(data) // itemsize):
        wanted = "whole items" if count is None else f"{count:,} items"
        raise InvalidInput(f"{what} must be {wanted} of {itemsize} bytes, not {len(data):,} bytes")
    array = np.frombuffer(data, dtype)
    return array if array.flags.aligned else array.copy()


def _rows_as(dtype: int, rows: Floats) -> memoryview:
    return _bytes_of(to_bfloat16(rows) if dtype == BFLOAT16 else rows)


def _rows_in(dtype: int, data: bytes | memoryview, count: int) -> Floats:
    if dtype == BFLOAT16:
        return from_bfloat16(_array("rows", data, "<u2", count))
    rows: Floats = _array("rows", data, "<f4", count)
    return rows


def checked_dtype(dtype: int) -> int:
    if dtype and dtype not in WIRE_DTYPES.values():
        raise InvalidInput(f"the dtype must be FLOAT32 or BFLOAT16, not {dtype}")
    return dtype


def _put_tables(target: pb.Batch, share: Share) -> None:
    target.tables, target.dims = share.tables.tobytes(), share.dims.tobytes()
    target.sizes = share.sizes.astype(np.uint32).tobytes()


def _share_in(batch: pb.Batch, ids: bytes) -> Share:
    tables = _array("tables", batch.tables, "<u8")
    codec.check_table_count(tables)
    dims = _array("dims", batch.dims, "<i4", tables.size)
    sizes = _array("sizes", batch.sizes, "<u4", tables.size).astype(np.int64)
    try:
        return Share(tables, dims, sizes, _array("ids", ids, "<i8"))
    except ValueError as error:
        raise InvalidInput(str(error)) from None


def encode_lookup_request(
    header: pb.Header, share: Share, missing: Missing, dtype: Any
) -> pb.BatchLookupRequest:
    request = pb.BatchLookupRequest(header=header, missing=missing.name, dtype=dtype)
    _put_tables(request.batch, share)
    request.batch.ids = share.ids.tobytes()
    return request


def decode_lookup_request(request: pb.BatchLookupRequest) -> Share:
    return _share_in(request.batch, request.batch.ids)


def encode_lookup_reply(reply: LookupReply, dtype: int) -> WithRows:
    version, (rows, flags) = reply
    message = pb.BatchLookupReply(version=codec.encode_version(version), found=flags.tobytes())
    return WithRows(message, _rows_as(dtype, rows.flat()))


def decode_lookup_reply(reply: WithRows, share: Share, missing: Missing, dtype: int) -> LookupReply:
    try:
        rows = _rows_in(dtype, reply.rows, 0 if missing == Missing.NO_ROWS else share.floats)
        flags = _array("found", reply.message.found, "?", share.size)
    except InvalidInput as error:
        raise ZchError(f"a worker's reply does not fit the lookup: {error}") from None
    return LookupReply(codec.decode_version(reply.message.version), Found(HostRows(rows), flags))


def encode_step(
    header: pb.Header, step: Step, wait_seconds: float, dtype: Any, whole_up_to: int
) -> Iterator[WithRows]:
    """One message if the arrays have up to so many bytes, and else as many as it takes.

    `dtype` is that of gradients. Assigned rows always travel exactly.
    """
    change, dtype = step.change, dtype if step.kind == Kind.UPDATE else FLOAT32
    message = pb.StepRequest(
        header=header,
        version=codec.encode_version(step.version),
        kind=step.kind.name,
        clock=step.clock,
        seat=codec.encode_seat(step.trainer, wait_seconds),
        refusal=step.refusal,
        dtype=dtype,
        lr=bytes(_bytes_of(change.lr)),
        momentum=bytes(_bytes_of(change.momentum)),
        state_dims=bytes(_bytes_of(change.state_dims)),
    )
    _put_tables(message.batch, change.share)
    rows = _bytes_of(None) if change.values is None else _rows_as(dtype, change.values.flat())
    arrays = [rows, *map(_bytes_of, (change.share.ids, change.counts, change.state))]
    size = sum(map(len, arrays))
    count = 1 if size <= whole_up_to else -(-size // limits.CHUNK_BYTES)
    for number in range(count):
        rows, *others = (
            a[len(a) * number // count : len(a) * (number + 1) // count] for a in arrays
        )
        message.batch.ids, message.counts, message.state = map(bytes, others)
        message.more = number + 1 < count
        yield WithRows(message, rows)
        message = pb.StepRequest()


def decode_step(pieces: Sequence[WithRows]) -> Step:
    """From a stream's messages. The arrays have the right sizes; their values are not checked."""
    first: pb.StepRequest = pieces[0].message
    messages = [piece.message for piece in pieces]
    kind = codec.decode_kind(first.kind)
    share = _share_in(first.batch, b"".join([message.batch.ids for message in messages]))
    tables, updates = len(share.tables), kind == Kind.UPDATE

    data = pieces[0].rows if len(pieces) == 1 else b"".join([piece.rows for piece in pieces])
    rows = _rows_in(checked_dtype(first.dtype), data, share.floats * (kind != Kind.REMOVE))
    counts = _array("counts", b"".join([m.counts for m in messages]), "<u4", share.size * updates)
    lr = _array("lr", first.lr, "<f8", tables * updates)
    momentum = _array("momentum", first.momentum, "<f8", tables * updates)
    has_state = kind == Kind.ASSIGN and bool(first.state_dims)
    state_dims = _array("state_dims", first.state_dims, "<u4", tables * has_state)
    floats = int(share.sizes @ state_dims) if has_state else 0
    state = _array("state", b"".join([message.state for message in messages]), "<f4", floats)

    change = Change(share, None if kind == Kind.REMOVE else HostRows(rows))
    if updates:
        change = change._replace(counts=counts, lr=lr, momentum=momentum)
    if has_state:
        change = change._replace(state=state, state_dims=state_dims.view(np.int32))
    return codec.decode_step(first, change)
