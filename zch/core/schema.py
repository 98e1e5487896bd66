"""A store's tables, by name and by number, and the ones that a call names."""

import copy
import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from zch.checks import show
from zch.core.declarations import is_bfloat16, momentum_of, quota_of, rule_of, state_dim
from zch.core.ids import hash_text
from zch.core.native import Float64s, core
from zch.errors import InvalidInput
from zch.init import Normal, Uniform
from zch.optim import Custom
from zch.tables import Table, Tables, find_table

_MOST_SETS_KEPT = 256


def number_of(name: str) -> int:
    """A table's number follows from its name, so clients and workers need not agree on an order."""
    return hash_text(name)


class TableSet:
    """The tables that a call's features read, in a batch's order: by dim, and then by name."""

    def __init__(self, by_feature: Sequence[Table]) -> None:
        distinct = {table.name: table for table in by_feature}.values()
        self.tables = sorted(distinct, key=lambda table: (table.dim, table.name))
        self.names = tuple(table.name for table in self.tables)
        self.numbers = np.array([number_of(name) for name in self.names], np.uint64)
        self.dims = np.array([table.dim for table in self.tables], np.int32)
        place = {name: at for at, name in enumerate(self.names)}
        self.of_feature = np.array([place[table.name] for table in by_feature], np.int64)

    def for_features(self, numbers: NDArray[np.uint64]) -> "TableSet":
        """The same tables, read by other features: one for each of these numbers."""
        other, by_number = copy.copy(self), self.numbers.argsort()
        vars(other).pop("feature_dims", None)
        other.of_feature = by_number[self.numbers.searchsorted(numbers, sorter=by_number)]
        return other

    @property
    def by_feature(self) -> list[Table]:
        return list(map(self.tables.__getitem__, self.of_feature.tolist()))

    @functools.cached_property
    def feature_dims(self) -> list[int]:
        return [table.dim for table in self.by_feature]

    @functools.cached_property
    def are_bfloat16(self) -> bool:
        """Then their rows lose nothing on the wire in 16 bits."""
        return all(map(is_bfloat16, self.tables))

    @functools.cached_property
    def empty_share(self) -> core.Share:
        """It names these tables, and has no IDs."""
        sizes = np.zeros(len(self.tables), np.int64)
        return core.Share(self.numbers, self.dims, sizes, sizes[:0])

    @functools.cached_property
    def lr(self) -> Float64s:
        return np.array([table.optimizer.lr for table in self.tables], np.float64)

    @functools.cached_property
    def momentum(self) -> Float64s:
        return np.array([momentum_of(table.optimizer) for table in self.tables], np.float64)


class Schema:
    """It never changes: other tables get a new one."""

    def __init__(self, tables: Tables, seed: int) -> None:
        self.tables, self.seed = tables, seed
        self._sets: dict[tuple[str, ...], TableSet] = {}

    def is_of(self, tables: Tables, seed: int) -> bool:
        """Whether it has those very `Table`s. To compare their values would cost far more."""
        return seed == self.seed and [*map(id, tables.values())] == [*map(id, self.tables.values())]

    def select(self, names: tuple[str, ...]) -> TableSet:
        """For a table's name per feature. A loop names the same ones again, so they are kept."""
        if (tables := self._sets.get(names)) is None:
            if len(self._sets) >= _MOST_SETS_KEPT:
                self._sets.clear()
            tables = self._sets[names] = TableSet([find_table(self.tables, n) for n in names])
        return tables

    def select_numbers(self, numbers: NDArray[np.uint64]) -> TableSet:
        """The same, for a table's number per feature."""
        return self.select(tuple(map(self._names.__getitem__, numbers.tolist())))

    @functools.cached_property
    def has_ttl(self) -> bool:
        return any(table.ttl for table in self.tables.values())

    @functools.cached_property
    def is_all_bfloat16(self) -> bool:
        return all(map(is_bfloat16, self.tables.values()))

    @functools.cached_property
    def has_custom_optimizer(self) -> bool:
        return any(isinstance(table.optimizer, Custom) for table in self.tables.values())

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {number: table.name for number, table in self.by_number.items()}

    @functools.cached_property
    def by_number(self) -> dict[int, Table]:
        found: dict[int, Table] = {}
        for name, table in self.tables.items():
            if (other := found.setdefault(number_of(name), table)) is not table:
                raise InvalidInput(
                    f"the names of tables {other.name!r} and {name!r} have one hash; rename one"
                )
        return found

    def check_has(self, share: core.Share) -> None:
        if (at := self.native.find_unknown(share)) is None:
            return
        if (table := self.by_number.get(int(share.tables[at]))) is None:
            raise InvalidInput(
                f"there is no table number {share.tables[at]:#018x}; the store has "
                f"{show(sorted(self.tables))}, and a table's number is the XXH64 of its name"
            )
        raise InvalidInput(
            f"table {table.name!r} has dim {table.dim}, not {share.dims[at]}; connect again"
        )

    def tables_of(self, share: core.Share) -> list[Table]:
        return [self.by_number[number] for number in share.tables.tolist()]

    def table_at(self, share: core.Share, position: int) -> Table:
        """That of the share's ID at `position`."""
        return self.tables_of(share)[int(share.sizes.cumsum().searchsorted(position, "right"))]

    @functools.cached_property
    def native(self) -> core.Schema:
        return core.Schema([_spec(n, table, self.seed) for n, table in self.by_number.items()])


_latest = Schema({}, 0)


def shared_schema(tables: Tables, seed: int) -> Schema:
    """The shards of an embedded store ask in turn with the same `Table`s, and all get one."""
    global _latest
    latest = _latest
    if not latest.is_of(tables, seed):
        latest = _latest = Schema(tables, seed)
    return latest


def _spec(number: int, table: Table, seed: int) -> core.TableSpec:
    eviction, optimizer = core.Eviction[table.eviction or "none"], table.optimizer
    settings = {} if isinstance(optimizer, Custom) else vars(optimizer)
    return core.TableSpec(
        number,
        table.dim,
        core.Policy(quota_of(table), eviction, table.ttl, table.min_count, False),
        core.Initializer(*initializer_of(table, seed), is_bfloat16(table)),
        rule_of(optimizer),
        settings.get("weight_decay", 0.0),
        settings.get("eps", settings.get("beta", 0.0)),
        settings.get("betas", (0.0, 0.0))[1],
        settings.get("l1", 0.0),
        settings.get("l2", 0.0),
        state_dim(table),
    )


def initializer_of(table: Table, seed: int) -> tuple[core.Distribution, int, float, float]:
    """The distribution, key, shift and scale of csrc/common/initial.hpp."""
    key = core.mix(number_of(table.name) ^ core.mix(seed))
    match table.init:
        case Uniform(low, high):
            return core.Distribution.uniform, key, (low + high) / 2, (high - low) / 2
        case Normal(mean, std):
            return core.Distribution.normal, key, mean, std
    return core.Distribution.zeros, key, 0.0, 0.0
