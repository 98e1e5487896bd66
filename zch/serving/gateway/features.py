"""The features of a lookup request, checked and turned into arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zch import limits
from zch.checks import show
from zch.core.batch import Bags, Batch, Pooling, end_to_end
from zch.core.ids import hash_text
from zch.core.native import Floats, Int64s
from zch.core.rows import Missing
from zch.errors import InvalidInput
from zch.transport.grpc.gateway_pb2 import GatewayLookupRequest as Request


@dataclass(frozen=True)
class Feature:
    table: str
    ids: Int64s
    pooling: Request.Pooling
    offsets: Int64s  # Where each bag starts.
    weights: Floats | None


def read_missing(request: Request) -> Missing:
    if request.missing not in Request.Missing.values():
        raise InvalidInput(f"missing is {request.missing}; pass INITIAL or ZEROS")
    return Missing[Request.Missing.Name(request.missing)]


def read_features(request: Request) -> list[Feature]:
    features = request.features
    _check_limit(len(features), "features", limits.MAX_GATEWAY_FEATURES)
    _check_limit(sum(len(f.ids) + len(f.texts) for f in features), "IDs", limits.MAX_GATEWAY_IDS)
    return [_read(f"feature {at}, of table {show(f.table)}", f) for at, f in enumerate(features)]


def bags_of(features: Sequence[Feature]) -> tuple[Bags, Floats | None]:
    """All features end to end, and their weights if any has some."""
    poolings = [[Pooling[Request.Pooling.Name(f.pooling)], 0, 0] for f in features]
    bags = Bags(
        *end_to_end([feature.ids for feature in features]),
        np.array(poolings, np.int64),
        *end_to_end([feature.offsets for feature in features]),
    )
    if all(feature.weights is None for feature in features):
        return bags, None
    parts = [np.ones(f.ids.size, np.float32) if f.weights is None else f.weights for f in features]
    return bags, np.concatenate(parts)


def checked_bytes(batch: Batch) -> int:
    """A bound both on the rows to fetch and on those to return."""
    bags, dims = batch.native.outputs().reshape(-1, 2).T
    size = 4 * int(dims @ np.maximum(bags, batch.bags.stops - batch.bags.starts))
    _check_limit(size, "bytes of rows", limits.MAX_GATEWAY_ROW_BYTES)
    return size


def _check_limit(count: int, what: str, most: int) -> None:
    if count > most:
        raise InvalidInput(f"{count:,} {what} exceed the limit of {most:,} a call; split the batch")


def _read(what: str, feature: Request.Feature) -> Feature:
    if feature.pooling not in Request.Pooling.values():
        raise InvalidInput(f"{what}: pooling is {feature.pooling}; pass NONE, SUM, MEAN or MAX")
    ids = _ids(what, feature)
    offsets, weights = _offsets(what, feature, ids.size), _weights(what, feature, ids.size)
    return Feature(feature.table, ids, feature.pooling, offsets, weights)


def _ids(what: str, feature: Request.Feature) -> Int64s:
    if not feature.texts:
        return np.array(feature.ids, np.int64)
    if feature.ids:
        raise InvalidInput(f"{what}: it has both ids and texts; pass one of them")
    return np.fromiter(map(hash_text, feature.texts), np.uint64).view(np.int64)


def _offsets(what: str, feature: Request.Feature, count: int) -> Int64s:
    if feature.pooling == Request.NONE and feature.lengths:
        raise InvalidInput(f"{what}: lengths need pooling; pass SUM, MEAN or MAX, or no lengths")
    lengths = np.array(feature.lengths, np.uint32)
    if feature.pooling != Request.NONE and (total := lengths.sum(dtype=np.uint64)) != count:
        raise InvalidInput(
            f"{what}: lengths add up to {total:,}, but there are {count:,} IDs; pass the number "
            f"of IDs in each bag, such as [{count}] for one bag"
        )
    offsets: Int64s = lengths.cumsum(dtype=np.int64) - lengths
    return offsets


def _weights(what: str, feature: Request.Feature, count: int) -> Floats | None:
    if not feature.weights:
        return None
    if feature.pooling != Request.SUM:
        pooling = Request.Pooling.Name(feature.pooling)
        raise InvalidInput(f"{what}: weights need SUM pooling, not {pooling}")
    if len(feature.weights) != count:
        raise InvalidInput(
            f"{what}: there are {len(feature.weights):,} weights for {count:,} IDs; pass one per ID"
        )
    weights = np.array(feature.weights, np.float32)
    if not (finite := np.isfinite(weights)).all():
        raise InvalidInput(f"{what}: weight {finite.argmin()} is NaN or infinite; pass finite ones")
    return weights
