"""Reads each table once, however many of a model's modules use it."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from zch.nn.bags import Feature
from zch.nn.frozen.features import FrozenFeatures
from zch.nn.frozen.tables import FrozenTables
from zch.store import Store
from zch.tables import find_table


class Freezer:
    """`anchors` has, for each store, those of the tables that the model reads."""

    def __init__(
        self, anchors: Mapping[Store, Mapping[str, Tensor]], dtype: str, missing: str
    ) -> None:
        self._anchors = anchors
        self._tables: dict[tuple[Store, str], FrozenTables] = {}
        for store, used in anchors.items():
            by_dim: dict[int, list[str]] = {}
            for name in sorted(used):
                by_dim.setdefault(find_table(store.tables, name).dim, []).append(name)
            for names in by_dim.values():
                tables = FrozenTables(store, names, dtype, missing).to(used[names[0]].device)
                self._tables |= {(store, name): tables for name in names}

    def features(self, store: Store, declared: Sequence[Feature]) -> FrozenFeatures:
        tables = {feature.table: self._tables[store, feature.table] for feature in declared}
        return FrozenFeatures(declared, tables, self._anchors[store][declared[0].table])
