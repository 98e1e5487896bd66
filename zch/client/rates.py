"""A step's learning rates and momenta: one of each per table of its batch."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from zch import checks
from zch.client.session import Session
from zch.core.native import Float64s
from zch.core.schema import TableSet

_LARGEST_LR = 3.4e38  # Within float32.


def learning_rates(session: Session, tables: TableSet, given: Any) -> Float64s:
    """`given` is None for the declared ones, one for all, or some by name."""
    if given is None:
        return tables.lr
    if not isinstance(given, Mapping):
        return np.full(len(tables.names), checks.real("lr", given, low=0))
    for name in given.keys() - session.schema.tables.keys():
        session.table(name)
    return _overriding(tables, tables.lr, _checked("lr", given, _LARGEST_LR, math.inf))


def momenta(tables: TableSet, given: Mapping[str, Any]) -> Float64s:
    if not given:
        return tables.momentum
    return _overriding(tables, tables.momentum, _checked("momentum", given, 1, 1))


def _checked(
    what: str, given: Mapping[str, Any], surely_below: float, below: float
) -> Mapping[str, float]:
    """Plain floats, which are the usual case, are checked all at once."""
    values = [0.0, *given.values()]
    plain = set(map(type, values)) == {float} and not math.isnan(sum(values))
    if plain and min(values) >= 0 and max(values) < surely_below:
        return given
    return {
        name: checks.real(f"table {name!r}: {what}", value, low=0, below=below)
        for name, value in given.items()
    }


def _overriding(tables: TableSet, declared: Float64s, given: Mapping[str, float]) -> Float64s:
    rates = np.array(list(map(given.get, tables.names, declared.tolist())), np.float64)
    return rates + 0.0  # -0.0 would be written differently from 0.0.
