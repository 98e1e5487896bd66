"""Reads features that come one by one, each as for `torch.nn.EmbeddingBag`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from zch import tensors
from zch.core.batch import Bags, end_to_end
from zch.core.ids import as_ids
from zch.core.native import Int64s
from zch.engine.cuda import structs
from zch.engine.cuda.bags import GpuBags, Offsets, joined_ids, unpooled_features
from zch.errors import InvalidInput
from zch.nn.bags import Feature, Features, Inputs, checked_weights
from zch.nn.nested import Nesting, is_nested, unnested
from zch.tensors import Shape


class Given(NamedTuple):
    """One feature's arguments, as for `torch.nn.EmbeddingBag`."""

    values: Any
    offsets: Any = None
    weights: Any = None
    include_last_offset: bool = False


_NO_OFFSETS: Int64s = np.empty(0, np.int64)


def is_jagged(value: Any) -> bool:
    return hasattr(value, "weights_or_none")  # TorchRec stays optional.


def given_of(what: str, feature: Feature, value: Any) -> Given:
    """From a feature's value in a dict."""
    if is_jagged(value):
        weights = value.weights_or_none() if feature.weighted else None
        return Given(value.values(), value.offsets(), weights, True)
    if not isinstance(value, tuple):
        return Given(value)
    if not 1 <= len(value) <= 3:
        raise InvalidInput(
            f"{what}: a tuple is (ids, offsets, per_sample_weights); put IDs in a list"
        )
    return Given(*value)


def read_features(features: Features, given: Sequence[Given]) -> Inputs:
    given, nested = list(given), {}
    for at in [at for at, one in enumerate(given) if is_nested(one.values)]:
        given[at], nesting = as_dense(features.labels[at], features.declared[at], given[at])
        if nesting is not None:
            nested[at] = nesting
    bags, shapes, id_shapes = _read_on_gpu(features, given) or _read_on_host(features, given)
    devices = tensors.devices_of([one.values for one in given])
    if all(one.weights is None for one in given):
        return Inputs(features, bags, shapes, devices, nested=nested)

    device = tensors.device_of(bags.ids)
    ones = torch.ones(max(map(math.prod, id_shapes)), dtype=torch.float32, device=device)
    parts = [
        ones[: math.prod(shape)]
        if one.weights is None
        else checked_weights(what, feature, one.weights, shape).to(device)
        for what, feature, one, shape in zip(
            features.labels, features.declared, given, id_shapes, strict=True
        )
    ]
    learned = {feature: part for feature, part in enumerate(parts) if part.requires_grad}
    inputs = Inputs(features, bags, shapes, devices, learned=learned, nested=nested)
    return inputs.with_weights(torch.cat(parts).detach())


class _Read(NamedTuple):
    bags: Bags | GpuBags
    shapes: list[Shape]  # As for `Inputs`.
    id_shapes: list[Shape]


def _read_on_host(features: Features, given: Sequence[Given]) -> _Read:
    on_host = tensors.on_host_together([part for one in given for part in one[:2]])
    ids, offsets, shapes = [], [], []
    for at, (what, feature, one) in enumerate(
        zip(features.labels, features.declared, given, strict=True)
    ):
        ids.append(as_ids(on_host[2 * at], f"the IDs of {what}"))
        starts, shape = _bags(what, feature, ids[-1], on_host[2 * at + 1], one.include_last_offset)
        offsets.append(starts)
        shapes.append(shape)
    bags = Bags(*end_to_end(ids), features.poolings, *end_to_end(offsets))
    return _Read(bags, shapes, [array.shape for array in ids])


def _read_on_gpu(features: Features, given: Sequence[Given]) -> _Read | None:
    """By their shapes alone, as the kernels check the values. None leaves it all to the host."""
    ids = [one.values for one in given]
    offsets = [one.offsets for one in given if one.offsets is not None]
    if (gpu := tensors.gpu_of(ids + offsets)) is None:
        return None
    forms = [form for form in map(_form, features.declared, given) if form is not None]
    if len(forms) < len(given):
        return None
    shapes, lengths, offset_counts = zip(*forms, strict=True)
    sizes, counts = np.array([part.numel() for part in ids]), np.array(offset_counts)
    lines = unpooled_features(structs.firsts(sizes), sizes)
    lines["pooling"], lines["has_padding"], lines["padding"] = features.poolings.T
    lines["bags"], lines["length"] = list(map(math.prod, shapes)), lengths
    lines["first_offset"], lines["weighted"] = structs.firsts(counts), True
    bags = GpuBags(gpu, joined_ids(ids), lines)
    if offsets:
        runs = structs.lines(
            structs.OFFSET_RUN,
            len(given),
            first=lines["first_offset"],
            count=counts,
            ids=sizes,
            has_end=[bool(one.include_last_offset) for one in given],
        )
        check = functools.partial(_read_on_host, features, given)
        bags = bags._replace(offsets=Offsets(joined_ids(offsets), runs), check_on_host=check)
    return _Read(bags, list(shapes), [tuple(part.shape) for part in ids])


def _form(feature: Feature, given: Given) -> tuple[Shape, int, int] | None:
    """The shape that its bags make, their length, and its number of offsets; if those are sound."""
    ids, offsets = given[:2]
    shape, count = tuple(ids.shape), 0 if offsets is None else offsets.numel()
    bags = count - bool(given.include_last_offset)
    if offsets is not None and (offsets.dim() != 1 or bags < min(1, ids.numel())):
        return None
    if feature.pooling is None:
        return shape, 1, count
    if offsets is None:
        return (shape[:-1], shape[-1], 0) if len(shape) >= 2 else None
    return ((bags,), structs.BY_OFFSETS, count) if len(shape) == 1 else None


def as_dense(what: str, feature: Feature, given: Given) -> tuple[Given, Nesting | None]:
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
            checked_offsets(what, offsets, ids.size, include_last)
        return _NO_OFFSETS, ids.shape
    if offsets is None and ids.ndim >= 2:
        return np.arange(math.prod(ids.shape[:-1])) * ids.shape[-1], ids.shape[:-1]
    if offsets is not None and ids.ndim == 1:
        starts = checked_offsets(what, offsets, ids.size, include_last)[:-1]
        return starts, starts.shape
    raise wrong_form(what, ids.shape, offsets)


def wrong_form(what: str, shape: Shape, offsets: Any) -> InvalidInput:
    return InvalidInput(
        f"{what}: IDs of shape {shape} came {'without' if offsets is None else 'with'} "
        "offsets; pass 2-D IDs alone, or 1-D IDs with offsets"
    )


def checked_offsets(what: str, offsets: Any, size: int, include_last: bool) -> Int64s:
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
