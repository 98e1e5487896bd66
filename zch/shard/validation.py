"""Checks of arrays that came from outside the process. The kernels rely on them."""

from collections.abc import Mapping

from zch import checks, limits
from zch.core.batch import Batch
from zch.core.declarations import rule_of, state_dim
from zch.core.native import Int64s, core
from zch.core.routing import buckets_of
from zch.errors import InvalidInput
from zch.shard.interface import Change, Kind, Missing, Step
from zch.tables import Table, Tables, find_table


def check_lookup(
    ids: Mapping[str, Int64s], missing: Missing, tables: Tables, buckets: range
) -> int:
    """Returns the bytes that the reply will take."""
    reply_bytes = 0
    for name, part in ids.items():
        dim = find_table(tables, name).dim
        reply_bytes += part.size * (1 if missing == Missing.NO_ROWS else 4 * dim + 1)
    if reply_bytes > limits.MAX_REPLY_BYTES:
        raise InvalidInput(
            f"the lookup asks one worker for {reply_bytes:,} bytes, over the limit of "
            f"{limits.MAX_REPLY_BYTES:,}; split the batch, or use export"
        )
    for name, part in ids.items():
        _check_routing(name, part, buckets)
    return reply_bytes


def check_step(step: Step, tables: Tables, buckets: range) -> None:
    if step.clock is not None:
        checks.integer("the clock", step.clock, 0, limits.MAX_CLOCK)
    for name, change in step.changes.items():
        table = find_table(tables, name)
        _check_routing(name, change.ids, buckets)
        if Batch(change.ids).ids.size != change.ids.size:
            raise InvalidInput(f"table {name!r}: an ID is repeated; send each once, summed")
        _check_arrays(step.kind, change, table)
        checks.real(f"table {name!r}: lr", change.lr, low=0)
        checks.real(f"table {name!r}: momentum", change.momentum, low=0, below=1)


def _check_routing(name: str, ids: Int64s, buckets: range) -> None:
    if ids.size > limits.MAX_IDS_PER_CALL:
        raise InvalidInput(f"table {name!r}: over {limits.MAX_IDS_PER_CALL:,} IDs; split the batch")
    found = buckets_of(ids)
    if ids.size and (found.min() < buckets.start or found.max() >= buckets.stop):
        stray = ((found < buckets.start) | (found >= buckets.stop)).argmax()
        raise InvalidInput(
            f"table {name!r}: ID {ids[stray]} is in bucket {found[stray]}, but this worker owns "
            f"buckets {buckets.start} to {buckets.stop - 1}; route by mix(id) mod 768"
        )


def _check_arrays(kind: Kind, change: Change, table: Table) -> None:
    size = change.ids.size
    shapes = {
        "values": None if kind == Kind.REMOVE else (size, table.dim),
        "counts": (size,) if kind == Kind.UPDATE else None,
        "state": (size, state_dim(table))
        if kind == Kind.ASSIGN and change.state is not None
        else None,
    }
    for field, shape in shapes.items():
        if getattr(getattr(change, field), "shape", None) != shape:
            wanted = "be left out" if shape is None else f"have shape {shape}"
            raise InvalidInput(f"table {table.name!r}: {field} must {wanted}")
    if change.counts is not None and not change.counts.all():
        raise InvalidInput(f"table {table.name!r}: every count must be at least 1")
    if not all(core.all_finite(a) for a in (change.values, change.state) if a is not None):
        raise InvalidInput(f"table {table.name!r}: values hold NaN or infinity; send finite ones")
    if change.state is not None:
        check_state_signs(table, change)


def check_state_signs(table: Table, change: Change) -> None:
    """The next step takes the square root of sums of squares."""
    assert change.state is not None
    rule = rule_of(table.optimizer)
    first = table.dim if rule in (core.Rule.momentum, core.Rule.adam, core.Rule.adamw) else 0
    # By the bits, as a comparison would miss a denormal where those are flushed.
    if (change.state[:, first:].view("u4") > 0x8000_0000).any():
        raise InvalidInput(
            f"table {table.name!r}: state holds a negative sum of squares; check its column order"
        )
