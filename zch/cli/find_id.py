"""One ID's place and records, from a dump of its bucket."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from zch.checkpoint.reader import Checkpoint
from zch.cli.survey import Survey, Worker
from zch.core.change import share_of
from zch.core.floats import as_floats
from zch.core.native import Floats
from zch.core.records import Chunk, StoreState
from zch.core.routing import BUCKETS, buckets_of
from zch.core.rows import Missing
from zch.core.schema import Schema
from zch.errors import OutOfStep, Unavailable
from zch.shard.interface import REPLICA, Selection
from zch.tables import find_table

_USAGE = ("count", "last_step", "last_clock")


def in_checkpoint(checkpoint: Checkpoint, id_: int, table: str | None) -> dict[str, Any]:
    report = _place(id_, checkpoint.manifest.world_size)
    report["owner"]["file"] = checkpoint.manifest.layers[-1].shards[report["owner"]["rank"]].name
    chunks = checkpoint.chunks(range(report["bucket"], report["bucket"] + 1))
    return report | _records(report["id"], checkpoint.state, table, chunks)


def in_fleet(fleet: Survey, id_: int, table: str | None) -> dict[str, Any]:
    """Needs only the owner, so it works while other workers are down."""
    report = _place(id_, fleet.infos[0].world_size)
    rank, bucket = report["owner"]["rank"], report["bucket"]
    owner = next((w for w in fleet.workers if w.info and w.info.rank == rank), None)
    if owner is None or owner.info is None:
        raise Unavailable(
            f"ID {id_} is in bucket {bucket}, whose owner of rank {rank} did not answer: "
            + "; ".join(fleet.problems)
        )
    report["owner"]["address"] = owner.to_json()["address"]
    if owner.absence:
        raise OutOfStep(owner.absence)
    if owner.info.state is None:
        return report | _records(report["id"], StoreState(0, {}), table, ())
    if not owner.info.identity:
        raise OutOfStep(f"{owner.shard.name} owns ID {id_}, but {'; '.join(fleet.problems)}")
    if owner.info.incarnation == REPLICA and not owner.info.takes_batches:
        return report | _dumped_rows(report["id"], bucket, owner, _names(owner.info.state, table))
    if owner.info.incarnation == REPLICA:
        return report | _served_rows(report["id"], owner, owner.info.state, table)
    stream = owner.shard.dump(owner.header, Selection(None, range(bucket, bucket + 1)))
    with contextlib.closing(stream):
        return report | _records(report["id"], stream.state, table, stream.items)


def _served_rows(id_: int, replica: Worker, state: StoreState, table: str | None) -> dict[str, Any]:
    """A replica gives weights alone."""
    names = _names(state, table)
    share = share_of(
        dict.fromkeys(names, np.array([id_], np.int64)), Schema(state.tables, state.seed)
    )
    version, (rows, flags) = replica.shard.lookup(replica.header, share, Missing.ZEROS)
    by_table = np.split(rows.flat(), share.dims.cumsum())
    records = {
        name: {"pending": False, "weights": _numbers(row)} if found else None
        for name, row, found in zip(names, by_table, flags, strict=False)
    }
    return {"step": version.step, "records": records}


def _dumped_rows(id_: int, bucket: int, replica: Worker, names: list[str]) -> dict[str, Any]:
    """The same from a replica that takes no batches, at the price of a call per table."""
    records: dict[str, Any] = dict.fromkeys(names)
    versions = {replica.shard.status(replica.header, with_tables=False).version}
    for name in names:
        selection = Selection(name, range(bucket, bucket + 1), weights_only=True)
        with contextlib.closing(replica.shard.dump(replica.header, selection)) as stream:
            versions.add(stream.version)
            for chunk in stream.items:
                for at in np.flatnonzero(chunk.ids == id_):
                    records[name] = {
                        "pending": False,
                        "weights": _numbers(as_floats(chunk.weights[at])),
                    }
    if len(versions) > 1:
        raise Unavailable(f"{replica.shard.name} moved to a newer save meanwhile; try again")
    return {"step": versions.pop().step, "records": records}


def _names(state: StoreState, table: str | None) -> list[str]:
    return sorted(state.tables) if table is None else [find_table(state.tables, table).name]


def _place(id_: int, world_size: int) -> dict[str, Any]:
    signed = (id_ + 2**63) % 2**64 - 2**63
    bucket = int(buckets_of(np.array([signed], np.int64))[0])
    owner = {"rank": bucket * world_size // BUCKETS}
    return {"id": signed, "bucket": bucket, "owner": owner, "world_size": world_size}


def _records(
    id_: int, state: StoreState, table: str | None, chunks: Iterable[Chunk]
) -> dict[str, Any]:
    records: dict[str, Any] = dict.fromkeys(_names(state, table))
    for chunk in chunks:  # To the end, where a checkpoint compares its checksums.
        if chunk.table not in records:
            continue
        for line in chunk.pending[chunk.pending[:, 0] == id_].tolist():
            records[chunk.table] = {"pending": True, **dict(zip(_USAGE, line[1:], strict=True))}
        for at in np.flatnonzero(chunk.ids == id_):
            records[chunk.table] = {
                "pending": False,
                **dict(zip(_USAGE, chunk.usage[at].tolist(), strict=True)),
                "weights": _numbers(as_floats(chunk.weights[at])),
                "state": _numbers(chunk.state[at]) if chunk.state.size else [],
            }
    return {"step": state.step, "records": records}


def _numbers(row: Floats) -> list[float | str]:
    """The shortest decimals that give the same float32. JSON has no NaN or infinity."""
    return [float(str(value)) if math.isfinite(value) else str(value) for value in row]
