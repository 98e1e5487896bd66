"""Between NumPy's arrays and the wire's. Decoders trust nothing."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from zch import checks, limits
from zch.errors import InvalidInput
from zch.transport.grpc import shard_pb2 as pb

INT64, FLOAT32, UINT32, BOOL = pb.Array.INT64, pb.Array.FLOAT32, pb.Array.UINT32, pb.Array.BOOL
BFLOAT16 = pb.Array.BFLOAT16
WIRE_DTYPES = {"float32": FLOAT32, "bfloat16": BFLOAT16}
_DTYPES: dict[int, np.dtype[Any]] = {
    INT64: np.dtype("<i8"),
    FLOAT32: np.dtype("<f4"),
    UINT32: np.dtype("<u4"),
    BOOL: np.dtype("?"),
    BFLOAT16: np.dtype("<u2"),
}
_DTYPE_CODES: dict[np.dtype[Any], Any] = {dtype: code for code, dtype in _DTYPES.items()}


def put_array(target: pb.Array, array: Any) -> None:
    """Fills a field in place; to pass a message to a constructor would copy it again."""
    target.dtype = _DTYPE_CODES[array.dtype]
    target.shape.extend(array.shape)
    target.data = array.tobytes()


def get_array(message: pb.Array, what: str, dtype: int, axes: int) -> Any:
    """A read-only array."""
    shape, data = tuple(message.shape[: axes + 1]), message.data
    if (
        message.dtype != dtype
        or len(shape) != axes
        or max(shape) > limits.MAX_SLOTS
        or math.prod(shape) * _DTYPES[dtype].itemsize != len(data)
    ):
        raise InvalidInput(
            f"{what} must be {pb.Array.DType.Name(dtype)} with {axes} axes and data to fill them, "
            f"but has dtype {message.dtype}, shape {shape} and {len(data):,} bytes"
        )
    array = np.frombuffer(data, _DTYPES[dtype]).reshape(shape)
    return array if array.flags.aligned else array.copy()


def get_arrays(message: Any, kinds: Mapping[str, tuple[int, int]]) -> dict[str, Any]:
    """Those of a table's message that are present. `kinds` has each one's dtype and axes."""
    where = f"table {checks.show(message.table)}"
    return {
        field: get_array(getattr(message, field), f"{where}: {field}", *kind)
        for field, kind in kinds.items()
        if message.HasField(field)
    }
