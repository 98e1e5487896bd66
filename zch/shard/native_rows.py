"""Rows in host memory, on the C++ kernels."""

from zch.ids import hash_text
from zch.init import Normal, Uniform
from zch.native import core
from zch.optim import SGD, Adam, AdamW
from zch.shard.interface import Change
from zch.tables import Optimizer, Table, rule_of


def native_rows(table: Table, seed: int) -> core.Rows:
    key = core.mix(hash_text(table.name) ^ core.mix(seed))
    init, distribution, shift, scale = table.init, core.Distribution.zeros, 0.0, 0.0
    if isinstance(init, Uniform):
        distribution = core.Distribution.uniform
        shift, scale = (init.low + init.high) / 2, (init.high - init.low) / 2
    elif isinstance(init, Normal):
        distribution, shift, scale = core.Distribution.normal, init.mean, init.std
    initializer = core.Initializer(distribution, key, shift, scale)
    return core.Rows(table.dim, rule_of(table.optimizer), initializer)


def hyperparameters(optimizer: Optimizer, change: Change, step: int) -> core.Hyperparameters:
    eps = 0.0 if isinstance(optimizer, SGD) else optimizer.eps
    beta2 = optimizer.betas[1] if isinstance(optimizer, Adam | AdamW) else 0.0
    return core.Hyperparameters(
        change.lr, optimizer.weight_decay, eps, change.momentum, beta2, step
    )
