"""What follows from a table's declaration, and its one JSON form."""

import dataclasses
from collections.abc import Iterable
from typing import Any, get_args

from zch import checks
from zch.checks import show
from zch.core.native import core
from zch.core.routing import bucket_quota
from zch.custom_optimizers import Custom, Described, describe, described
from zch.errors import InvalidInput
from zch.optim import FTRL, SGD, Adagrad, Adam, AdamW, RowwiseAdagrad, RowwiseAdam
from zch.tables import FusedOptimizer, Initializer, Optimizer, Table


def quota_of(table: Table) -> int | None:
    """Records per bucket. A table that was read from JSON keeps the quota that it was given."""
    if table.capacity is None:
        return None
    return vars(table).get("_quota") or bucket_quota(table.capacity)


def rule_of(optimizer: Optimizer) -> core.Rule:
    if isinstance(optimizer, SGD):
        return core.Rule.momentum if optimizer.momentum else core.Rule.sgd
    return core.Rule.custom if isinstance(optimizer, Custom) else _RULES[type(optimizer)]


_RULES: dict[type, core.Rule] = {
    Adagrad: core.Rule.adagrad,
    RowwiseAdagrad: core.Rule.rowwise_adagrad,
    Adam: core.Rule.adam,
    AdamW: core.Rule.adamw,
    RowwiseAdam: core.Rule.rowwise_adam,
    FTRL: core.Rule.ftrl,
}


def name_of(optimizer: Optimizer) -> str:
    return optimizer.name if isinstance(optimizer, Described) else type(optimizer).__name__


def momentum_of(optimizer: Optimizer) -> float:
    """SGD's momentum or Adam's first beta; zero for an optimizer that has neither."""
    if isinstance(optimizer, Adam | AdamW | RowwiseAdam):
        return optimizer.betas[0]
    return optimizer.momentum if isinstance(optimizer, SGD) else 0.0


def state_dim(table: Table) -> int:
    if isinstance(table.optimizer, Custom):
        return int(table.optimizer.state_size(table.dim))
    return core.state_width(rule_of(table.optimizer), table.dim)


def is_bfloat16(table: Table) -> bool:
    return table.dtype == "bfloat16"


def weight_words(table: Table) -> int:
    """In memory, a row's weights fill whole 32-bit words."""
    return (table.dim + 1) // 2 if is_bfloat16(table) else table.dim


def row_bytes(table: Table) -> int:
    """Of one ID's weights and optimizer state."""
    return 4 * (weight_words(table) + state_dim(table))


def differences(ours: Table, theirs: Table, options: Iterable[str] | None = None) -> str:
    """How two declarations of a table differ, learning rate aside; empty if they do not."""
    if ours == theirs:
        return ""
    a, b = without_lr(ours), without_lr(theirs)
    return "; ".join(
        f"{option} is {getattr(ours, option)!r} here and {getattr(theirs, option)!r} there"
        for option in options or (f.name for f in dataclasses.fields(Table))
        if a.get(option) != b.get(option)
    )


def with_stored_quota(table: Table, stored: Table) -> Table:
    """`table`, but with the quota of `stored` if both have the same capacity."""
    if table.capacity != stored.capacity or quota_of(table) == quota_of(stored):
        return table
    return from_json({**to_json(table), "quota": quota_of(stored)})


def to_json(table: Table) -> dict[str, Any]:
    form = {f.name: getattr(table, f.name) for f in dataclasses.fields(Table)}
    for option in ("optimizer", "init"):
        form[option] = _form_of(form[option], table.dim)
    if not is_bfloat16(table):  # So it keeps the digest, and the readers, of the first release.
        del form["dtype"]
    return {**form, "quota": quota_of(table)}


def _form_of(value: Optimizer | Initializer, dim: int) -> dict[str, Any]:
    if not isinstance(value, Custom):
        return {"kind": type(value).__name__, **vars(value)}
    own = described(value, dim)
    settings = {"name": own.name, "settings": dict(own.settings), "state_size": own.sizes[1]}
    return {"kind": "Custom", "lr": own.lr, **settings}


def _from_form(form: Any, kinds: Any, dim: Any) -> Any:
    given = dict(form)
    if (kind := given.pop("kind")) != "Custom":
        return {k.__name__: k for k in get_args(kinds)}[kind](**given)
    listed = dict(given["settings"]).items()  # JSON has no tuples.
    settings = {key: tuple(value) if isinstance(value, list) else value for key, value in listed}
    return describe(given["name"], given["lr"], settings, dim, given["state_size"])


def without_lr(table: Table) -> dict[str, Any]:
    """The learning rate travels with each step, so it is no part of what a table is."""
    form = to_json(table)
    del form["optimizer"]["lr"]
    return form


def from_json(form: Any) -> Table:
    try:
        options = dict(form)
        quota = options.pop("quota", None)
        for option, kinds in (("optimizer", FusedOptimizer), ("init", Initializer)):
            if option in options:
                options[option] = _from_form(options[option], kinds, options.get("dim"))
        table = Table(**options)
    except InvalidInput:
        raise
    except (TypeError, ValueError, KeyError) as error:
        raise InvalidInput(f"{show(form)} does not describe a table: {show(error)}") from None
    if quota is not None and table.capacity is not None:
        quota = checks.integer(f"table {table.name!r}: quota", quota, 1, table.capacity)
        object.__setattr__(table, "_quota", quota)
    return table
