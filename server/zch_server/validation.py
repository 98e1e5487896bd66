"""Checks of batches that came from outside the process. The kernels rely on them."""

import math

from zch import checks, limits
from zch.core.batch import Share
from zch.core.change import Change, Kind, TableChange, check_state_signs, split_tables
from zch.core.declarations import state_dim
from zch.core.native import core
from zch.core.routing import buckets_of
from zch.core.rows import Missing
from zch.core.schema import Schema
from zch.errors import InvalidInput
from zch.shard.interface import Step
from zch.tables import Table

_LARGEST_LR = 3.4e38  # Within float32.


def check_lookup(share: Share, missing: Missing, schema: Schema, buckets: range) -> int:
    """Returns the bytes that the reply will take."""
    schema.check_has(share)
    reply_bytes = share.size + (0 if missing == Missing.NO_ROWS else 4 * share.floats)
    if reply_bytes > limits.MAX_REPLY_BYTES:
        raise InvalidInput(
            f"the lookup asks one worker for {reply_bytes:,} bytes, over the limit of "
            f"{limits.MAX_REPLY_BYTES:,}; split the batch, or use export"
        )
    _check_routing(share, schema, buckets)
    return reply_bytes


def check_step(step: Step, schema: Schema, buckets: range, are_values_finite: bool) -> None:
    """Its arrays have the right sizes. Only what fails is looked at table by table."""
    change, share = step.change, step.change.share
    if step.clock is not None:
        checks.integer("the clock", step.clock, 0, limits.MAX_CLOCK)
    schema.check_has(share)
    _check_routing(share, schema, buckets)
    check_distinct(share, schema)
    _check_rates(change, schema)
    if change.state_dims is not None:
        for table, width in zip(schema.tables_of(share), change.state_dims.tolist(), strict=True):
            if width not in (0, state_dim(table)):
                raise InvalidInput(
                    f"table {table.name!r}: its state has width {state_dim(table)}, not {width}"
                )
    if change.state is not None or not are_values_finite:
        _check_values(change, schema)


def check_distinct(share: Share, schema: Schema) -> None:
    if (repeat := share.find_repeat()) is not None:
        name = schema.table_at(share, repeat).name
        raise InvalidInput(f"table {name!r}: an ID is repeated; send each once, summed")


def check_shapes(kind: Kind, change: TableChange, table: Table) -> None:
    size, has_state = change.ids.size, kind == Kind.ASSIGN and change.state is not None
    shapes = {
        "ids": (size,),
        "values": None if kind == Kind.REMOVE else (size, table.dim),
        "counts": (size,) if kind == Kind.UPDATE else None,
        "state": (size, state_dim(table)) if has_state else None,
    }
    for field, shape in shapes.items():
        if getattr(getattr(change, field), "shape", None) != shape:
            wanted = "be left out" if shape is None else f"have shape {shape}"
            raise InvalidInput(f"table {table.name!r}: {field} must {wanted}")


def _check_routing(share: Share, schema: Schema, buckets: range) -> None:
    if share.size > limits.MAX_IDS_PER_CALL and share.sizes.max() > limits.MAX_IDS_PER_CALL:
        name = schema.tables_of(share)[share.sizes.argmax()].name
        raise InvalidInput(f"table {name!r}: over {limits.MAX_IDS_PER_CALL:,} IDs; split the batch")
    check_owned(share, schema, buckets)


def check_owned(share: Share, schema: Schema, buckets: range) -> None:
    if (at := share.find_stray(buckets.start, buckets.stop)) is not None:
        stray = share.ids[at : at + 1]
        raise InvalidInput(
            f"table {schema.table_at(share, at).name!r}: ID {stray[0]} is in bucket "
            f"{buckets_of(stray)[0]}, but this worker owns buckets {buckets.start} to "
            f"{buckets.stop - 1}; route by mix(id) mod 768"
        )


def _check_rates(change: Change, schema: Schema) -> None:
    if change.lr is None or change.momentum is None:
        return
    lr, momentum = [0.0, *change.lr.tolist()], [0.0, *change.momentum.tolist()]
    is_plain = min(lr + momentum) >= 0 and not math.isnan(sum(lr + momentum))
    if is_plain and max(lr) < _LARGEST_LR and max(momentum) < 1:
        return
    for t, table in enumerate(schema.tables_of(change.share), start=1):
        checks.real(f"table {table.name!r}: lr", lr[t], low=0)
        checks.real(f"table {table.name!r}: momentum", momentum[t], low=0, below=1)


def _check_values(change: Change, schema: Schema) -> None:
    for name, part in split_tables(change, schema).items():
        if not all(core.all_finite(rows) for rows in (part.values, part.state) if rows is not None):
            raise InvalidInput(f"table {name!r}: values hold NaN or infinity; send finite ones")
        if part.state is not None:
            check_state_signs(schema.tables[name], part.state)
