"""From a module's input to a tensor per feature. Features that are alike are read together."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zch.errors import InvalidInput
from zch.nn.bags import Feature, checked_weights
from zch.nn.frozen.tables import FrozenTables
from zch.nn.keyed_jagged import offsets_from
from zch.nn.one_by_one import Given, checked_offsets, wrong_form


class _Positions(NamedTuple):
    """The IDs of a group of features, with a value for each in every tensor."""

    ids: Tensor
    features: Tensor  # Places within the group.
    bags: Tensor | None  # They count through all its features. None without pooling.
    weights: Tensor | None


class FrozenFeatures(torch.nn.Module):
    """Calls name features by their places in `declared`."""

    like: Tensor  # Outputs have its dtype, so that they follow `model.to(dtype)`.

    def __init__(
        self, declared: Sequence[Feature], tables: Mapping[str, FrozenTables], like: Tensor
    ) -> None:
        super().__init__()
        self.declared = list(declared)
        self.dims = [tables[feature.table].dim for feature in declared]
        self._table_places = [tables[f.table].names.index(f.table) for f in declared]
        self.tables = torch.nn.ModuleDict({f"dim{t.dim}": t for t in tables.values()})
        self.register_buffer("like", like.new_zeros(1), persistent=False)

    def one_by_one(self, given: Mapping[int, Given], labels: Sequence[str]) -> dict[int, Tensor]:
        """Each feature's input is as for `torch.nn.EmbeddingBag`."""
        outputs = {}
        kinds = {f: (self.dims[f], self.declared[f].pooling, given[f][2] is None) for f in given}
        for group in _groups(kinds):
            parts, shapes, first_bag = [], [], 0
            for place, f in enumerate(group):
                part, shape = _positions(labels[f], self.declared[f], given[f], place, first_bag)
                parts.append(part)
                shapes.append(shape)
                first_bag = first_bag + math.prod(shape)
            rows = self._rows(group, _joined(parts), first_bag).split(list(map(math.prod, shapes)))
            for f, own, shape in zip(group, rows, shapes, strict=True):
                outputs[f] = own.reshape(*shape, self.dims[f])
        return outputs

    def keyed(self, keys: Mapping[int, int], jagged: Any) -> dict[int, Tensor]:
        """From a `KeyedJaggedTensor`, in one piece. `keys` says which key each feature reads."""
        ids, lengths = as_int64("the KeyedJaggedTensor", jagged.values()), jagged.lengths().long()
        if not torch.compiler.is_compiling():
            offsets_from(lengths, len(ids))
        strides, weights = jagged.stride_per_key(), jagged.weights_or_none()
        is_even = not jagged.variable_stride_per_key()
        first_bags = _first_bags(strides, is_even, ids)
        bags = _run_of_each(lengths.cumsum(0) - lengths, ids.shape[0])
        key_of = _run_of_each(first_bags, lengths.shape[0])[bags]

        outputs: dict[int, Tensor] = {}
        kinds, uses = {}, [0] * len(strides)
        for f, key in keys.items():
            feature = self.declared[f]
            is_weighted = weights is not None and feature.weighted and feature.pooling == "sum"
            uses[key] += 1  # A position belongs to one feature of a group.
            kinds[f] = self.dims[f], feature.pooling, is_weighted, uses[key]
        for group in _groups(kinds):
            own_keys, (_, pooling, is_weighted, _) = [keys[f] for f in group], kinds[group[0]]
            places = [own_keys.index(k) if k in own_keys else -1 for k in range(len(strides))]
            features, sizes = _constant(places, ids)[key_of], [strides[key] for key in own_keys]
            shifts = _first_bags(sizes, is_even, ids) - first_bags[_constant(own_keys, ids)]
            positions = _Positions(
                ids,
                features,
                bags + shifts[features] if pooling else None,
                weights.float() if is_weighted else None,
            )
            if len(group) < len(strides):
                positions = _taken(positions, (features >= 0).nonzero()[:, 0])
            rows = self._rows(group, positions, sum(sizes))
            if pooling:
                parts: Sequence[Tensor] = rows.split(sizes)
            else:
                parts = [rows[positions.features == place] for place in range(len(group))]
            outputs.update(zip(group, parts, strict=True))
        return outputs

    def _rows(self, group: list[int], positions: _Positions, bag_count: int) -> Tensor:
        ids, features, bags, weights = positions
        paddings, is_padding = [self.declared[f].padding_idx for f in group], None
        if any(padding is not None for padding in paddings):
            is_padding = ids == _constant([padding or 0 for padding in paddings], ids)[features]
            is_padding &= _constant([padding is not None for padding in paddings], ids)[features]
        tables = _constant([self._table_places[f] for f in group], ids)[features]
        rows: Tensor = self.tables[f"dim{self.dims[group[0]]}"](ids, tables, is_padding)
        if weights is not None:
            rows = rows * weights[:, None]
        if bags is not None:
            bags = bags if is_padding is None else torch.where(is_padding, bag_count, bags)
            rows = _pooled(rows, bags, bag_count, self.declared[group[0]].pooling)
        return rows.to(self.like.dtype)


