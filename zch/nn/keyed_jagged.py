"""Reads TorchRec's `KeyedJaggedTensor` as it is, in one piece. TorchRec stays optional."""

from typing import Any

import numpy as np
import torch

from zch import tensors
from zch.core.batch import Bags, Pooling
from zch.core.ids import as_ids
from zch.core.native import Int64s
from zch.engine.tensor.copies import upload
from zch.errors import InvalidInput
from zch.limits import MAX_BATCH_IDS
from zch.nn.bags import Feature, Features, Inputs, checked_weights

_WHAT = "the KeyedJaggedTensor"


def is_keyed_jagged(inputs: Any) -> bool:
    return hasattr(inputs, "length_per_key")


def read_keyed_jagged(features: Features, keys: Int64s, jagged: Any) -> Inputs:
    """`keys` says which of its keys each feature is."""
    if jagged.inverse_indices_or_none() is not None:
        raise InvalidInput(
            "a KeyedJaggedTensor with inverse_indices is not supported; pass the full batch"
        )
    values, lengths = tensors.on_host_together([jagged.values(), jagged.lengths()])
    given = as_ids(values, f"the IDs of {_WHAT}", limit=MAX_BATCH_IDS)
    ids = given.flatten()
    offsets = _offsets(as_ids(lengths, f"the lengths of {_WHAT}", MAX_BATCH_IDS), ids.size)
    bounds = np.cumsum([0, *jagged.stride_per_key()], dtype=np.int64)
    if bounds[-1] != offsets.size - 1:
        raise InvalidInput(
            f"{_WHAT} has {offsets.size - 1} lengths, but its keys and strides make {bounds[-1]}; "
            "give each key a length per sample"
        )
    first, stop = bounds[keys], bounds[keys + 1]
    bags = Bags(ids, offsets[first], offsets[stop], features.poolings, offsets, first, stop)
    unpooled = features.poolings[:, 0] == Pooling.NONE
    rows = np.where(unpooled, bags.stops - bags.starts, stop - first).tolist()
    shapes: list[tensors.Shape] = list(zip(rows, strict=True))
    for feature in np.flatnonzero(unpooled) if given.ndim > 1 else ():
        shapes[feature] += given.shape[1:]
    inputs = Inputs(features, bags, shapes, [jagged.device()] * len(keys))
    if (weights := jagged.weights_or_none()) is None or not features.weighted.any():
        return inputs
    weights = checked_weights(_WHAT, Feature("", "sum"), weights, given.shape).to(jagged.device())
    if not features.weighted.all():
        ignored = np.zeros(bounds.size - 1, bool)
        ignored[keys] = ~features.weighted
        by_id = upload(ignored.repeat(np.diff(offsets[bounds])), weights.device)
        weights = weights.masked_fill(by_id, 1)
    summed = features.poolings[:, 0] == Pooling.SUM
    _check_ones(features, bags, weights, np.flatnonzero(~summed).tolist())
    if weights.requires_grad:
        by_key = weights.split(np.diff(offsets[bounds]).tolist())
        learned = {f: by_key[keys[f]] for f in np.flatnonzero(summed & features.weighted).tolist()}
        inputs = inputs._replace(learned=learned)
    return inputs._replace(weights=weights.detach().clone())


def _offsets(lengths: Int64s, size: int) -> Int64s:
    # Read as unsigned, a negative length is too large as well.
    if (unsigned := lengths.view(np.uint64)).max(initial=0) > size:
        raise InvalidInput(
            f"{_WHAT} has {size:,} values, and a length of {lengths.flat[unsigned.argmax()]:,}; "
            "pass the number of IDs in each bag"
        )
    offsets = np.zeros(lengths.size + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    if offsets[-1] != size:
        raise InvalidInput(
            f"the lengths of {_WHAT} add up to {offsets[-1]:,}, but it has {size:,} values; pass "
            "the number of IDs in each bag"
        )
    return offsets


def _check_ones(features: Features, bags: Bags, weights: torch.Tensor, others: list[int]) -> None:
    """It has weights for all its features or for none, so those that are not summed have ones."""
    parts = [weights.detach()[bags.starts[f] : bags.stops[f]] for f in others]
    if parts and not (torch.cat(parts) == 1).all():
        f = next(f for f, part in zip(others, parts, strict=True) if not (part == 1).all())
        checked_weights(features.labels[f], features.declared[f], weights, bags.ids.shape)
