"""Rows in host memory, on the C++ kernels."""

from collections.abc import Sequence

from zch.core.arrays import Rows, Sums, on_host
from zch.core.declarations import row_bytes, rule_of, state_dim
from zch.core.ids import hash_text
from zch.core.native import Floats, Int32s, core, empty_rows
from zch.init import Normal, Uniform
from zch.optim import SGD, Adam, AdamW
from zch.shard.backend import Read, TableRows, Update
from zch.shard.interface import Change
from zch.tables import Optimizer, Table


class NativeRows:
    def __init__(self, table: Table, seed: int) -> None:
        self.table, self.row_bytes = table, row_bytes(table)
        self.kernels = native_rows(table, seed)

    def reserve(self, slots: int) -> None:
        self.kernels.reserve(slots)

    def copy_out(self, slots: Int32s, with_state: bool) -> tuple[Floats, Floats]:
        weights = empty_rows(slots.size, self.table.dim)
        state = empty_rows(slots.size if with_state else 0, state_dim(self.table))
        self.kernels.copy_out(slots, weights, state if with_state else None)
        return weights, state

    def copy_in(self, slots: Int32s, weights: Rows, state: Rows | None) -> None:
        self.kernels.copy_in(slots, weights, state)


class NativeBackend:
    def name_for(self, table: Table) -> str:
        return "native"

    def rows_for(self, table: Table, seed: int) -> TableRows:
        return NativeRows(table, seed)

    def read(self, reads: Sequence[Read], zero_missing: bool) -> list[Rows]:
        outputs = []
        for rows, ids, slots in reads:
            assert isinstance(rows, NativeRows)
            outputs.append(empty_rows(ids.size, rows.table.dim))
            rows.kernels.read(ids, slots, zero_missing, outputs[-1])
        return outputs

    def stage(self, values: Rows) -> Rows:
        return values if isinstance(values, Sums) else on_host(values)

    def workspace(self, step_bytes: int) -> object:
        return None

    def apply(self, updates: Sequence[Update], step: int) -> None:
        for rows, change, slots, fresh in updates:
            assert isinstance(rows, NativeRows) and change.values is not None
            settings = _hyperparameters(rows.table.optimizer, change, step)
            if isinstance(sums := change.values, Sums):
                terms = sums.terms, sums.index, sums.starts, sums.weights
                rows.kernels.apply_sums(change.ids, slots, fresh, *terms, settings)
            else:
                rows.kernels.apply(change.ids, slots, fresh, change.values, settings)


def read_bags(read: Read, inverse: Int32s, starts: Int32s, zero_missing: bool) -> Floats:
    """Row b is the sum of the rows of IDs `inverse[starts[b]:starts[b + 1]]`, left to right."""
    rows, ids, slots = read
    assert isinstance(rows, NativeRows)
    out = empty_rows(starts.size - 1, rows.table.dim)
    rows.kernels.read_bags(ids, slots, inverse, starts, zero_missing, out)
    return out


def native_rows(table: Table, seed: int) -> core.Rows:
    return core.Rows(table.dim, rule_of(table.optimizer), initializer_of(table, seed))


def initializer_of(table: Table, seed: int) -> core.Initializer:
    key = core.mix(hash_text(table.name) ^ core.mix(seed))
    init, distribution, shift, scale = table.init, core.Distribution.zeros, 0.0, 0.0
    if isinstance(init, Uniform):
        distribution = core.Distribution.uniform
        shift, scale = (init.low + init.high) / 2, (init.high - init.low) / 2
    elif isinstance(init, Normal):
        distribution, shift, scale = core.Distribution.normal, init.mean, init.std
    return core.Initializer(distribution, key, shift, scale)


def _hyperparameters(optimizer: Optimizer, change: Change, step: int) -> core.Hyperparameters:
    eps = 0.0 if isinstance(optimizer, SGD) else optimizer.eps
    beta2 = optimizer.betas[1] if isinstance(optimizer, Adam | AdamW) else 0.0
    return core.Hyperparameters(
        change.lr, optimizer.weight_decay, eps, change.momentum, beta2, step
    )
