"""The rows of a store's tables of one dim, as buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zch.core.declarations import is_bfloat16
from zch.core.native import core
from zch.core.schema import initializer_of
from zch.nn.frozen import formulas
from zch.nn.frozen.index import FrozenIndex, sorted_keys
from zch.nn.torch_internals import KeepsDtypes
from zch.store import Store

_MOST_LEVEL = 127
_MOST_INT8_SCALE = 2.6793884e36  # It still gives a finite value at that level.


class FrozenTables(KeepsDtypes):
    """All tables share the buffers, so a graph has as many operations for 200 as for one."""

    rows: Tensor  # By place in the index. The last is zeros.
    scales: Tensor | None  # Of int8 rows.
    are_bfloat16: Tensor | None  # By table, if any is.

    def __init__(self, store: Store, names: Sequence[str], dtype: str, missing: str) -> None:
        super().__init__()
        self.names, self.dim = list(names), store.tables[names[0]].dim
        narrow = [is_bfloat16(store.tables[name]) for name in names]
        dtype = "bfloat16" if dtype == "float32" and all(narrow) else dtype
        self._are_rows_exact = dtype in ("float32", "bfloat16")
        self.register_buffer("are_bfloat16", torch.tensor(narrow)[:, None] if any(narrow) else None)
        keys, parts = zip(*(_exported(store, name, dtype) for name in names), strict=True)
        rows, scales = zip(*parts, _packed(torch.zeros(1, self.dim), dtype), strict=True)
        self.index = FrozenIndex(keys)
        self.register_buffer("rows", torch.cat(rows))
        self.register_buffer("scales", torch.cat(scales) if dtype == "int8" else None)
        self.initial = _InitialVectors(store, names) if missing == "initial" else None

    def forward(self, ids: Tensor, tables: Tensor, is_padding: Tensor | None) -> Tensor:
        """A float32 row for each of flat `ids`. `tables` has the place in `names` of each's."""
        keys, nowhere = formulas.mix(ids), self.index.size
        places = self.index(keys, tables)
        is_unknown = places == nowhere
        if is_padding is not None:
            places, is_unknown = torch.where(is_padding, nowhere, places), is_unknown & ~is_padding
        rows = self.rows[places].float()
        if self.scales is not None:
            rows = rows * self.scales[places]
        if not self._are_rows_exact:
            rows = self._in_own_dtypes(rows, tables)
        if self.initial is None:
            return rows
        unknown = is_unknown.nonzero()[:, 0]  # A vector costs far more to make than a row to read.
        initial = self.initial(keys[unknown], tables[unknown])
        return rows.index_put_((unknown,), self._in_own_dtypes(initial, tables[unknown]))

    def _in_own_dtypes(self, rows: Tensor, tables: Tensor) -> Tensor:
        if self.are_bfloat16 is None:
            return rows
        return torch.where(self.are_bfloat16[tables], formulas.nearest_bfloat16(rows), rows)

    def extra_repr(self) -> str:
        return f"{self.names}, {self.index.size:,} rows of dim {self.dim}, {self.rows.dtype}"


class _InitialVectors(torch.nn.Module):
    keys: Tensor
    shifts: Tensor
    scales: Tensor
    is_normal: Tensor
    word_offsets: Tensor

    def __init__(self, store: Store, names: Sequence[str]) -> None:
        super().__init__()
        settings = (initializer_of(store.tables[name], store.seed) for name in names)
        kinds, keys, shifts, scales = zip(*settings, strict=True)
        is_normal = [kind == core.Distribution.normal for kind in kinds]
        self._dim, self._has_normal = store.tables[names[0]].dim, any(is_normal)
        self.register_buffer("keys", torch.tensor(list(map(formulas.signed, keys))))
        self.register_buffer("shifts", torch.tensor(shifts, dtype=torch.float32)[:, None])
        self.register_buffer("scales", torch.tensor(scales, dtype=torch.float32)[:, None])
        self.register_buffer("is_normal", torch.tensor(is_normal)[:, None])
        self.register_buffer("word_offsets", formulas.word_offsets(self._dim))

    def forward(self, mixed_ids: Tensor, tables: Tensor) -> Tensor:
        streams = formulas.mix(mixed_ids ^ self.keys[tables])
        draws = formulas.uniform(streams, self.word_offsets, self._dim)
        if self._has_normal:
            draws = torch.where(self.is_normal[tables], formulas.normal_quantile(draws), draws)
        return self.shifts[tables] + self.scales[tables] * draws


def _exported(store: Store, name: str, dtype: str) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """A table's keys, and its packed rows in their order."""
    ids, weights = store.export(name)
    keys, order = sorted_keys(ids)
    return keys, _packed(weights[order], dtype)


def _packed(rows: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """As a replica rounds them; docs/serving.md has the formulas. Only int8 has scales."""
    if dtype != "int8":
        most = torch.finfo(kind := getattr(torch, dtype)).max
        return rows.clamp_(-most, most).to(kind), torch.empty(0)
    peaks = rows.abs().amax(1, keepdim=True)
    scales = (peaks / torch.full_like(peaks, _MOST_LEVEL)).clamp(max=_MOST_INT8_SCALE)
    levels = rows.div_(torch.where(scales > 0, scales, 1)).clamp_(-_MOST_LEVEL, _MOST_LEVEL)
    return levels.round_().to(torch.int8), scales
