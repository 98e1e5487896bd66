"""A module's input, checked and brought to one form: all features' IDs and offsets, end to end."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from zch import checks
from zch.core import batch
from zch.core.batch import Bags
from zch.core.ids import as_ids
from zch.core.native import Bools, Int64s
from zch.engine.cuda.bags import GpuBags
from zch.errors import InvalidInput
from zch.nn.nested import Nesting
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
        count: False is for sampled negatives. They train the rows that exist, and no ID is counted,
            refreshed or admitted for their sake.
    """

    table: str
    pooling: Pooling = None
    padding_idx: int | None = None
    _: KW_ONLY
    weighted: bool = True
    count: bool = True

    def __post_init__(self) -> None:
        checks.one_of("pooling", self.pooling, (*POOLINGS, None))
        checks.one_of("weighted", self.weighted, (True, False))
        checks.one_of("count", self.count, (True, False))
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
        counted = np.array([feature.count for feature in self.declared], bool)
        self._counted = None if counted.all() else counted

    def counted(self, count: bool) -> Bools | None:
        """Whether each feature's IDs count, in a call with that argument; None if all do."""
        if checks.one_of("count", count, (True, False)):
            return self._counted
        return np.zeros(len(self.declared), bool)


def names_among(keys: Collection[str], features: Collection[str]) -> list[str]:
    """The features that a batch with those keys has."""
    missing = [name for name in features if name not in keys]
    # A batch may hold other keys, or only some features; both at once looks like a slip.
    if missing and (unknown := [name for name in keys if name not in features]):
        raise InvalidInput(
            f"the input has {checks.show(unknown)}, which are no features, and lacks "
            f"{checks.show(missing)}; check their spelling"
        )
    return [name for name in features if name in keys]


class Inputs(NamedTuple):
    features: Features
    bags: Bags | GpuBags
    shapes: Sequence[Shape]  # Of each feature's output, without its last axis.
    devices: Sequence[torch.device]  # Of each feature's output.
    # Float32, one per ID; ones for features that have none. Bags on a GPU hold their own.
    weights: torch.Tensor | None = None
    learned: Mapping[int, torch.Tensor] = {}  # By feature, those weights that need gradients.
    nested: Mapping[int, Nesting] = {}  # By feature, for those outputs that are nested tensors.

    def side_by_side(self) -> "Inputs":
        """For one output with all features' columns. All have as many bags; none is `learned`."""
        return self._replace(bags=self.bags._replace(side_by_side=True))

    def with_weights(self, weights: torch.Tensor) -> "Inputs":
        """They are on the device of the bags, and no one else holds them."""
        if isinstance(self.bags, GpuBags):
            return self._replace(bags=self.bags._replace(weights=weights))
        return self._replace(weights=weights)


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
