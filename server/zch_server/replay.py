"""Rebuilds a shard from its journal's events, through the code that first ran them."""

from collections.abc import Iterable, Iterator, Mapping

from zch.core.change import Change, Kind, TableChange, join_tables
from zch.core.schema import Schema
from zch.errors import InvalidInput
from zch.shard.events import (
    Aborted,
    Committed,
    Completed,
    Declared,
    Event,
    Expected,
    Prepared,
    Received,
    rebuilding,
)
from zch.shard.interface import Selection, Step
from zch.shard.machine import StepMachine
from zch.shard.ownership import Ownership
from zch.shard.tables import allocating
from zch.tables import find_table
from zch_server import validation


def events_of(machine: StepMachine) -> Iterator[Event]:
    """What rebuilds a shard that has served no call yet."""
    if machine.tables is None:
        return iter([machine.ownership])
    stream = machine.streams.open(machine.tables, machine.version, Selection())
    return rebuilding(machine.ownership, stream)


def replay(machine: StepMachine, events: Iterable[Event]) -> None:
    """Before the shard has its journal, and before it serves."""
    with allocating(machine.name):
        for event in events:
            _apply(machine, event)
            # It all fitted once, but the estimates differ, and a full shard must recover too.
            limit_memory(machine, None)
    limit_memory(machine, machine.max_memory)
    machine.incoming = None


def limit_memory(machine: StepMachine, limit: int | None) -> None:
    for tables in filter(None, (machine.tables, machine.incoming)):
        tables.engine.max_memory = limit


def _checked_change(
    kind: Kind, changes: Mapping[str, TableChange], schema: Schema, buckets: range
) -> Change:
    """Checks what the kernels rely on. Not a call's limits, which several trainers' sum exceeds."""
    for name, part in changes.items():
        validation.check_shapes(kind, part, find_table(schema.tables, name))
    change = join_tables(kind, changes, schema)
    validation.check_owned(change.share, schema, buckets)
    validation.check_distinct(change.share, schema)
    return change


def _apply(machine: StepMachine, event: Event) -> None:
    match event:
        case Ownership():
            machine.adopt(event)
        case Declared(seed, tables):
            machine.declare(seed, tables)
        case Prepared(follows, kind, version, clock, changes):
            machine.catch_up(follows)
            if machine.tables is None:
                raise InvalidInput("it has a step before any tables")
            machine.incoming = machine.staged = None
            change = _checked_change(kind, changes, machine.tables.engine.schema, machine.buckets)
            machine.stage(Step(kind, version, clock, change))
        case Committed(version) if machine.staged and machine.staged.version == version:
            machine.commit_staged()
        case Aborted(version):
            machine.discard(version)
        case Expected(state, amends):
            machine.expect(state, amends)
        # A restore that a new writer overtook may go on arriving, and never completes.
        case Received(chunk) if machine.incoming is not None:
            machine.incoming.amend(chunk)
        case Completed(version) if machine.incoming is not None:
            if not machine.is_being_filled:
                machine.incoming.trim(allow_drop=True)
            machine.stage_tables(version, machine.incoming)
