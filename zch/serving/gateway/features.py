"""The features of a lookup request, checked and turned into arrays."""

import itertools
from typing import NamedTuple

import numpy as np

from zch import limits
from zch.checks import show
from zch.core.batch import Bags, HostBatch
from zch.core.ids import hash_text
from zch.core.native import Floats
from zch.core.rows import Missing
from zch.errors import InvalidInput
from zch.transport.grpc.gateway_pb2 import GatewayLookupRequest as Request

# `Pooling` and `Missing` have the request's numbers.
_POOLINGS, _MISSING = frozenset(Request.Pooling.values()), frozenset(Request.Missing.values())


class Features(NamedTuple):
    tables: list[str]
    bags: Bags
    weights: Floats | None  # For all IDs, if any feature has some.


def read_missing(request: Request) -> Missing:
    if request.missing not in _MISSING:
        raise InvalidInput(f"missing is {request.missing}; pass INITIAL or ZEROS")
    return Missing(request.missing)


def read_features(request: Request) -> Features:
    """Into plain lists first. A feature has few IDs, and NumPy would cost more than they do."""
    _check_limit(len(request.features), "features", limits.MAX_GATEWAY_FEATURES)
    features = request.features[:]
    sizes = [len(feature.ids) + len(feature.texts) for feature in features]
    _check_limit(sum(sizes), "IDs", limits.MAX_GATEWAY_IDS)
    ids: list[int] = []
    offsets: list[int] = []
    offset_bounds, weights = [0], None
    for at, (feature, size) in enumerate(zip(features, sizes, strict=True)):
        try:
            own = _ids(feature, size)
            offsets += _offsets(feature, size)
            if feature.weights:
                weights = np.ones(sum(sizes), np.float32) if weights is None else weights
                weights[len(ids) : len(ids) + size] = _weights(feature, size)
        except InvalidInput as error:
            raise InvalidInput(f"feature {at}, of table {show(feature.table)}: {error}") from None
        ids += own
        offset_bounds.append(len(offsets))
    bounds = np.array([[0, *itertools.accumulate(sizes)], offset_bounds], np.int64)
    bags = Bags(
        np.array(ids, np.int64),
        bounds[0, :-1],
        bounds[0, 1:],
        np.array([value for feature in features for value in _pooling(feature)], np.int64),
        np.array(offsets, np.int64),
        bounds[1, :-1],
        bounds[1, 1:],
    )
    return Features([feature.table for feature in features], bags, weights)


def checked_bytes(batch: HostBatch) -> int:
    """A bound both on the rows to fetch and on those to return."""
    bags, dims = batch.native.outputs().reshape(-1, 2).T
    size = 4 * int(dims @ np.maximum(bags, batch.bags.stops - batch.bags.starts))
    _check_limit(size, "bytes of rows", limits.MAX_GATEWAY_ROW_BYTES)
    return size


def _pooling(feature: Request.Feature) -> tuple[int, int, int]:
    return feature.pooling, feature.HasField("padding_idx"), feature.padding_idx


def _check_limit(count: int, what: str, most: int) -> None:
    if count > most:
        raise InvalidInput(f"{count:,} {what} exceed the limit of {most:,} a call; split the batch")


def _ids(feature: Request.Feature, count: int) -> list[int]:
    if len(ids := feature.ids[:]) == count:
        return ids
    if ids:
        raise InvalidInput("it has both ids and texts; pass one of them")
    return [(hash_text(text) ^ 2**63) - 2**63 for text in feature.texts]  # As signed numbers.


def _offsets(feature: Request.Feature, count: int) -> list[int]:
    """Where each bag starts."""
    pooling, offsets = feature.pooling, [0, *itertools.accumulate(feature.lengths)]
    total = offsets.pop()
    if pooling not in _POOLINGS:
        raise InvalidInput(f"pooling is {pooling}; pass NONE, SUM, MEAN or MAX")
    if not pooling and offsets:
        raise InvalidInput("lengths need pooling; pass SUM, MEAN or MAX, or no lengths")
    if pooling and total != count:
        raise InvalidInput(
            f"lengths add up to {total:,}, but there are {count:,} IDs; pass the number of IDs in "
            f"each bag, such as [{count}] for one bag"
        )
    return offsets


def _weights(feature: Request.Feature, count: int) -> Floats:
    if feature.pooling != Request.SUM:
        raise InvalidInput(f"weights need SUM pooling, not {Request.Pooling.Name(feature.pooling)}")
    if len(feature.weights) != count:
        raise InvalidInput(
            f"there are {len(feature.weights):,} weights for {count:,} IDs; pass one per ID"
        )
    weights = np.array(feature.weights, np.float32)
    if not (finite := np.isfinite(weights)).all():
        raise InvalidInput(f"weight {finite.argmin()} is NaN or infinite; pass finite ones")
    return weights
