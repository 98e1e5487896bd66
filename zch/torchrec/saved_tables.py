"""Finds the tables in a TorchRec checkpoint, and which ID owns which of their rows."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from zch.checks import show
from zch.core.native import Int64s
from zch.core.records import record_order
from zch.core.routing import BUCKETS
from zch.errors import CheckpointError, InvalidInput
from zch.torchrec.hash_slots import are_whole_ids, first_probed
from zch.torchrec.sources import Source

_KINDS = {"_mch_sorted_raw_ids": "MCH", "_hash_zch_identities": "hash ZCH", "_zch_ids": "zch"}
_PLAIN = "row n is ID n"
_IDS = re.compile(rf"(.*?)_managed_collision_modules\.([^.]+)\.({'|'.join(_KINDS)})", re.DOTALL)
_WEIGHT = re.compile(r"(.*\.|)(?:embedding_bags|embeddings)\.([^.]+)\.weight", re.DOTALL)
_MCH_EMPTY, _HASH_EMPTY = 2**63 - 1, -1
_BY_HAND = "bring a list of its IDs, look up their rows in TorchRec, and call store.assign"
_IF_HASHED = (
    "if the module had an input_hash_func, these IDs are its results: apply it before each lookup"
)
_DIVIDED = "inference_dispatch_div_train_world_size"
_IF_DIVIDED = f"if the module had {_DIVIDED}, these are not the IDs: {_BY_HAND}"


class SavedTable(NamedTuple):
    name: str
    kind: str
    module: str  # The prefix of the collision module's keys.
    weight: str


class Owners(NamedTuple):
    """The IDs in the order of a checkpoint's records, and what else is known of each."""

    ids: Int64s
    rows: Int64s
    counts: Int64s
    last_steps: Int64s
    empty: int
    shared: int  # Rows that all unknown IDs read.
    repeated: int  # Further slots of IDs that have several.
    doubt: str  # What the checkpoint cannot tell.


def find_tables(source: Source, chosen: Sequence[str], rows_are_ids: bool) -> list[SavedTable]:
    """With `rows_are_ids`, the tables that have no collision module count too."""
    weights = {
        key: match
        for key, shape in source.shapes.items()
        if (match := _WEIGHT.fullmatch(key)) and shape is not None and len(shape) == 2
    }
    found, by_table = [], collections.defaultdict(list)
    for key, weight_match in weights.items():
        by_table[weight_match[2]].append(key)
    for match in filter(None, map(_IDS.fullmatch, source.shapes)):
        prefix, name, buffer = match.groups()
        beside = prefix.removesuffix("_managed_collision_collection.") + "_embedding_module."
        named = by_table[name]
        keys = [key for key in named if weights[key][1] == beside] or named
        weight = keys[0] if len(keys) == 1 else ""
        found.append(SavedTable(name, _KINDS[buffer], match[0].removesuffix(buffer), weight))
    if rows_are_ids:
        # A model may hold a managed table under a second name too. Its rows are slots there.
        managed = {(t.name, source.shapes.get(t.weight)) for t in found}
        plain = [m for key, m in weights.items() if (m[2], source.shapes[key]) not in managed]
        weights = {}
        found += [SavedTable(match[2], _PLAIN, match[1] + match[2], match[0]) for match in plain]
    uses = collections.Counter(table.name for table in found)
    found = [t._replace(name=_qualified(t)) if uses[t.name] > 1 else t for t in found]
    hashed = sorted({weights[key][2] for key in weights.keys() - {table.weight for table in found}})
    return _chosen(found, hashed, chosen)


def _qualified(table: SavedTable) -> str:
    return re.sub(r"_managed_collision_(collection|modules)\.", "", table.module).rstrip(".")


