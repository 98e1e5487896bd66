"""Turns a TorchRec checkpoint into a zch checkpoint, one table at a time."""

import dataclasses
import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from zch.checkpoint.commit import drafting
from zch.checkpoint.files import PathLike, as_path, naming
from zch.checkpoint.manifest import MANIFEST, Manifest
from zch.checkpoint.reshard import Progress, reshard
from zch.checkpoint.writer import write_shard
from zch.checks import show
from zch.core.change import check_state_signs
from zch.core.declarations import state_dim
from zch.core.history import extended
from zch.core.native import Floats, Int64s
from zch.core.records import Chunk, Size, StoreState, record_bytes, rows_per_chunk
from zch.core.routing import ALL_BUCKETS, check_world_size
from zch.errors import CheckpointError
from zch.limits import MAX_COUNT
from zch.optim import Adam, AdamW, RowwiseAdagrad
from zch.tables import Optimizer, Table, by_name
from zch.torchrec.saved_optimizers import SavedOptimizer, find_optimizer
from zch.torchrec.saved_parameters import SavedParameters
from zch.torchrec.saved_tables import SavedTable, find_tables, read_owners
from zch.torchrec.sources import Source, open_source

_EXACT_IN_FLOAT32 = (torch.float32, torch.float16, torch.bfloat16)


class Imported(NamedTuple):
    table: Table
    saved: SavedTable
    state: SavedOptimizer
    ids: int
    empty: int
    shared: int
    repeated: int
    last_step: int
    doubt: str


def import_checkpoint(
    source_path: PathLike,
    out: PathLike,
    world_size: int,
    progress: Progress,
    names: Sequence[str] = (),
    optimizer: Optimizer | None = None,
    lr: float | None = None,
    rows_are_ids: bool = False,
) -> list[Imported]:
    """`optimizer` is for the tables that bring no state, and `lr` for all."""
    world_size, target = check_world_size(world_size), as_path(out)
    if os.path.lexists(target / MANIFEST):
        raise CheckpointError(f"{target} already holds a checkpoint; name a new directory")
    source = open_source(as_path(source_path))
    tables, parameters = find_tables(source, names, rows_are_ids), SavedParameters(source)
    plans = [
        _plan(source, saved, find_optimizer(source, parameters, saved.weight), optimizer, lr)
        for saved in tables
    ]
    # Adam's bias correction uses the store's step, and a collision module may have counted further.
    adams = [plan.state.step for plan in plans if isinstance(plan.state.optimizer, Adam | AdamW)]
    step = max(adams, default=0) or max(1, *(max(p.last_step, p.state.step) for p in plans))
    history = extended((), secrets.token_hex(16), step)
    state = StoreState(0, by_name(plan.table for plan in plans), step, step, False, history)
    sizes = {plan.table.name: Size(plan.ids, 0) for plan in plans if plan.ids}
    total, done = sum(plan.ids * record_bytes(plan.table) for plan in plans), 0

    def chunks() -> Iterator[Chunk]:
        nonlocal done
        for chunk in (chunk for plan in plans for chunk in _chunks(source, plan, step)):
            yield chunk
            progress(done := done + chunk.nbytes, 2 * total)

    # One file first, so that each table is read once however many shards there are.
    with naming(target, "write"):
        existing = next(path for path in target.absolute().parents if path.is_dir())
        beside = target if target.is_dir() else existing
        with tempfile.TemporaryDirectory(prefix=".zch-import-", dir=beside) as whole:
            with drafting(Path(whole)) as draft:
                file = write_shard(
                    draft.shard_paths(1)[0], state.tables, ALL_BUCKETS, sizes, chunks()
                )
                draft.publish(Manifest(state, (file,)))
            reshard(whole, world_size, target, lambda more, _: progress(total + more, 2 * total))
    return plans


def _plan(
    source: Source,
    saved: SavedTable,
    state: SavedOptimizer,
    optimizer: Optimizer | None,
    lr: float | None,
) -> Imported:
    owners = read_owners(source, saved)
    chosen = (None if state.keys else optimizer) or state.optimizer or RowwiseAdagrad()
    chosen = chosen if lr is None else dataclasses.replace(chosen, lr=lr)
    table = Table(saved.name, (source.shapes[saved.weight] or (0, 0))[1], optimizer=chosen)
    left_out = owners.empty, owners.shared, owners.repeated
    last_step = int(owners.last_steps.max(initial=0))
    return Imported(table, saved, state, owners.ids.size, *left_out, last_step, owners.doubt)


def _chunks(source: Source, plan: Imported, step: int) -> Iterator[Chunk]:
    table, owners = plan.table, read_owners(source, plan.saved)
    weight, *states = (_floats(source, key) for key in (plan.saved.weight, *plan.state.keys))
    steps = owners.last_steps.clip(0, step)
    usage = np.column_stack([owners.counts.clip(1, MAX_COUNT), steps, steps])
    for start in range(0, owners.ids.size, most := rows_per_chunk(table)):
        part = slice(start, start + most)
        ids, rows = owners.ids[part], owners.rows[part]
        state = np.zeros((ids.size, state_dim(table)), np.float32)
        if states:
            state = np.hstack([_rows(column, rows) for column in states])
            check_state_signs(table, state)
        yield Chunk(table.name, ids, usage[part], _rows(weight, rows), state)


def _floats(source: Source, key: str) -> torch.Tensor:
    values: torch.Tensor = source.read(key)
    if values.dtype not in _EXACT_IN_FLOAT32 or values.is_meta:
        raise CheckpointError(
            f"{show(key)} is {'on the meta device' if values.is_meta else values.dtype}, and zch's "
            "rows are float32; import the checkpoint that was trained, not a converted one"
        )
    return values.detach().to_dense().reshape(len(values), -1)


def _rows(values: torch.Tensor, rows: Int64s) -> Floats:
    return values[torch.from_numpy(rows)].float().contiguous().numpy()
