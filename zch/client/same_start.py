"""Trainers that each reach only their own shard must all bring it the same store."""

from collections.abc import Mapping
from typing import Any

from zch.checks import show
from zch.core.declarations import to_json
from zch.core.digest import canonical_json
from zch.core.ids import hash_text
from zch.core.records import StoreState
from zch.errors import InvalidInput
from zch.transport.transport import Transport

CHECKPOINT = "the checksum of the checkpoint"


def check_same_start(
    transport: Transport, topic: str, state: StoreState, settings: Mapping[str, object]
) -> None:
    """Collective. The error names a rank that differs from most."""
    if transport.reaches_all:
        return
    own: dict[str, Any] = {**settings, "the seed": state.seed}
    for name, table in state.tables.items():
        form = to_json(table)
        own[f"whether there is a table {name!r}"] = bool(form.pop("name"))
        own[f"the lr of table {name!r}"] = form["optimizer"].pop("lr")
        own |= {f"the {option} of table {name!r}": value for option, value in form.items()}
    # Hashes first, as all ranks' tables are much to send to all.
    hashes = transport.collect(topic, lambda: [hash_text(canonical_json(own).decode())])
    if len(set(hashes)) == 1:
        return
    usual = hashes.index(max(hashes, key=hashes.count))
    stray = next(rank for rank, other in enumerate(hashes) if other != hashes[usual])
    everyones = transport.collect(topic, lambda: [own])
    theirs, most = everyones[stray], everyones[usual]
    what = next(key for key in theirs | most if repr(theirs.get(key)) != repr(most.get(key)))
    raise InvalidInput(
        f"the ranks disagree on {what}: rank {stray} has {show(theirs.get(what, False))} and rank "
        f"{usual} has {show(most.get(what, False))}; give all the same"
    )
