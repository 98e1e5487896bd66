"""A module's input, checked and brought to one form: all features' IDs and offsets, end to end."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from zch import checks, tensors
from zch.core import batch
from zch.core.batch import Bags, end_to_end
from zch.core.ids import as_ids
from zch.core.native import Int64s
from zch.errors import InvalidInput
from zch.nn.nested import Nesting, is_nested, unnested
from zch.tensors import Shape

Pooling: TypeAlias = Literal["sum", "mean", "max"] | None
POOLINGS: tuple[Pooling, ...] = ("sum", "mean", "max")


@dataclass(frozen=True)
class Feature:
    """How a feature reads a table.

    Args:
        pooling: How a bag's rows become one: "sum", "mean" or "max". None gives a row per ID.
        padding_idx: An ID that reads zeros, counts for nothing in a bag, and never gets a row.
        weighted: False ignores the weights of a `KeyedJaggedTensor` or `JaggedTensor`.
    """

    table: str
    pooling: Pooling = None
    padding_idx: int | None = None
    _: KW_ONLY
    weighted: bool = True

    def __post_init__(self) -> None:
        checks.one_of("pooling", self.pooling, (*POOLINGS, None))
        checks.one_of("weighted", self.weighted, (True, False))
        if self.padding_idx is not None:
            padding = checks.integer("padding_idx", self.padding_idx, -(2**63), 2**64 - 1)
            object.__setattr__(self, "padding_idx", int(as_ids([padding])[0]))


class Features:
    """Some of a module's features, and what a call needs of them that does not change."""

    def __init__(
        self, features: Mapping[str, Feature], labels: Sequence[str] | None = None
    ) -> None:
        self.names, self.declared = list(features), list(features.values())
        self.labels = labels or [f"feature {name!r}" for name in features]  # For messages.
        self.tables = tuple(feature.table for feature in self.declared)
        lines = [
            (
                batch.Pooling[(f.pooling or "none").upper()],
                f.padding_idx is not None,
                f.padding_idx or 0,
            )
            for f in self.declared
        ]
        self.poolings: Int64s = np.array(lines, np.int64).reshape(-1, 3)
        self.weighted = np.array([feature.weighted for feature in self.declared], bool)


class Inputs(NamedTuple):
    features: Features
    bags: Bags
    shapes: Sequence[Shape]  # Of each feature's output, without its last axis.
    devices: Sequence[torch.device]  # Of each feature's output.
    weights: torch.Tensor | None = None  # Float32, one per ID; ones for features that have none.
    learned: Mapping[int, torch.Tensor] = {}  # By feature, those weights that need gradients.
    nested: Mapping[int, Nesting] = {}  # By feature, for those outputs that are nested tensors.


class Given(NamedTuple):
    """One feature's arguments, as for `torch.nn.EmbeddingBag`."""

    values: Any
    offsets: Any = None
    weights: Any = None
    include_last_offset: bool = False


_NO_OFFSETS: Int64s = np.empty(0, np.int64)


def read_features(features: Features, given: Sequence[Given]) -> Inputs:
    """Of features that come one by one."""
    given, nested = list(given), {}
    for at in [at for at, one in enumerate(given) if is_nested(one.values)]:
        given[at], nesting = _unnested(features.labels[at], features.declared[at], given[at])
        if nesting is not None:
            nested[at] = nesting
    on_host = tensors.on_host_together([part for one in given for part in one[:2]])
    ids, offsets, shapes, weights = [], [], [], []
    for at, (what, feature, one) in enumerate(
        zip(features.labels, features.declared, given, strict=True)
    ):
        ids.append(as_ids(on_host[2 * at], f"the IDs of {what}"))
        starts, shape = _bags(what, feature, ids[-1], on_host[2 * at + 1], one.include_last_offset)
        offsets.append(starts)
        shapes.append(shape)
        weights.append(
            None
            if one.weights is None
            else checked_weights(what, feature, one.weights, ids[-1].shape)
        )
    bags = Bags(*end_to_end(ids), features.poolings, *end_to_end(offsets))
    devices = tensors.devices_of([one.values for one in given])
    if all(own is None for own in weights):
        return Inputs(features, bags, shapes, devices, nested=nested)
    device = tensors.working_device(devices)
    parts = [
        torch.ones(array.size, dtype=torch.float32, device=device)
        if own is None
        else own.to(device)
        for own, array in zip(weights, ids, strict=True)
    ]
    learned = {feature: part for feature, part in enumerate(parts) if part.requires_grad}
    return Inputs(features, bags, shapes, devices, torch.cat(parts).detach(), learned, nested)