def _chosen(found: list[SavedTable], hashed: list[str], chosen: Sequence[str]) -> list[SavedTable]:
    names = [table.name for table in found]
    tables = [table for table in found if not chosen or table.name in chosen]
    for table in tables:
        if not table.weight:
            raise CheckpointError(
                f"table {table.name!r} has IDs, but not exactly one weight of that name; save the "
                "state_dict of the whole ManagedCollisionEmbeddingCollection"
            )
    if refused := [
        name for name in chosen or hashed if name in hashed and (name not in names or not chosen)
    ]:
        others = f" To import the others, name each with --table: {show(names)}." if names else ""
        raise InvalidInput(
            f"table {refused[0]!r} has no collision module, so it holds no IDs. If its row n is ID "
            "n, pass --rows-are-ids. If it is modulo-hashed, bring a list of its IDs, and call "
            f"store.assign({refused[0]!r}, ids, weight[ids % len(weight)]) with your own hash."
            f"{others}"
        )
    for name in set(chosen) - set(names):
        raise InvalidInput(f"there is no table {show(name)}; the checkpoint has {show(names)}")
    if not tables:
        raise InvalidInput(
            "the checkpoint has no MCH or hash-ZCH table. A modulo-hashed one holds no IDs: bring "
            "a list of them, and call store.assign(table, ids, weight[ids % len(weight)])"
        )
    return sorted(tables)


def read_owners(source: Source, table: SavedTable) -> Owners:
    size = (source.shapes[table.weight] or (0,))[0]

    def column(name: str, default: int | None = None) -> Int64s:
        key = table.module + name
        if key not in source.shapes and default is not None:
            return np.full(size, default)
        if source.shapes.get(key) not in ((size,), (size, 1)):
            raise CheckpointError(
                f"{show(key)} is missing, or is not one value for each of the table's {size:,} "
                "rows; save the whole model, or use torch.distributed.checkpoint if it is sharded"
            )
        values = source.read(key)
        if values.is_meta:
            raise CheckpointError(f"{show(key)} is on the meta device; save the trained model")
        if values.dtype != torch.int64:
            raise CheckpointError(
                f"{show(key)} is {values.dtype}, so it does not hold whole 64-bit IDs; {_BY_HAND}"
            )
        array: Int64s = values.detach().reshape(-1).numpy()
        return array

    rows, shared, doubt = np.arange(size), 0, ""
    if table.kind == _PLAIN:
        ids, used = np.arange(size), np.ones(size, bool)
        counts = steps = np.ones(size, np.int64)
    elif table.kind == "MCH":
        doubt = _IF_HASHED
        ids, rows = column("_mch_sorted_raw_ids"), column("_mch_remapped_ids_mapping")
        counts, steps = column("_mch_counts", 1), column("_mch_last_access_iter", 1)
        used, segments = ids != _MCH_EMPTY, table.module + "_output_segments_tensor"
        # Each shard keeps its last row for unknown IDs.
        shared = int((source.read(segments) > 0).sum()) if segments in source.shapes else 1
    elif table.kind == "hash ZCH":
        ids, counts = column("_hash_zch_identities"), np.ones(size, np.int64)
        used, steps, key = ids != _HASH_EMPTY, counts, table.module + "_hash_zch_bucket"
        saved = source.shapes.get(key) == (1, 1)
        buckets, doubt = (max(1, int(source.read(key))), "") if saved else (1, _IF_DIVIDED)
        if not are_whole_ids(ids[used], rows[used], size, buckets):
            raise CheckpointError(
                f"table {table.name!r} holds values outside their buckets, so they are not whole "
                f"IDs, as with {_DIVIDED}; {_BY_HAND}"
            )
        for slots in _repeats(ids, np.flatnonzero(used)):
            rows[slots] = first_probed(slots, size // buckets)
    else:
        ids, counts, steps = map(column, ("_zch_ids", "_zch_counts", "_zch_last_steps"))
        used, shared = counts > 0, BUCKETS
    order = np.flatnonzero(used)[record_order(ids[used])]
    if order.size and not 0 <= rows[order].min() <= rows[order].max() < size:
        raise CheckpointError(f"table {table.name!r} maps an ID to a row that it does not have")
    kept = order[np.append(True, ids[order[1:]] != ids[order[:-1]])[: order.size]]
    shared = min(shared, size - order.size)
    left_out = size - order.size - shared, shared, order.size - kept.size
    return Owners(ids[kept], rows[kept], counts[kept], steps[kept], *left_out, doubt)


def _repeats(ids: Int64s, slots: Int64s) -> list[Int64s]:
    """The ascending slots of each ID that has several."""
    slots = slots[np.argsort(ids[slots], kind="stable")]
    _, starts, counts = np.unique(ids[slots], return_index=True, return_counts=True)
    return [slots[starts[i] : starts[i] + counts[i]] for i in np.flatnonzero(counts > 1)]
