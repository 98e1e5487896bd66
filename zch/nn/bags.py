"""One feature's input, checked and brought to one form: flat IDs and the offsets of bags."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from zch import checks
from zch.core.ids import as_ids
from zch.core.native import Int64s
from zch.errors import InvalidInput
from zch.tensors import upload

Pooling: TypeAlias = Literal["sum", "mean", "max"] | None
POOLINGS: tuple[Pooling, ...] = ("sum", "mean", "max")


@dataclass(frozen=True)
class Feature:
    """How a feature reads a table.

    Args:
        pooling: How a bag's rows become one: "sum", "mean" or "max". None gives a row per ID.
        padding_idx: An ID that reads zeros, counts for nothing in a bag, and never gets a row.
    """

    table: str
    pooling: Pooling = None
    padding_idx: int | None = None

    def __post_init__(self) -> None:
        checks.one_of("pooling", self.pooling, (*POOLINGS, None))
        if self.padding_idx is not None:
            padding = checks.integer("padding_idx", self.padding_idx, -(2**63), 2**64 - 1)
            object.__setattr__(self, "padding_idx", int(as_ids([padding])[0]))


@dataclass(frozen=True)
class Bags:
    """An unpooled ID is a bag of one, and padding a bag of none."""

    feature: Feature
    ids: Int64s
    starts: Int64s  # One more than there are bags.
    weights: torch.Tensor | None  # Float32, one per ID.
    shape: tuple[int, ...]  # Of the output, without its last axis.
    device: torch.device


def read_bags(
    what: str,
    feature: Feature,
    values: Any,
    offsets: Any = None,
    weights: Any = None,
    include_last_offset: bool = False,
) -> Bags:
    ids = as_ids(values, f"the IDs of {what}")
    if feature.pooling is None:
        if offsets is not None:  # They change nothing, but wrong ones are a sign of a slip.
            _starts(what, offsets, ids.size, include_last_offset)
        shape, starts = ids.shape, np.arange(ids.size + 1)
    elif offsets is None and ids.ndim >= 2:
        shape = ids.shape[:-1]
        starts = np.arange(np.prod(shape) + 1) * ids.shape[-1]
    elif offsets is not None and ids.ndim == 1:
        starts = _starts(what, offsets, ids.size, include_last_offset)
        shape = (starts.size - 1,)
    else:
        raise InvalidInput(
            f"{what}: IDs of shape {ids.shape} came {'without' if offsets is None else 'with'} "
            "offsets; pass 2-D IDs alone, or 1-D IDs with offsets"
        )
    if weights is not None:
        weights = _weights(what, feature, weights, ids.shape)
    flat = ids.reshape(-1)
    if feature.padding_idx is not None and not (kept := flat != feature.padding_idx).all():
        flat, starts = flat[kept], np.concatenate([[0], kept.cumsum()])[starts]
        weights = None if weights is None else weights[upload(np.flatnonzero(kept), weights.device)]
    device = values.device if isinstance(values, torch.Tensor) else torch.device("cpu")
    # The IDs are copied by deduplication, and the offsets here, before the caller can reuse them.
    return Bags(feature, flat, starts.copy(), weights, shape, device)


def _starts(what: str, offsets: Any, size: int, include_last: bool) -> Int64s:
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


def _weights(what: str, feature: Feature, weights: Any, shape: tuple[int, ...]) -> torch.Tensor:
    if feature.pooling != "sum":
        raise InvalidInput(
            f'{what}: per-sample weights need "sum" pooling, not {feature.pooling!r}'
        )
    if not isinstance(weights, torch.Tensor) or weights.is_complex() or weights.shape != shape:
        raise InvalidInput(
            f"{what}: per-sample weights must be a real tensor of the IDs' shape {shape}, "
            f"not {checks.show(getattr(weights, 'shape', weights))}"
        )
    return weights.to(torch.float32).reshape(-1)
