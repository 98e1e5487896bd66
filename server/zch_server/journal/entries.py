"""Between events and the journal's entries. Each name here is part of the stored format."""

import dataclasses
from typing import Any

from zch.core.change import TABLE_ARRAYS, Kind, TableChange
from zch.core.declarations import from_json, to_json
from zch.core.history import read_history
from zch.core.records import CHUNK_ARRAYS, Chunk, StoreState
from zch.shard.events import (
    Aborted,
    Committed,
    Completed,
    Declared,
    Event,
    Expected,
    Prepared,
    Received,
)
from zch.shard.interface import Redirect, Version
from zch.shard.ownership import Ownership
from zch.tables import Tables, by_name
from zch_server.journal.frames import Entry
from zch_server.rendezvous import Met

_OF_A_VERSION: dict[str, type[Committed | Aborted | Completed]] = {
    "committed": Committed,
    "aborted": Aborted,
    "completed": Completed,
}


def encode(event: Event | Met) -> Entry:
    match event:
        case Ownership():
            return Entry({"kind": "standing", **vars(event)})
        case Declared(seed, tables):
            return Entry({"kind": "declared", "seed": seed, "tables": _forms(tables)})
        case Prepared():
            return _encode_step(event)
        case Expected(state, amends):
            form = {**vars(state), "tables": _forms(state.tables)}
            # Beside the state, where the first release looks for nothing more.
            beside = {"amends": amends, "own_steps": form.pop("own_steps")}
            return Entry({"kind": "expected", "state": form, **beside})
        case Received(chunk):
            arrays = [getattr(chunk, name) for name in CHUNK_ARRAYS]
            return Entry({"kind": "received", "table": chunk.table}, arrays)
        case Met():
            topic, nonces, reply = event
            return Entry({"kind": "met", "topic": topic, "tickets": nonces, "reply": reply.hex()})
    (kind,) = (name for name, form in _OF_A_VERSION.items() if isinstance(event, form))
    return Entry({"kind": kind, "version": event.version})


def decode(entry: Entry) -> Event | Met:
    """Raises ValueError, TypeError or LookupError for what `encode` did not make."""
    head = dict(entry.head)
    match head.pop("kind"):
        case "standing":
            ownership = Ownership(**head)
            if ownership.moved is None:
                return ownership
            addresses, identity, version, epoch = ownership.moved
            moved = Redirect(tuple(addresses), identity, Version(*version), epoch)
            return dataclasses.replace(ownership, moved=moved)
        case "declared":
            return Declared(head["seed"], _tables(head["tables"]))
        case "prepared":
            return _decode_step(head, list(entry.arrays))
        case "expected":
            form = head["state"]
            form |= {"tables": _tables(form["tables"]), "history": read_history(form["history"])}
            return Expected(StoreState(**form, own_steps=head.get("own_steps", 0)), head["amends"])
        case "received":
            return Received(Chunk(head["table"], *entry.arrays))
        case "met":
            return Met(head["topic"], head["tickets"], bytes.fromhex(head["reply"]))
        case kind:
            return _OF_A_VERSION[kind](Version(*head["version"]))


def _forms(tables: Tables) -> list[dict[str, Any]]:
    return [to_json(table) for table in tables.values()]


def _tables(forms: list[dict[str, Any]]) -> Tables:
    return by_name(map(from_json, forms))


def _encode_step(step: Prepared) -> Entry:
    changes, arrays = [], []
    for name, change in step.changes.items():
        present = [field for field in TABLE_ARRAYS if getattr(change, field) is not None]
        changes.append(
            {"table": name, "lr": change.lr, "momentum": change.momentum, "has": present}
        )
        arrays += [getattr(change, field) for field in present]
    head = {"follows": step.follows, "version": step.version, "call": step.kind.name.lower()}
    return Entry({"kind": "prepared", **head, "clock": step.clock, "changes": changes}, arrays)


def _decode_step(head: dict[str, Any], arrays: list[Any]) -> Prepared:
    arrays.reverse()
    changes = {
        form["table"]: TableChange(
            **{field: arrays.pop() for field in form["has"]},
            lr=form["lr"],
            momentum=form["momentum"],
        )
        for form in head["changes"]
    }
    follows, version = Version(*head["follows"]), Version(*head["version"])
    return Prepared(follows, Kind[head["call"].upper()], version, head["clock"], changes)