def _unnested(what: str, feature: Feature, given: Given) -> tuple[Given, Nesting | None]:
    """The same as dense tensors, and the nesting of the output, unless the lists are the bags."""
    if given.offsets is not None:
        raise InvalidInput(f"{what}: nested IDs have offsets of their own; pass None for offsets")
    (ids, nesting), weights = unnested(what, given.values), given.weights
    if weights is not None:
        weights, theirs = unnested(what, weights) if is_nested(weights) else (None, None)
        if theirs is None or not torch.equal(theirs.offsets, nesting.offsets):
            raise InvalidInput(f"{what}: per-sample weights must be nested just as the IDs are")
    if feature.pooling is None or ids.dim() > 1:
        return Given(ids, None, weights), nesting
    return Given(ids, nesting.offsets, weights, include_last_offset=True), None


def _bags(
    what: str, feature: Feature, ids: Int64s, offsets: Any, include_last: bool
) -> tuple[Int64s, Shape]:
    """Where each bag starts, and the shape that the bags make."""
    if feature.pooling is None:
        if offsets is not None:  # They change nothing, but wrong ones are a sign of a slip.
            _checked_offsets(what, offsets, ids.size, include_last)
        return _NO_OFFSETS, ids.shape
    if offsets is None and ids.ndim >= 2:
        return np.arange(math.prod(ids.shape[:-1])) * ids.shape[-1], ids.shape[:-1]
    if offsets is not None and ids.ndim == 1:
        starts = _checked_offsets(what, offsets, ids.size, include_last)[:-1]
        return starts, starts.shape
    raise InvalidInput(
        f"{what}: IDs of shape {ids.shape} came {'without' if offsets is None else 'with'} "
        "offsets; pass 2-D IDs alone, or 1-D IDs with offsets"
    )


def _checked_offsets(what: str, offsets: Any, size: int, include_last: bool) -> Int64s:
    """Where each bag starts, and where the last ends."""
    given = as_ids(offsets, f"the offsets of {what}")
    if given.ndim != 1:
        raise InvalidInput(f"{what}: offsets must be 1-D, not of shape {given.shape}")
    starts = given if include_last else np.append(given, size)
    if starts.size == 0 or starts[0] != 0:
        first = f"start at {given[0]}" if given.size else "are empty"
        raise InvalidInput(f"{what}: offsets {first}, but must start at 0")
    if given.max(initial=0) > size or starts[-1] != size:
        raise InvalidInput(f"{what}: offsets reach {given.max()}, but there are {size} IDs")
    if (falls := starts[1:] < starts[:-1]).any():
        at = falls.argmax()
        raise InvalidInput(
            f"{what}: offsets fall from {starts[at]} to {starts[at + 1]} at position {at + 1}; "
            "pass where each bag starts, not its length"
        )
    return starts


def checked_weights(
    what: str, feature: Feature, weights: Any, shape: tuple[int, ...]
) -> torch.Tensor:
    if not feature.weighted:
        raise InvalidInput(f"{what} has weighted=False, so pass it no per-sample weights")
    if feature.pooling != "sum":
        raise InvalidInput(
            f'{what}: per-sample weights need "sum" pooling, not {feature.pooling!r}. To ignore '
            "those of a KeyedJaggedTensor, declare the Feature with weighted=False"
        )
    if not isinstance(weights, torch.Tensor) or weights.is_complex() or weights.shape != shape:
        raise InvalidInput(
            f"{what}: per-sample weights must be a real tensor of the IDs' shape {shape}, "
            f"not {checks.show(getattr(weights, 'shape', weights))}"
        )
    return weights.to(torch.float32).reshape(-1)
