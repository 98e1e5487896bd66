"""Reads TorchRec's `KeyedJaggedTensor` as it is, in one piece. TorchRec stays optional."""

import functools
from typing import Any

import numpy as np
import torch

from zch import tensors
from zch.core.batch import Bags, Pooling
from zch.core.ids import as_ids
from zch.core.native import Int64s
from zch.engine.cuda import structs
from zch.engine.cuda.bags import GpuBags, Offsets, joined_ids
from zch.engine.tensor.copies import download, upload
from zch.errors import InvalidInput
from zch.limits import MAX_BATCH_IDS
from zch.nn.bags import Feature, Features, Inputs, checked_weights

_WHAT = "the KeyedJaggedTensor"


def check_is_keyed_jagged(inputs: Any, wanted: str = "a KeyedJaggedTensor") -> None:
    if not hasattr(inputs, "length_per_key"):
        raise InvalidInput(f"the input must be {wanted}, not {type(inputs).__name__}")


def check_is_full_batch(inputs: Any) -> None:
    """For a module that also takes a dict."""
    check_is_keyed_jagged(inputs, "a dict or a KeyedJaggedTensor")
    if inputs.inverse_indices_or_none() is not None:
        raise InvalidInput(
            "a KeyedJaggedTensor with inverse_indices is not supported here; pass the full batch, "
            "or use zch.torchrec.EmbeddingBagCollection"
        )


def read_keyed_jagged(features: Features, keys: Int64s, jagged: Any) -> Inputs:
    """`keys` says which of its keys each feature is. No two are the same."""
    bounds = np.cumsum([0, *jagged.stride_per_key()], dtype=np.int64)  # Of each key's bags.
    weights = jagged.weights_or_none() if features.weighted.any() else None
    if weights is not None:
        weights = checked_weights(_WHAT, Feature("", "sum"), weights, tuple(jagged.values().shape))
    arguments = features, keys, jagged, bounds, weights
    inputs, key_sizes = _read_on_gpu(*arguments) or _read_on_host(*arguments)
    if weights is None or not weights.requires_grad:
        return inputs
    by_key = weights.to(tensors.device_of(inputs.bags.ids)).split(key_sizes.tolist())
    learned = (features.poolings[:, 0] == Pooling.SUM) & features.weighted
    return inputs._replace(learned={f: by_key[keys[f]] for f in np.flatnonzero(learned).tolist()})


def _read_on_host(
    features: Features, keys: Int64s, jagged: Any, bounds: Int64s, weights: torch.Tensor | None
) -> tuple[Inputs, Int64s]:
    """Also returns how many IDs each key has."""
    values, lengths = tensors.on_host_together([jagged.values(), jagged.lengths()])
    ids = as_ids(values, f"the IDs of {_WHAT}", limit=MAX_BATCH_IDS).flatten()
    offsets = offsets_from(lengths, ids.size)
    if bounds[-1] != offsets.size - 1:
        raise InvalidInput(
            f"{_WHAT} has {offsets.size - 1} lengths, but its keys and strides make {bounds[-1]}; "
            "give each key a length per sample"
        )
    first, stop, key_sizes = bounds[keys], bounds[keys + 1], np.diff(offsets[bounds])
    bags = Bags(ids, offsets[first], offsets[stop], features.poolings, offsets, first, stop)
    inputs = _inputs(features, bags, jagged, _rows(features, key_sizes[keys], stop - first))
    if weights is None:
        return inputs, key_sizes
    weights = weights.detach().to(tensors.CPU, copy=True)
    if not features.weighted.all():
        ignored = np.zeros(key_sizes.size, bool)
        ignored[keys] = ~features.weighted
        weights.masked_fill_(torch.from_numpy(ignored.repeat(key_sizes)), 1)
    summed = features.poolings[:, 0] == Pooling.SUM
    _check_ones(features, bags, weights, np.flatnonzero(~summed).tolist())
    return inputs.with_weights(weights), key_sizes


def _read_on_gpu(
    features: Features, keys: Int64s, jagged: Any, bounds: Int64s, weights: torch.Tensor | None
) -> tuple[Inputs, Int64s] | None:
    """The same, by shapes alone, as the kernels check the values. None leaves it to the host."""
    values, lengths = jagged.values(), jagged.lengths()
    gpu = tensors.gpu_of([values, lengths])
    if gpu is None or not keys.size or bounds[-1] != lengths.numel():
        return None
    offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0, dtype=torch.int64), (1, 0))
    unpooled = features.poolings[:, 0] == Pooling.NONE
    key_sizes = np.full(bounds.size - 1, structs.UNKNOWN)
    if unpooled.any() or (weights is not None and weights.requires_grad):  # Shapes follow them.
        key_sizes = _key_sizes(jagged, offsets, bounds)
        fits = key_sizes.size == bounds.size - 1 and key_sizes.sum() == values.numel()
        if not fits or ((key_sizes < 0) | (key_sizes > values.numel() * np.diff(bounds))).any():
            return None

    first, stop = bounds[keys], bounds[keys + 1]
    lines = structs.lines(
        structs.FEATURE,
        keys.size,
        weighted=features.weighted,
        size=key_sizes[keys],
        bags=_rows(features, key_sizes[keys], stop - first),
        length=np.where(unpooled, 1, structs.BY_OFFSETS),
        first_offset=first,
        last_offset=stop,
    )
    lines["pooling"], lines["has_padding"], lines["padding"] = features.poolings.T
    run = structs.lines(structs.OFFSET_RUN, 1, count=len(offsets), ids=values.numel(), has_end=True)
    own = None if weights is None else weights.detach().to(gpu.device, copy=True)
    check = functools.partial(_read_on_host, features, keys, jagged, bounds, own)
    bags = GpuBags(gpu, joined_ids([values]), lines, Offsets(offsets, run), own, check)
    return _inputs(features, bags, jagged, lines["bags"]), key_sizes


def _key_sizes(jagged: Any, offsets: torch.Tensor, bounds: Int64s) -> Int64s:
    """One that was `sync`ed on the host has brought them along. Else the host has to wait."""
    if (known := jagged.length_per_key_or_none()) is not None:
        return np.array(known, np.int64)
    return np.diff(download(offsets[upload(bounds, offsets.device)]))


def _rows(features: Features, ids: Int64s, bags: Int64s) -> Int64s:
    """Of each feature's output."""
    return np.where(features.poolings[:, 0] == Pooling.NONE, ids, bags)


def _inputs(features: Features, bags: Bags | GpuBags, jagged: Any, rows: Int64s) -> Inputs:
    shapes: list[tensors.Shape] = list(zip(rows.tolist(), strict=True))
    if inner := tuple(jagged.values().shape[1:]):
        for feature in np.flatnonzero(features.poolings[:, 0] == Pooling.NONE):
            shapes[feature] += inner
    return Inputs(features, bags, shapes, [jagged.device()] * rows.size)


def offsets_from(given: Any, size: int) -> Int64s:
    """From the lengths of bags that have `size` IDs in all."""
    lengths = as_ids(given, f"the lengths of {_WHAT}", MAX_BATCH_IDS)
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
    parts = [weights[bags.starts[f] : bags.stops[f]] for f in others]
    if parts and not (torch.cat(parts) == 1).all():
        f = next(f for f, part in zip(others, parts, strict=True) if not (part == 1).all())
        checked_weights(features.labels[f], features.declared[f], weights, bags.ids.shape)
