"""A feature's rows from its table's distinct ones, with the bits of zch.nn and without torch."""

import numpy as np

from zch.core.arrays import gather, sum_segments
from zch.core.native import Floats, Int32s
from zch.serving.gateway.features import Feature
from zch.transport.grpc.gateway_pb2 import GatewayLookupRequest as Request


def pooled(feature: Feature, distinct: Floats, index: Int32s) -> Floats:
    """The feature's ID k has the row `distinct[index[k]]`."""
    rows: Floats
    if feature.pooling == Request.NONE:
        rows = gather(distinct, index)
    elif feature.pooling == Request.MAX:
        rows = _maxima(gather(distinct, index), feature.starts)
    else:
        rows, _ = sum_segments(distinct, index, feature.starts, feature.weights)
    if feature.pooling == Request.MEAN:
        rows /= np.maximum(np.diff(feature.starts), 1).astype(np.float32)[:, None]
    return rows


def _maxima(rows: Floats, starts: Int32s) -> Floats:
    lengths = np.diff(starts)
    filled = lengths > 0
    firsts = starts[:-1][filled]
    maxima = np.maximum.reduceat(rows, firsts)
    if not maxima.all():
        # Of 0.0 and -0.0, torch keeps whichever comes first, and NumPy either.
        beaten = rows < maxima.repeat(lengths[filled], axis=0)
        positions = np.where(beaten, len(rows), np.arange(len(rows), dtype=np.int32)[:, None])
        maxima = np.take_along_axis(rows, np.minimum.reduceat(positions, firsts), axis=0)
    out = np.zeros((lengths.size, rows.shape[1]), np.float32)
    out[filled] = maxima
    return out
