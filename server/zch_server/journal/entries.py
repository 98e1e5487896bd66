"""Between events and the journal's entries. Each name here is part of the stored format."""

from collections.abc import Sequence
from typing import Any, TypeVar

from zch import checks, limits
from zch.core.change import TABLE_ARRAYS, Kind, TableChange
from zch.core.declarations import from_json, to_json
from zch.core.history import read_history
from zch.core.records import CHUNK_ARRAYS, Chunk, StoreState, check_seed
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

T = TypeVar("T")

_DTYPES = {"weights": "<f4", "values": "<f4", "state": "<f4", "counts": "<u4"}  # Or else "<i8".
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
            return _decode_ownership(head)
        case "declared":
            return Declared(check_seed(head["seed"]), _tables(head["tables"]))
        case "prepared":
            return _decode_step(head, list(entry.arrays))
        case "expected":
            form = head["state"]
            form |= {"tables": _tables(form["tables"]), "history": read_history(form["history"])}
            return Expected(StoreState(**form, own_steps=head.get("own_steps", 0)), head["amends"])
        case "received":
            return Received(Chunk(head["table"], **_named(CHUNK_ARRAYS, entry.arrays)))
        case "met":
            nonces = [None if n is None else _typed(n, str) for n in head["tickets"]]
            return Met(_typed(head["topic"], str), nonces, bytes.fromhex(head["reply"]))
        case kind:
            return _OF_A_VERSION[kind](_version(head["version"]))


def _typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{checks.show(value)} is no {kind.__name__}")
    return value


def _number(value: object) -> int:
    return checks.integer("an epoch, attempt or ticket", value, 0, 2**64 - 1)


def _version(form: Any) -> Version:
    epoch, attempt, step = form
    step = checks.integer("a step", step, 0, limits.MAX_CLOCK)
    return Version(_number(epoch), _number(attempt), step)


def _named(names: Sequence[str], arrays: Sequence[Any]) -> dict[str, Any]:
    named = dict(zip(names, arrays, strict=True))
    for name, array in named.items():
        is_bfloat16 = name == "weights" and array.dtype == "<u2"
        if (array.dtype != _DTYPES.get(name, "<i8") and not is_bfloat16) or array.ndim == 0:
            raise TypeError(f"{name} cannot be {array.dtype} of shape {array.shape}")
    return named


def _decode_ownership(head: dict[str, Any]) -> Ownership:
    moved, blank = head.pop("moved", None), Ownership()
    for name, value in head.items():
        kind = type(vars(blank)[name])
        head[name] = _number(value) if kind is int else _typed(value, kind)
    if moved is not None:
        addresses, identity, version, epoch = moved
        addresses = tuple(_typed(address, str) for address in addresses)
        moved = Redirect(addresses, _typed(identity, str), _version(version), _number(epoch))
    return Ownership(**head, moved=moved)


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
            **_named(form["has"], [arrays.pop() for _ in form["has"]]),
            lr=checks.real("lr", form["lr"], low=0),
            momentum=checks.real("momentum", form["momentum"], low=0),
        )
        for form in head["changes"]
    }
    if (clock := head["clock"]) is not None:
        clock = checks.integer("the clock", clock, 0, limits.MAX_CLOCK)
    kind = Kind[_typed(head["call"], str).upper()]
    return Prepared(_version(head["follows"]), kind, _version(head["version"]), clock, changes)
