"""Tables and their expected sizes, from a TOML file."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zch import checks, limits
from zch.errors import InvalidInput
from zch.init import Normal, Uniform, Zeros
from zch.tables import DTYPES, Table, by_name
from zch.tools.options import OPTIMIZERS, as_choice, check_keys, read_toml, whole
from zch.tools.plan.demand import Demand

_OPTIONS = [field.name for field in dataclasses.fields(Table) if field.name != "name"]
_COUNTS = ["ids", "ids_per_step", "pending"]
_INITS: dict[str, type] = {"uniform": Uniform, "normal": Normal, "zeros": Zeros}
_MOST_IDS = 10**15


def from_toml(path: Path, batch_size: int) -> list[Demand]:
    settings = read_toml(path)
    check_keys(str(path), settings, ["tables"])
    tables = settings.get("tables")
    if not isinstance(tables, dict) or not tables:
        raise InvalidInput(
            f"{path} must have a section for each table, such as [tables.user], with dim and ids"
        )
    try:
        demands = [_demand(name, given, batch_size) for name, given in tables.items()]
        by_name(demand.table for demand in demands)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    return demands


def _demand(name: str, given: Any, batch_size: int) -> Demand:
    where = f"table {checks.show(name)}"
    check_keys(where, given, _OPTIONS + _COUNTS)
    if "dim" not in given:
        raise InvalidInput(f"{where} lacks dim; add a line such as dim = 64")
    options = {key: whole(value) for key, value in given.items() if key in _OPTIONS}
    for key, kinds in (("optimizer", OPTIMIZERS), ("init", _INITS)):
        if key in options:
            options[key] = _named(f"{where}: {key}", options[key], kinds)
    if "eviction" in options:  # TOML has no None.
        word = _choice(f"{where}: eviction", options["eviction"], ["lru", "lfu", "none"])
        options["eviction"] = None if word == "none" else word
    if "dtype" in options:
        options["dtype"] = _choice(f"{where}: dtype", options["dtype"], list(DTYPES))
    table = Table(name, **options)

    def count(key: str, most: int) -> int | None:
        return (
            checks.integer(f"{where}: {key}", whole(given[key]), 0, most) if key in given else None
        )

    ids, pending = count("ids", _MOST_IDS), count("pending", _MOST_IDS)
    if ids is None and table.capacity is None:
        raise InvalidInput(f"{where} lacks ids; give the number of distinct IDs, or a capacity")
    if pending and table.min_count == 1:
        raise InvalidInput(f"{where}: only IDs below a min_count are pending; give one above 1")
    ids = _MOST_IDS if ids is None else ids
    per_step = count("ids_per_step", limits.MAX_IDS_PER_CALL)
    return Demand(
        table,
        ids,
        min(batch_size, ids) if per_step is None else per_step,
        pending if table.min_count > 1 else 0,
    )


def _choice(where: str, given: Any, choices: list[str]) -> str:
    return checks.one_of(where, as_choice(given), choices)


def _named(where: str, given: Any, kinds: Mapping[str, type]) -> Any:
    """From "adam", or from { name = "adam", lr = 0.01 }."""
    settings = dict(given) if isinstance(given, dict) else {"name": given}
    if "name" not in settings:
        raise InvalidInput(f'{where} lacks its name; add name = "{next(iter(kinds))}" or another')
    kind = kinds[_choice(where, settings.pop("name"), list(kinds))]
    check_keys(where, settings, ["name", *(field.name for field in dataclasses.fields(kind))])
    try:
        return kind(**settings)
    except InvalidInput as error:
        raise InvalidInput(f"{where}: {error}") from None
