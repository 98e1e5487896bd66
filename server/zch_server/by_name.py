"""Translates the RPCs that take a message per table, with its name, to and from flat batches."""

from collections.abc import Sequence

from zch import checks
from zch.core.batch import Share
from zch.core.change import TABLE_ARRAYS, Kind, TableChange, join_tables, share_of
from zch.core.floats import from_bfloat16, to_bfloat16
from zch.core.schema import Schema
from zch.errors import InvalidInput
from zch.shard.interface import LookupReply, Step
from zch.tables import Table, find_table
from zch.transport.grpc import codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.array_codec import (
    BFLOAT16,
    FLOAT32,
    INT64,
    UINT32,
    get_array,
    get_arrays,
    put_array,
)
from zch_server.validation import check_shapes

# Each array's dtype and number of axes.
_BESIDE_VALUES = {"ids": (INT64, 1), "counts": (UINT32, 1), "state": (FLOAT32, 2)}


def decode_lookup(request: pb.LookupRequest, schema: Schema) -> Share:
    codec.check_table_count(request.tables)
    ids = {
        table.name: get_array(table.ids, f"table {checks.show(table.name)}: ids", INT64, 1)
        for table in request.tables
    }
    if len(ids) != len(request.tables):
        raise InvalidInput("a lookup names a table twice; join its IDs")
    return share_of(ids, schema)


def encode_lookup(request: pb.LookupRequest, share: Share, lookup: LookupReply) -> pb.LookupReply:
    reply = pb.LookupReply(version=codec.encode_version(lookup.version))
    rows, flags = lookup.found.rows.flat(), lookup.found.flags
    for asked, size, dim in zip(request.tables, share.sizes, share.dims, strict=True):
        table, own = reply.tables.add(name=asked.name), rows[: size * dim].reshape(-1, dim)
        put_array(table.rows, to_bfloat16(own) if request.dtype == BFLOAT16 else own)
        put_array(table.found, flags[:size])
        rows, flags = rows[size * dim :], flags[size:]
    return reply


def decode_step(messages: Sequence[pb.PrepareRequest], schema: Schema) -> Step:
    """A table's arrays may continue in later messages."""
    pieces: dict[str, list[TableChange]] = {}
    for message in messages:
        codec.check_table_count(message.changes)
        for change in message.changes:
            own = pieces.setdefault(change.table, [])
            own.append(_decode_change(change))
            if _form(own[-1]) != _form(own[0]):
                raise InvalidInput(
                    f"table {checks.show(change.table)}: its changes differ in arrays or rates"
                )
    kind = codec.decode_kind(messages[0].kind)
    changes = {name: TableChange.end_to_end(parts) for name, parts in pieces.items()}
    for name, joined in changes.items():
        _check_change(kind, joined, find_table(schema.tables, name))
    return codec.decode_step(messages[0], join_tables(kind, changes, schema))


def _decode_change(message: pb.PrepareRequest.Change) -> TableChange:
    where, arrays = f"table {checks.show(message.table)}", get_arrays(message, _BESIDE_VALUES)
    if message.values.dtype == BFLOAT16:
        arrays["values"] = from_bfloat16(get_array(message.values, f"{where}: values", BFLOAT16, 2))
    elif message.HasField("values"):
        arrays["values"] = get_array(message.values, f"{where}: values", FLOAT32, 2)
    if "ids" not in arrays or any(len(a) != len(arrays["ids"]) for a in arrays.values()):
        raise InvalidInput(f"{where}: a change needs ids, and a line per ID in each other array")
    return TableChange(**arrays, lr=message.lr, momentum=message.momentum)


def _form(change: TableChange) -> object:
    arrays = [getattr(change, field) for field in TABLE_ARRAYS]
    return [None if a is None else a.shape[1:] for a in arrays], repr((change.lr, change.momentum))


def _check_change(kind: Kind, change: TableChange, table: Table) -> None:
    check_shapes(kind, change, table)
    if kind != Kind.UPDATE:  # Only an update's rates reach the batch, and its checks.
        checks.real(f"table {table.name!r}: lr", change.lr, low=0)
        checks.real(f"table {table.name!r}: momentum", change.momentum, low=0, below=1)
