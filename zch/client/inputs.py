"""Checks users' arguments for a step, and turns them into proposals."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from zch import checks, limits, tensors
from zch.checks import show
from zch.client.fleet import Fleet
from zch.client.writer import Proposal
from zch.core.arrays import Rows, gather, on_host
from zch.core.batch import Batch, Gradients
from zch.core.declarations import momentum_of, state_dim
from zch.core.ids import as_ids, is_plain, ready_array
from zch.core.native import Floats, Int32s, Int64s, core
from zch.core.recent import Recent
from zch.errors import InvalidInput
from zch.shard.interface import Change
from zch.shard.validation import check_state_signs
from zch.tables import Table


def mapping(what: str, value: Any, example: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{what} must be a dict such as {example}, not a {type(value).__name__}")
    return value


def ids_for(table: Table, values: Any) -> Int64s:
    return as_ids(values, f"the IDs for table {table.name!r}")


def rows_for(table: Table, what: str, values: Any, ids: Int64s, width: int) -> Rows:
    """One float32 row per ID, flat, on the input's device. It may share the input's memory."""
    shape = *ids.shape, width
    if (ready := ready_array(values, torch.float32)) is not None and ready.shape == shape:
        return ready.reshape(ids.size, width)
    where = f"table {table.name!r}: {what}"
    if isinstance(values, torch.Tensor):
        if values.is_complex() or not is_plain(values):
            raise InvalidInput(f"{where} must be a dense tensor of real numbers")
    elif np.ma.is_masked(values):
        raise InvalidInput(f"{where} must have no masked entries; fill them")
    else:
        try:
            values = np.asarray(values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InvalidInput(f"{where} must be a tensor of shape {shape}: {error}") from None
    if tuple(values.shape) != shape and (ids.size or 0 not in values.shape):
        raise InvalidInput(
            f"{where} must have shape {shape}, one row per ID, not {tuple(values.shape)}"
        )
    if isinstance(values, torch.Tensor) and not tensors.is_host(values.device):
        return values.detach().to(torch.float32).reshape(ids.size, width)
    if isinstance(values, torch.Tensor):
        dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
        values = values.detach().to(dtype).numpy(force=True)
    elif values.dtype.kind not in "fiu":
        raise InvalidInput(f"{where} must be real numbers, not {values.dtype}")
    return _as_float32(values).reshape(ids.size, width)


def _as_float32(values: Any) -> Floats:
    """Rounds to nearest, whatever `torch.set_flush_denormal` has done to this thread."""
    with np.errstate(over="ignore", under="ignore"):  # The infinities are refused later.
        rows: Floats = np.require(values, np.float32, ("C", "A", "E"))
        if values.dtype.kind == "f" and values.itemsize > 4 and np.float32(2.0**-140) == 0:
            # A denormal's bits are its multiple of 2^-149, and the flushed zero kept its sign.
            tiny = np.abs(values) < 2.0**-126
            multiples = np.rint(np.abs(values[tiny]) * 2.0**149).astype(np.uint32)
            rows.view(np.uint32)[tiny] |= multiples
    return rows


def summed_gradients(
    fleet: Fleet, gradients: Any, looked_up: Recent[Batch]
) -> dict[str, Gradients]:
    summed = {}
    for name, pair in mapping("an update", gradients, '{"user": (ids, grads)}').items():
        table = fleet.table(name)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidInput(f"table {name!r}: an update needs a pair of (ids, grads)")
        ids = ids_for(table, pair[0])
        rows = rows_for(table, "gradients", pair[1], ids, table.dim)
        flat = ids.reshape(-1)
        batch = looked_up.take(name, flat) or Batch(flat)
        summed[name] = Gradients.summed(batch, rows, defer=not fleet.remote)
    return summed


def update_changes(
    fleet: Fleet, gradients: Mapping[str, Gradients], lr: Any, momentum: Mapping[str, Any]
) -> dict[str, tuple[Change, Int32s]]:
    if not isinstance(lr, Mapping):
        lr = {} if lr is None else dict.fromkeys(gradients, checks.real("lr", lr, low=0))
    rates = {
        fleet.table(name).name: checks.real(f"table {name!r}: lr", rate, low=0)
        for name, rate in lr.items()
    }
    changes = {}
    for name, summed in gradients.items():
        table = fleet.table(name)
        if summed.values.shape[1] != table.dim:
            raise InvalidInput(f"table {name!r} was replaced since its lookup; call zero_grad()")
        if not summed.finite:
            first = summed.ids[np.isfinite(on_host(summed.values)).all(axis=1).argmin()]
            raise InvalidInput(
                f"table {name!r}: the gradient of ID {first} is not finite (NaN or infinity), so "
                "the step was refused. Lower the learning rate or use a GradScaler; to skip the "
                "batch, call zero_grad() on the StoreOptimizer"
            )
        beta = momentum.get(name, momentum_of(table.optimizer))
        change = Change(
            summed.ids,
            on_host(summed.values) if fleet.remote else summed.values,
            summed.counts,
            lr=rates.get(name, table.optimizer.lr),
            momentum=checks.real(f"table {name!r}: momentum", beta, low=0, below=1),
        )
        changes[name] = change, summed.bucket_starts
    return changes


def assign_change(table: Table, ids: Any, weights: Any, state: Any) -> tuple[Change, Int32s]:
    ids = ids_for(table, ids)
    arrays = [on_host(rows_for(table, "weights", weights, ids, table.dim))]
    if state is not None:
        if state_dim(table) == 1 and tuple(getattr(state, "shape", ())) == ids.shape:
            state = state[..., None]
        arrays.append(on_host(rows_for(table, "state", state, ids, state_dim(table))))
    if not all(map(core.all_finite, arrays)):
        raise InvalidInput(
            f"table {table.name!r}: the rows to assign hold NaN or infinity; pass finite ones"
        )
    batch = Batch(ids.reshape(-1))
    if batch.ids.size != ids.size:
        raise InvalidInput(
            f"table {table.name!r}: ID {batch.ids[batch.counts.argmax()]} is duplicated; "
            "assign takes each ID once"
        )
    values, *rest = (gather(array, batch.first_positions()) for array in arrays)
    change = Change(batch.ids, values, state=rest[0] if rest else None)
    if rest:
        check_state_signs(table, change)
    return change, batch.bucket_starts


def remove_change(table: Table, ids: Any) -> tuple[Change, Int32s]:
    batch = Batch(ids_for(table, ids).reshape(-1))
    return Change(batch.ids), batch.bucket_starts


def proposal(
    changes: Mapping[str, tuple[Change, Int32s]], clock: Any, allow_clock_leap: bool
) -> Proposal:
    if clock is not None:
        if isinstance(clock, float):
            raise InvalidInput(f"the clock must be an integer; pass int({show(clock)})")
        clock = checks.integer("the clock", clock, 0, limits.MAX_CLOCK)
    return Proposal(changes, clock, allow_clock_leap)