def as_int64(what: str, values: Any) -> Tensor:
    tensor = torch.as_tensor(values)
    if (tensor.is_floating_point() and tensor.numel()) or tensor.dtype == torch.bool:
        raise InvalidInput(f"{what} must hold integers, not {tensor.dtype}")
    return tensor.long()


def _groups(kinds: Mapping[int, Any]) -> list[list[int]]:
    groups: dict[Any, list[int]] = {}
    for feature, kind in kinds.items():
        groups.setdefault(kind, []).append(feature)
    return list(groups.values())


def _positions(
    what: str, feature: Feature, given: Given, place: int, first_bag: int
) -> tuple[_Positions, tuple[int, ...]]:
    """Also the shape that the bags make."""
    ids, weights = as_int64(f"the IDs of {what}", given.values), given.weights
    shape, flat = tuple(ids.shape), ids.flatten()
    if weights is not None:
        weights = checked_weights(what, feature, weights, shape)
    if feature.pooling is None:
        bags = None
    elif given.offsets is None and ids.dim() >= 2:
        numbers = torch.arange(math.prod(shape[:-1]), device=ids.device) + first_bag
        bags, shape = numbers[:, None].expand(-1, shape[-1]).flatten(), shape[:-1]
    elif given.offsets is not None and ids.dim() == 1:
        if not torch.compiler.is_compiling():
            checked_offsets(what, given.offsets, len(ids), given.include_last_offset)
        starts = as_int64(f"the offsets of {what}", given.offsets).to(ids.device)
        bags = _run_of_each(starts, shape[0]) + first_bag
        shape = (starts.shape[0] - given.include_last_offset,)
    else:
        raise wrong_form(what, shape, given.offsets)
    return _Positions(flat, torch.full_like(flat, place), bags, weights), shape


def _joined(parts: Sequence[_Positions]) -> _Positions:
    columns: list[Any] = [None if c[0] is None else torch.cat(c) for c in zip(*parts, strict=True)]
    return _Positions(*columns)


def _taken(positions: _Positions, which: Tensor) -> _Positions:
    columns: list[Any] = [None if column is None else column[which] for column in positions]
    return _Positions(*columns)


def _constant(values: Sequence[int], beside: Tensor) -> Tensor:
    return torch.tensor(values, device=beside.device)


def _first_bags(strides: Sequence[int], is_even: bool, beside: Tensor) -> Tensor:
    """Of keys with so many bags each. An even stride stays a symbol in an exported graph."""
    if is_even:
        return torch.arange(len(strides), device=beside.device) * strides[0]
    return _constant([sum(strides[:key]) for key in range(len(strides))], beside)


def _run_of_each(starts: Tensor, size: int) -> Tensor:
    """For each of `size` positions, the last run that starts at or before it."""
    marks = starts.new_zeros(size + 1).scatter_add(0, starts, torch.ones_like(starts))
    return marks[:size].cumsum(0) - 1


def _pooled(rows: Tensor, bags: Tensor, count: int, pooling: str | None) -> Tensor:
    """Padding is in the bag `count`, which is left out."""
    shape, targets = (count + 1, rows.shape[1]), bags[:, None].expand(-1, rows.shape[1])
    if pooling == "sum":
        return rows.new_zeros(shape).scatter_add(0, targets, rows)[:count]
    sizes = bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags))[:count, None]
    if pooling == "mean":
        return _pooled(rows, bags, count, "sum") / sizes.clamp(min=1).float()
    maxima = rows.new_full(shape, -math.inf).scatter_reduce(0, targets, rows, "amax")[:count]
    return torch.where(sizes > 0, maxima, 0)
