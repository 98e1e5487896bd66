"""Runs users' own optimizers in a step's prepare, on copies, so that a failure changes nothing.

They run on the CPU wherever the rows are, so they give the same bits on every engine.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zch.checks import show
from zch.core.change import TableChange
from zch.core.declarations import state_dim
from zch.core.native import Floats, Int32s, Int64s, core
from zch.custom_optimizers import Custom, implementation
from zch.engine.records import TableRecords
from zch.errors import InvalidInput


class NewRows(NamedTuple):
    """One table's results, for the step's IDs from `first` on."""

    records: TableRecords
    first: int
    weights: Floats
    state: Floats

    def write(self, all_slots: Int32s) -> None:
        """With the slots that the commit has given. An ID without one was not admitted."""
        slots = all_slots[self.first :][: len(self.weights)]
        kept = slice(None) if slots.min() >= 0 else slots >= 0
        if slots[kept].size:
            self.records.rows.copy_in(slots[kept], self.weights[kept], self.state[kept])


def room_to_write(new_rows: Sequence[NewRows], device: str) -> object:
    """Memory to hold until the commit, which must not fail for the lack of it."""
    if not new_rows:
        return None
    import torch

    most = max(rows.weights.nbytes + rows.state.nbytes + 8 * len(rows.weights) for rows in new_rows)
    try:
        return torch.empty(most, dtype=torch.uint8, device=device)
    except RuntimeError as error:  # It is how torch says that, on every device.
        raise MemoryError from error


def stepped(
    records: TableRecords, change: TableChange, initial: Floats, step: int, clock: int
) -> tuple[Floats, Floats]:
    """The weights and state after the step. `initial` has the IDs' vectors, and is used up."""
    table, weights = records.table, initial
    state = np.zeros((len(weights), state_dim(table)), np.float32)
    slots = records.slots_of(False, change.ids)
    known = np.flatnonzero(slots >= 0)
    if table.ttl is not None:  # A record that this very step expires starts anew.
        known = known[records.lines(False, slots[known])[:, 3] >= clock - table.ttl]
    if known.size:
        weights[known], state[known] = records.rows.copy_out(slots[known], with_state=True)
    assert isinstance(table.optimizer, Custom) and change.values is not None
    try:
        optimizer = implementation(table.optimizer)
        # It may work in its gradients, which the journal has yet to record.
        return _updated(optimizer, weights, state, change.values.copy(), step, change.lr)
    except InvalidInput as error:
        raise InvalidInput(f"table {table.name!r}: {error}") from error.__cause__


def rounded(weights: Floats, dithers: Int64s) -> Floats:
    """To bfloat16 values, as the fused optimizers round theirs."""
    import torch

    from zch.engine.tensor.rounding import dithered

    return dithered(torch.from_numpy(weights), torch.from_numpy(dithers)).float().numpy()


def _updated(
    optimizer: Custom, weights: Floats, state: Floats, grads: Floats, step: int, lr: float
) -> tuple[Floats, Floats]:
    import torch

    what, given = f"{type(optimizer).__name__}.update", (weights, state, grads)
    tensors = [torch.from_numpy(array) for array in given]
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result: object = optimizer.update(*tensors, step=step, lr=lr)  # type: ignore[func-returns-value]
    except MemoryError:
        raise
    except Exception as error:  # Whatever the user's code raises.
        raise InvalidInput(f"{what} raised {show(error)}, so the step was refused") from error
    is_in_place = all(
        (tensor.data_ptr() == array.ctypes.data or not array.size) and tensor.shape == array.shape
        for tensor, array in zip(tensors[:2], given, strict=False)
    )
    if not is_in_place or not any(result is own for own in (None, *tensors[:2])):
        raise InvalidInput(
            f"{what} made new tensors, which would be lost; change weights and state in place"
        )
    if not (core.all_finite(weights) and core.all_finite(state)):
        raise InvalidInput(
            f"{what} gave NaN or infinity, so the step was refused; guard its divisions and roots"
        )
    return weights, state
